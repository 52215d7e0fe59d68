"""A call as a kernel sees it, and what the suite expects of its results, with no device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import Graph, State, Tensor, ops
from opdock.backend import Array, Precision
from opdock_conformance.calls import Call
from opdock_conformance.judge import Accepted, accepted, tolerance
from opdock_conformance.operands import Operand


@dataclass(frozen=True)
class Expectation:
    """One result's reference values, and the values that pass."""

    expected: Array
    accepted: Accepted


def segments(operand: Operand | tuple[Operand, ...]) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def graph_of(call: Call) -> Graph:
    """A graph whose one node is the call, with its broadcasts made and its defaults filled in."""
    graph, states = Graph(), dict[int, State]()

    def tensor(x: Operand) -> Tensor:
        state = states.setdefault(id(x.parent), State("", x.dtype, (x.layout.size,)))
        return x.layout.within(graph.tensor(state))

    arguments: dict[str, Any] = {
        name: list(map(tensor, x)) if isinstance(x, tuple) else tensor(x)
        for name, x in call.operands.items()
    }
    if outputs := tuple(map(tensor, call.outputs)):
        arguments["out"] = outputs if len(outputs) > 1 else outputs[0]
    call.op(**arguments, **call.attrs)
    return graph


def expectations(call: Call, precision: Precision) -> dict[str, Expectation]:
    """What the suite demands of each result, from a device that declares `precision`."""
    tables = list(map(segments, call.operands.values()))
    operands = [np.concatenate([segment.values() for segment in table]) for table in tables]
    types, attrs = [table[0].dtype for table in tables], graph_of(call).nodes[0].attrs
    allowed = Precision() if call.lossless and precision.kind == "int8" else precision
    bounds = None if call.exact else tolerance(call.op, operands, types, attrs, allowed)
    # Only the cases of `copy` have subnormal inputs, which may flush.
    sources = types if call.op is ops.copy else []
    expected, results = call.op.evaluate(operands, attrs), {}
    for at, (name, (first, *_)) in enumerate(call.targets().items()):
        bound, stored = bounds[at] if bounds else np.zeros(()), [first.dtype, *sources]
        passing = accepted(expected[at], bound, stored, free_nans=call.free_nans)
        results[name] = Expectation(expected[at], passing)
    return results
