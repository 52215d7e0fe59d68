"""The `ops` layer: one call at a time, with a subject for each kind and common type of an op."""

from collections.abc import Callable, Iterable

from opdock_conformance.cases import Case, Subject
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy, Variant, type_of


def of_variant(layer: str, strategy: Strategy, variant: Variant, scale: float = 1) -> Subject:
    rare = variant not in strategy.common

    def draw(d: Drawer) -> Case:
        # A device may take a rare type only as models use it, so the first case must be like that.
        if rare and not d.chance(2):
            d.like_a_model()
        return strategy.build(d, *variant)

    name, share = " ".join(map(str, (strategy.op, *variant))), strategy.share * scale
    return Subject(layer, name, draw, share, strategy.op.name, type_of(variant).name, rare)


def for_each_op(
    layer: str,
    topic: str,
    draw: Callable[[Drawer, Strategy], Case],
    scale: float,
    strategies: Iterable[Strategy] = STRATEGIES,
) -> list[Subject]:
    """A subject for each op. One with more variants has more cases, though not in proportion."""

    def subject(each: Strategy) -> Subject:
        name, share = f"{topic} {each.op}", scale * (each.share * len(each.common)) ** 0.5
        return Subject(layer, name, lambda d: draw(d, each), share, each.op.name)

    return list(map(subject, strategies))


SUBJECTS = [of_variant("ops", each, variant) for each in STRATEGIES for variant in each.common]
