"""Finds the calls that an accelerator accepts, and moves each drawn call to the nearest of those.

Few random calls suit hardware with fixed shapes and layouts, so it would pass on almost nothing.
For each variant of an op the suite first looks for one call that is accepted. It then asks about
one level or one extent at a time, with all else as in that call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from opdock import DType, dtypes
from opdock.backend import Array, Bytes, Device
from opdock_conformance.audit import Audited
from opdock_conformance.calls import Call, counting
from opdock_conformance.cases import NotRunError
from opdock_conformance.combinations.covering import Levels
from opdock_conformance.combinations.dimensions import (
    BATCH_AXES,
    OTHER_AXES,
    PLACE,
    SIZE,
    VARIANT,
    Row,
    buffer_of,
    layout_of,
    name_of,
    offset_of,
)
from opdock_conformance.combinations.signatures import BATCH, OUTER
from opdock_conformance.combinations.sizer import Extents
from opdock_conformance.drawing import Drawer, Plainest
from opdock_conformance.operands import Layout, Operand
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy
from opdock_conformance.values import Shape

_WIDTHS = (2, 8, 16, 32, 64, 128, 256)
"""The extents that all long axes are given at once, in the search for a first call."""
_MODEL_WIDTHS = (512, 576, 768, 1024, 1536, 2048, 3072, 4096)
"""Those that one of them is then given, and then all. Some hardware has only these."""
_TILES = tuple(2**power for power in range(1, 9))

_known: dict[int, tuple[Device, Menus | None]] = {}
"""By its id, each device that was asked for its menus, and those if it is an accelerator."""


def menus_of(device: Device) -> Menus | None:
    """None unless the device is an accelerator."""
    if id(device) not in _known:
        _known[id(device)] = device, Menus(device) if device.info.accelerator else None
    return _known[id(device)][1]


def plain_call(device: Device, size: int) -> Call:
    """A sum of `size` integers, or else some simple call that the accelerator accepts."""
    call, menus = counting(size), menus_of(device)
    if not menus or menus.accepts(call):
        return call
    if not (menu := next(iter(menus), None)):
        raise NotRunError("declined")
    return menu.strategy.call(Plainest(size), menu.first)


class Menus:
    """One accelerator's menu for each variant of each op."""

    def __init__(self, device: Device) -> None:
        self._device = Audited(device)
        self.batch_sizes = self._device.info.batch_sizes
        self._menus: dict[tuple[Strategy, str], Menu | None] = {}

    def __iter__(self) -> Iterator[Menu]:
        menus = (self.of(each, name_of(x)) for each in STRATEGIES for x in each.variants)
        return filter(None, menus)

    def accepts(self, call: Call) -> bool:
        return call.runs_on(self._device)

    def of(self, strategy: Strategy, variant: str) -> Menu | None:
        """None if it accepts no call of the variant that the suite can find."""
        if (strategy, variant) not in self._menus:
            levels = strategy.families[variant].space.plain({VARIANT: variant})
            candidates = self._first_extents(strategy, variant)
            menus = (Menu(self, strategy, Row(levels, extents)) for extents in candidates)
            self._menus[strategy, variant] = next((x for x in menus if x.allows({}, {})), None)
        return self._menus[strategy, variant]

    def _first_extents(self, strategy: Strategy, variant: str) -> Iterator[Extents]:
        """An axis of one element would hide a layout, so that comes last."""
        sizer, axes = strategy.families[variant].sizers[variant], strategy.signature.axes
        long = [name for name, x in axes.items() if x.real[0] > 8 and not x.tokens]
        trials = [dict.fromkeys(long, width) for width in _WIDTHS]
        if variant in map(name_of, strategy.common):
            trials += [{**trials[-1], axis: n} for axis in long for n in _MODEL_WIDTHS]
            trials += [dict.fromkeys(long, width) for width in _MODEL_WIDTHS if len(long) > 1]
        if strategy.signature.has_batch:
            trials += [{**each, BATCH: 2} for each in trials[: len(_WIDTHS)]]
        for widths in trials:
            usual = min((*map(widths.__getitem__, long), _WIDTHS[-1]))
            for tokens in sorted(self.batch_sizes or (usual, 1), key=lambda n: (n == 1, n)):
                short = {
                    name: tokens if x.tokens else max(2, x.real[0]) for name, x in axes.items()
                }
                extents = (short | widths).items()
                yield {x: sizer.whole(x, min(n, sizer.axes[x].most)) for x, n in extents}


