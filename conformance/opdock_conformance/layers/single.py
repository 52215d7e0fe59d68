"""The `ops` layer: one call at a time, with a subject for each kind and common type of an op."""

from collections.abc import Callable, Iterable, Sequence

from opdock.dtypes import f16
from opdock_conformance.cases import Case, Subject
from opdock_conformance.combinations import sizes
from opdock_conformance.combinations.dimensions import (
    CIRCUMSTANCES,
    OTHER_AXES,
    PLACE,
    SIZE,
    name_of,
)
from opdock_conformance.combinations.rows import Rows
from opdock_conformance.combinations.signatures import Variant, type_of
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.attention import attention
from opdock_conformance.strategies.attention_sinks import attention_with_sinks
from opdock_conformance.strategies.base import Strategy


def of_variant(layer: str, strategy: Strategy, variant: Variant, scale: float = 1) -> Subject:
    """The subject of a variant. The long rows of a common one belong to the `limits` layer."""
    rare = variant not in strategy.common
    rows = Rows(strategy, [name_of(variant)], None if rare else False, optional=rare)
    name, share = " ".join(map(str, (strategy.op, *variant))), strategy.share * scale
    return Subject(layer, name, rows, share, strategy.op.name, type_of(variant).name, rare)


def for_each_op(
    layer: str,
    topic: str,
    draw: Callable[[Drawer, Strategy], Case],
    scale: float,
    strategies: Iterable[Strategy],
) -> list[Subject]:
    """A subject for each op, of calls that are drawn at random."""

    def subject(each: Strategy) -> Subject:
        name, share = f"{topic} {each.op}", scale * share_of(each)
        return Subject(layer, name, lambda d: draw(d, each), share, each.op.name)

    return list(map(subject, strategies))


def share_of(strategy: Strategy) -> float:
    """An op with more variants has more cases, though not in proportion."""
    return float((strategy.share * len(strategy.common)) ** 0.5)


def _decoding() -> Subject:
    """Decoding has a subject of its own, as its kernels split a long context."""
    given = {
        OTHER_AXES.name: [sizes.DECODE],
        SIZE: ["context from 1,025 to 8,192"],
        PLACE.name: [sizes.RAGGED, sizes.RAGGED, sizes.ROUND, sizes.HIGHEST],
        **{each.name: [each.plain] for each in CIRCUMSTANCES},
    }
    rows = Rows(attention, [f16.name], given=given)
    return Subject(
        "ops", "attention f16 decode", rows, 0.4, attention.op.name, f16.name, large=True, cost=3
    )


def _sinks() -> Subject:
    """Random rows, since a second covering array of attention would be slow for one more input."""
    given = {each.name: [each.plain] for each in CIRCUMSTANCES}
    rows, strategy = Rows(attention_with_sinks, [f16.name], given=given), attention_with_sinks
    return Subject("ops", "attention f16 sinks", rows, strategy.share, strategy.op.name, f16.name)


def of_ops(strategies: Sequence[Strategy]) -> list[Subject]:
    return [of_variant("ops", each, variant) for each in strategies for variant in each.common]


SUBJECTS = of_ops(STRATEGIES)
_PAST_ATTENTION = max(at for at, x in enumerate(SUBJECTS) if x.op == "attention") + 1
SUBJECTS[_PAST_ATTENTION:_PAST_ATTENTION] = _decoding(), _sinks()
