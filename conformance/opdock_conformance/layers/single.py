"""The `ops` layer: one call at a time, with a subject for each kind and common type of an op."""

from collections.abc import Callable, Iterable

from opdock_conformance.cases import Case, Subject
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy, Variant, type_of


def of_variant(
    layer: str, strategy: Strategy, variant: Variant, scale: float = 1, optional: bool = False
) -> Subject:
    return Subject(
        layer,
        " ".join(map(str, (strategy.op, *variant))),
        lambda d: strategy.build(d, *variant),
        strategy.share * scale,
        strategy.op.name,
        type_of(variant).name,
        optional,
    )


def for_each_op(
    layer: str,
    topic: str,
    draw: Callable[[Drawer, Strategy], Case],
    scale: float,
    strategies: Iterable[Strategy] = STRATEGIES,
    optional: bool = False,
) -> list[Subject]:
    """A subject for each op. One with more variants has more cases, though not in proportion."""

    def subject(each: Strategy) -> Subject:
        name, share = f"{topic} {each.op}", scale * (each.share * len(each.common)) ** 0.5
        return Subject(layer, name, lambda d: draw(d, each), share, each.op.name, optional=optional)

    return list(map(subject, strategies))


SUBJECTS = [of_variant("ops", each, variant) for each in STRATEGIES for variant in each.common]