class Menu:
    """What an accelerator accepts of one variant. `first` is a row that it does."""

    def __init__(self, menus: Menus, strategy: Strategy, first: Row) -> None:
        self._menus, self.strategy, self.first = menus, strategy, first
        self._extents, variant = first.extents or {}, first.levels[VARIANT]
        self._sizer = strategy.families[variant].sizers[variant]
        self._answers: dict[object, bool] = {}

    def allows(self, levels: Levels, extents: Mapping[str, int]) -> bool:
        """Whether it accepts the first call with these changes."""
        if (key := (*levels.items(), *extents.items())) not in self._answers:
            row = Row({**self.first.levels, **levels}, whole := {**self._extents, **extents})
            fits = self._sizer.fits(whole)
            self._answers[key] = fits and self._menus.accepts(self.strategy.call(_Hollow(), row))
        return self._answers[key]

    def levels(self, wanted: Levels) -> Levels:
        """`wanted`, with the plain level in place of each that is declined."""
        signature, plain = self.strategy.signature, self.first.levels
        visible = [name(x) for x in signature.slots for name in (layout_of, offset_of, buffer_of)]
        unusual = (x for x in (*visible, *signature.choices) if wanted[x] != plain[x])
        return {**wanted, **{x: plain[x] for x in unusual if not self.allows({x: wanted[x]}, {})}}

    def extents(self, wanted: Extents) -> Extents:
        """The accepted extent that is nearest to each. A batch axis that has none is left out."""
        nearest = {axis: self._nearest(axis, extent) for axis, extent in wanted.items()}
        extents = {**self._extents, **{axis: n for axis, n in nearest.items() if n is not None}}
        if BATCH not in extents:
            extents.pop(OUTER, None)
        for axis in sorted(extents, key=extents.__getitem__, reverse=True):
            if not self._sizer.fits(extents):
                extents[axis] = self._extents.get(axis, 1)
        return extents

    def _nearest(self, axis: str, wanted: int) -> int | None:
        rounded = (n * tile for tile in _TILES for n in (wanted // tile, wanted // tile + 1))
        powers = (2**power for power in range(wanted.bit_length() + 1))
        usual = *self._menus.batch_sizes, *_MODEL_WIDTHS, self._extents.get(axis, 1)
        others = {*rounded, *powers, *usual} - {0}
        by_distance = sorted(others, key=lambda n: (abs(math.log(n / max(wanted, 1))), n))
        beside = {BATCH: 1} if axis == OUTER and BATCH not in self._extents else {}
        whole = (n for n in (wanted, *by_distance) if n % self._sizer.unit(axis) == 0)
        return next((n for n in whole if self.allows({}, {**beside, axis: n})), None)


@dataclass(frozen=True)
class Fitting:
    """Fits the calls of one case to an accelerator."""

    menus: Menus
    unmet: set[str] = field(default_factory=set)
    """The dimensions in which a call does not have its row's level."""

    def levels(self, strategy: Strategy, wanted: Levels) -> Levels:
        menu = self.menus.of(strategy, wanted[VARIANT])
        levels = menu.levels(wanted) if menu else wanted
        self.unmet.update(name for name in wanted if levels[name] != wanted[name])
        return levels

    def extents(self, strategy: Strategy, levels: Levels, wanted: Extents) -> Extents:
        menu = self.menus.of(strategy, levels[VARIANT])
        extents = menu.extents(wanted) if menu else wanted
        bands = strategy.families[levels[VARIANT]].sizes[levels[SIZE]].bands
        for axis in (axis for axis in wanted if extents.get(axis) != wanted[axis]):
            self.unmet.add(PLACE.name if axis in bands else OTHER_AXES.name)
            self.unmet.update([BATCH_AXES.name] * (axis not in extents))
            self.unmet.update([SIZE] * (axis in bands and extents.get(axis, -1) not in bands[axis]))
        return extents


class _Hollow(Plainest):
    """Draws operands with no values, since `supports` sees none."""

    def values(self, shape: Shape, dtype: DType = dtypes.f32, flavour: str = "normal") -> Array:
        return np.zeros(shape, np.int32 if dtype is dtypes.i32 else np.float32)

    def encode(self, dtype: DType, x: Array) -> Bytes:
        return np.empty((*x.shape[:-1], dtype.nbytes(x.shape[-1])), np.uint8)

    def place(
        self, dtype: DType, layout: Layout, data: Bytes | None = None, *, weight: bool = False
    ) -> Operand:
        return Operand(dtype, layout, np.empty(dtype.nbytes(layout.size), np.uint8), weight)


def any_strategy(d: Drawer) -> Strategy:
    """Any op's strategy. For an accelerator it is that of an op which it has."""
    accepted = dict.fromkeys(menu.strategy for menu in d.fitting.menus) if d.fitting else ()
    return d.pick([*accepted] or STRATEGIES)
