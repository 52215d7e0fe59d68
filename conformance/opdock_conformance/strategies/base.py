"""How an op's strategy is declared, and the draws that several of them share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import FLOATS, f32, i32
from opdock_conformance import values
from opdock_conformance.calls import Call
from opdock_conformance.drawing import Drawer
from opdock_conformance.operands import Operand
from opdock_conformance.values import OTHER_BLOCKS, SIMPLE_BLOCKS, Shape

WEIGHT_TYPES = (*FLOATS, *SIMPLE_BLOCKS, *OTHER_BLOCKS)

_LONGEST_EXACT_SUM = 8200
"""The most terms of an int8 matmul for which its partial sums stay below 2^24."""

Variant = tuple[Any, ...]


@dataclass(frozen=True)
class Strategy:
    """All that the layers know of one op."""

    op: ops.Op
    build: Callable[..., Call]
    """Draws a call, given a `Drawer` and then the items of a variant."""
    share: float
    variants: tuple[Variant, ...]
    """Each combination of the op's kinds and types that has a subject."""
    batched: tuple[str, ...]
    """The operands that have an entry for each row of a batch."""

    @property
    def common(self) -> list[Variant]:
        return [each for each in self.variants if type_of(each) not in OTHER_BLOCKS]

    def any_call(self, d: Drawer) -> Call:
        return self.build(d, *d.pick(self.variants if d.chance(4) else self.common))


def type_of(variant: Variant) -> DType:
    return next((part for part in variant if isinstance(part, DType)), f32)


def strategy(
    op: ops.Op, share: float, variants: Iterable[Any] = ((),), *, batched: tuple[str, ...] = ()
) -> Callable[[Callable[..., Call]], Strategy]:
    each = tuple(variant if isinstance(variant, tuple) else (variant,) for variant in variants)
    return lambda build: Strategy(op, build, share, each, batched)


def maybe_masked(d: Drawer, x: Array) -> Array:
    return values.masked(d.rng(), x) if d.chance(2) else x


def row_ids(d: Drawer, shape: Shape, rows: int, *, distinct: bool = False) -> Operand:
    rng = d.rng()
    if distinct:
        ids = rng.permutation(max(rows, *shape))[: shape[0]]
    else:
        ids = rows - 1 - rng.integers(d.pick([rows, rows, min(rows, 2)]) or 1, size=shape)
    if d.chance(2):
        outside = rng.choice([-1, rows, rows + 1, -rows - 1, 2**31 - 1, -(2**31)], shape)
        ids = np.where(rng.random(shape) < 0.3, outside, ids)
    return d.operand(ids, i32, repeats=not distinct)


def activations(
    d: Drawer, shape: Shape, weights: DType
) -> tuple[Operand, str | None, tuple[bool, bool]]:
    """A matmul's activations, the flavour of its weights, and whether it is exact and lossless."""
    if not d.chance(2):
        return d.any_operand(shape, f32), None, (False, False)
    if weights.block == 1:
        return d.any_operand(shape, f32, "integers"), "integers", (True, False)
    exact = weights in SIMPLE_BLOCKS and shape[-1] <= _LONGEST_EXACT_SUM
    return d.operand(values.int8_exact(d.rng(), shape), repeats=False), "integers", (exact, True)
