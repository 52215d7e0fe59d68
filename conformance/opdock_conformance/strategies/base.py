"""How an op's strategy is declared, and the draws that several of them share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import FLOATS
from opdock_conformance import values
from opdock_conformance.calls import Call
from opdock_conformance.combinations.dimensions import CIRCUMSTANCES, VARIANT, Family, Row, name_of
from opdock_conformance.combinations.filling import Filler
from opdock_conformance.combinations.signatures import Choice, Signature, Variant, type_of
from opdock_conformance.drawing import Drawer
from opdock_conformance.operands import Operand
from opdock_conformance.values import OTHER_BLOCKS, SIMPLE_BLOCKS, Shape

WEIGHT_TYPES = (*FLOATS, *SIMPLE_BLOCKS, *OTHER_BLOCKS)

MASKS = {"the masking": Choice(("none", "some -inf"))}
ORDER = {"the order of a row": Choice(("any", "any", "rising", "falling"))}
"""For an op whose result a few values decide. In a rising row those are at the highest indices."""
SPECIALS = {"the extremes": Choice(("none", "ties, infinities and NaN"))}
IDS = {"the ids": Choice(("in range", "crowded", "partly out of range"))}

_LONGEST_EXACT_SUM = 8200
"""The most terms of an int8 matmul for which its partial sums stay below 2^24."""


@dataclass(frozen=True, eq=False)
class Strategy:
    """All that the layers know of one op."""

    op: ops.Op
    signature: Signature
    build: Callable[..., Call]
    """Draws a call, given a `Filler` and then the items of a variant."""
    share: float
    variants: tuple[Variant, ...]
    """Each combination of the op's kinds and types that has a subject."""
    batched: tuple[str, ...]
    """The operands that have an entry for each row of a batch."""

    @property
    def name(self) -> str:
        """Its op's name, and then those of any optional inputs that its calls give."""
        optional = (x for x in self.op.optional_inputs if x in self.signature.slots)
        return " ".join([self.op.name, *optional])

    @property
    def common(self) -> list[Variant]:
        return [each for each in self.variants if type_of(each) not in OTHER_BLOCKS]

    @cached_property
    def families(self) -> Mapping[str, Family]:
        """The family of each variant, by its name: plain types, cache types, or other blocks."""
        groups: dict[tuple[bool, bool], list[Variant]] = {}
        for variant in self.variants:
            dtype = type_of(variant)
            groups.setdefault((dtype.block > 1, dtype in OTHER_BLOCKS), []).append(variant)
        families = [Family(self.signature, variants) for variants in groups.values()]
        return {name: family for family in families for name in family.variants}

    def filler(self, d: Drawer, row: Row) -> Filler:
        family = self.families[row.levels[VARIANT]]
        if not d.fitting:
            return Filler(d, family, row)
        row = replace(row, levels=d.fitting.levels(self, row.levels))
        return Filler(d, family, row, partial(d.fitting.extents, self, row.levels))

    def call(self, d: Drawer, row: Row) -> Call:
        filler = self.filler(d, row)
        return self.build(filler, *filler.variant)

    def any_call(
        self,
        d: Drawer,
        given: Mapping[str, str] | None = None,
        variant: Variant | None = None,
        extents: Mapping[str, int] | None = None,
    ) -> Call:
        """A call of a random row that has the `given` levels, and `extents` or no long axis."""
        name = name_of(variant or d.pick(self.variants if d.chance(4) else self.common))
        if d.fitting and not d.fitting.menus.of(self, name):
            names = [x for x in self.families if d.fitting.menus.of(self, x)]
            name = d.pick(names or [name])
        family, given = self.families[name], {VARIANT: name, **(given or {})}
        plain = {each.name: each.plain for each in CIRCUMSTANCES}
        return self.call(d, Row(family.any_levels(plain | given, d.pick, long=False), extents))


def strategy(
    op: ops.Op,
    signature: Signature,
    share: float,
    variants: Iterable[Any] = ((),),
    *,
    batched: tuple[str, ...] = (),
) -> Callable[[Callable[..., Call]], Strategy]:
    each = tuple(variant if isinstance(variant, tuple) else (variant,) for variant in variants)
    return lambda build: Strategy(op, signature, build, share, each, batched)


def ordered(f: Filler, x: Array) -> Array:
    level = f.levels["the order of a row"]
    return x if level == "any" else np.sort(x)[..., :: 1 if level == "rising" else -1]


def masked(f: Filler, x: Array) -> Array:
    return x if f.levels["the masking"] == "none" else values.masked(f.d.rng(), x)


def special(f: Filler, x: Array) -> Array:
    is_plain = f.levels["the extremes"] == "none" or x.dtype.kind == "i"
    return x if is_plain else values.special(f.d.rng(), x)


def row_ids(f: Filler, shape: Shape, rows: int, *, distinct: bool = False) -> Operand:
    """Ids that favour the last rows, where a narrow index would wrap."""
    f.d.restart("ids")
    rng, level = f.d.rng(), f.levels["the ids"]
    if distinct:
        ids = np.arange(max(rows, *shape))[::-1]
        ids = ids if level == "crowded" else np.concatenate([ids[:1], rng.permutation(ids[1:])])
        ids = rng.permutation(ids[: shape[0]])
    else:
        ids = (
            rows - 1 - rng.integers((min(rows, 2) if level == "crowded" else rows) or 1, size=shape)
        )
        ids.flat[rng.integers(ids.size or 1, size=min(ids.size, 1))] = rows - 1
    if level == "partly out of range":
        outside = rng.choice([-1, rows, rows + 1, -rows - 1, 2**31 - 1, -(2**31)], shape)
        ids = np.where(rng.random(shape) < 0.3, outside, ids)
    return f.operand("ids", ids)


def activations(f: Filler, shape: Shape, weights: DType) -> tuple[Operand, str, tuple[bool, bool]]:
    """A matmul's activations, the flavour of its weights, and whether it is exact and lossless.

    The bound of a long sum would hide a lost term, so these are exact more often than other calls.
    """
    f.d.restart("activations")
    if not f.exact and not f.d.chance(8):
        return f.operand("a", f.values("a", shape=shape)), f.other_flavour(), (False, False)
    if weights.block == 1:
        return f.operand("a", f.values("a", "integers", shape)), "integers", (True, False)
    exact = weights in SIMPLE_BLOCKS and shape[-1] <= _LONGEST_EXACT_SUM
    a = f.operand("a", values.int8_exact(f.d.rng(), shape), whole_rows=True)
    return a, "integers", (exact, True)
