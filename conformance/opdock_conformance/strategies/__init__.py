"""How each op's calls are drawn. Every layer that checks single calls builds on these."""

from opdock import ops
from opdock_conformance.strategies import attention, experts, primitives, recurrent, rowwise
from opdock_conformance.strategies.attention_sinks import attention_with_sinks
from opdock_conformance.strategies.base import Strategy

_DECLARED = {
    value.op: value
    for module in (primitives, rowwise, attention, experts, recurrent)
    for value in vars(module).values()
    if isinstance(value, Strategy)
}

STRATEGIES = tuple(_DECLARED[op] for op in ops.ALL if op in _DECLARED)
WITH_OPTIONAL_INPUTS = {each.name: each for each in (attention_with_sinks,)}
"""Further strategies of those ops, each of which has a subject of its own."""
