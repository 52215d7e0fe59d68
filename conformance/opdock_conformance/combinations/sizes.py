"""The sizes of a call: one axis, or a product of two, at a limit, and the other axes meanwhile."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from opdock_conformance.combinations.signatures import (
    LONGEST,
    OUTER,
    Axis,
    Signature,
    Slot,
    Variant,
    type_of,
)
from opdock_conformance.drawing import EDGES, Drawer

Extents = dict[str, int]

TINY, ANY, TILES, DECODE, PREFILL = MEANWHILE = (
    "tiny",
    "of any size",
    "whole tiles",
    "as in a decode step",
    "as in a prefill",
)
"""What the axes are that are not at a limit."""
IN_MODELS = DECODE, PREFILL

LOWEST, HIGHEST, TILED, RAGGED = PLACES = "the lowest", "the highest", "whole tiles", "ragged"
"""Where in its band an extent lies. The two ends are the two sides of each limit."""

_TILE = 16
_GRID = 1 << 16
_LONG = 8192
_LIMITS = (
    0,
    _TILE,
    128,  # A signed byte, and a usual workgroup.
    256,  # An unsigned byte.
    1024,  # The largest workgroup.
    _LONG,  # Rows that no longer fit in shared memory.
    _GRID // 2,  # A signed 16-bit integer.
    _GRID,  # An unsigned one, and an axis of a launch grid.
    LONGEST,
)
_BANDS = (range(1), *(range(low + 1, high + 1) for low, high in itertools.pairwise(_LIMITS)))
_FACTOR = 280
"""The most that the shorter axis is, of two whose product is past the grid."""
_DECODE_TOKENS = (1, 1, 1, 2, 4, 8)
_ROOM = 1 << 15
"""The usual limit on an operand's elements, which keeps a case to a few milliseconds."""
_WIDE = 32 * _ROOM
_NARROWEST = 64
"""The shortest row that models have."""
_LARGEST = LONGEST * _NARROWEST
"""The limit that holds even beside a long axis."""
_WEIGHT_ROOM = 4
"""How many times larger a weight may be. `references` reads only its distinct rows."""
_WORK = 64
"""How many multiplications of a matmul take as long as one element of an operand."""


@dataclass(frozen=True)
class Size:
    """The axes that are at a limit, with the band of each."""

    name: str
    bands: Mapping[str, range]
    alone: bool = False
    """Whether it leaves room for nothing but the plainest call."""

    @property
    def least(self) -> int:
        return math.prod(band.start for band in self.bands.values())

    @property
    def long(self) -> bool:
        return self.least > _LONG


NO_LIMIT = Size("at no limit", {})


def sizes_of(signature: Signature) -> Iterator[Size]:
    yield NO_LIMIT
    axes = {name: axis for name, axis in signature.all_axes.items() if name != OUTER}
    for (name, axis), band in itertools.product(axes.items(), _BANDS):
        if band.start <= axis.most and (band.start or axis.may_be_empty):
            yield Size(f"{name} {_band_name(band)}", {name: band})
    for name, extent in ((name, axis.alone) for name, axis in axes.items() if axis.alone):
        yield Size(f"{name} of {extent:,}", {name: range(extent, extent + 1)}, alone=True)
    for a, b in itertools.combinations(axes, 2):
        if any({a, b} <= {*slot.axes} for slot in signature.slots.values()):
            shorter, longer = sorted((a, b), key=lambda name: (axes[name].most, axes[name].blocked))
            most = min(axes[shorter].most, _FACTOR)
            first = range(most - most // 8, most + 1)
            second = range(least := _GRID // first.start + 1, least + least // 4)
            if most > _FACTOR // 4 and second.start <= axes[longer].most:
                bands = {shorter: first, longer: second}
                yield Size(f"{a} * {b} past {_GRID:,}", bands)


def _band_name(band: range) -> str:
    if band[-1] == LONGEST:
        return f"past {band.start - 1:,}"
    return f"from {band.start:,} to {band[-1]:,}" if band.start else "0"


class Sizer:
    """Draws the extents of a call, within the memory and the time that a case may take."""

    def __init__(self, signature: Signature, variant: Variant) -> None:
        self._axes, self._block = signature.all_axes, type_of(variant).block
        self._wide = signature.wide
        self._budgets = [
            (slot.axes, _WEIGHT_ROOM if slot.role in ("weight", "table") else 1)
            for slot in signature.slots.values()
        ]
        """Each product of axes that is limited, with its limit as a multiple of the room."""
        if signature.work:
            self._budgets.append((Slot(signature.work).axes, _WORK // signature.effort))

    def unit(self, name: str) -> int:
        return self._block if self._axes[name].blocked else 1

    def options(self, size: Size, name: str, limits: Iterable[range] = ()) -> range:
        """The extents within an axis's band that suit the type and the `limits`."""
        band, unit = size.bands[name], self.unit(name)
        ranges = [band] if size.alone else [band, range(self._axes[name].most + 1), *limits]
        start, stop = max(x.start for x in ranges), min(x.stop for x in ranges)
        return range(-(-start // unit) * unit, stop, unit)

    def can_be(self, size: Size, room: int = _LARGEST) -> bool:
        options = {name: self.options(size, name) for name in size.bands}
        longest = {name: each[-1] for name, each in options.items() if each}
        return len(longest) == len(options) and self.fits(longest, room)

    def is_modest(self, size: Size) -> bool:
        """Whether its smallest case leaves time for more steps after it."""
        return self.can_be(size, _LARGEST // 8)

    def fits(self, extents: Mapping[str, int], room: int = _LARGEST) -> bool:
        """Whether a case may be this large. An axis that is left out is as short as it can be."""
        whole = {name: extents.get(name, self.unit(name)) for name in self._axes}
        too_long = any(
            n > max(self._axes[x].most, self._axes[x].alone, self.unit(x)) for x, n in whole.items()
        )
        whole = {name: max(n, self._axes[name].padded) for name, n in whole.items()}
        return not too_long and not self._crowded(whole, room)

    def draw(
        self,
        d: Drawer,
        size: Size,
        place: str,
        meanwhile: str,
        limits: Mapping[str, range],
        padded: Mapping[str, int],
    ) -> Extents:
        """An extent for each axis, within its `limits`. It takes the room of at least `padded`."""
        extents = {
            name: _within(d, self.options(size, name, [limits.get(name, band)]), place)
            for name, band in size.bands.items()
        }
        least = {name: self.unit(name) for name in self._axes}
        least |= {name: self._whole(name, each.start) for name, each in limits.items()}
        for name, extent in extents.items():
            if outer := self._axes[name].within:
                least[outer] = max(least[outer], extent)
        rest = [name for name in self._axes if name not in extents]
        most = {x: min(self._axes[x].most, limits.get(x, range(LONGEST))[-1]) for x in rest}
        floors = {x: max(least[x], min(most[x], _floor(self._axes[x], meanwhile))) for x in rest}

        def taken(known: Extents) -> Extents:
            return {x: max(n, padded.get(x, 1)) for x, n in (floors | known).items()}

        # Beside a long axis only one other can be as wide as in a model, and that is a row's.
        limit = min(_LARGEST, max(4 * _ROOM, _NARROWEST * _volume(extents, extents)))
        limit = limit if meanwhile == DECODE or not size.long else limit // 2
        while roomy := [
            x for x in self._crowded(taken(extents), limit) if floors.get(x, 0) > least[x]
        ]:
            name = max(roomy, key=lambda x: (not self._axes[x].blocked, floors[x]))
            floors[name] = max(least[name], self._whole(name, floors[name] // 2))
        room = _ROOM * d.pick([*[1] * 11, 8] if meanwhile == ANY else [*[1] * 11, 4, 4, 4, 4, 16])
        if meanwhile == TINY:
            room = max(_ROOM, (1 if size.alone else 2) * _volume(extents, extents))
        if meanwhile in IN_MODELS:
            if self._wide or d.chance(2):
                room = max(
                    room, min(d.pick([2, 4]) * _NARROWEST * _volume(extents, extents), _WIDE)
                )
            room = max(room, _ROOM * d.pick([2, 4, 8, 8]) if size is NO_LIMIT else 0)
            extents |= {x: max(floors[x], self._real(d, x, meanwhile, most[x])) for x in rest}
            while over := [
                x
                for x in self._crowded(taken(extents), room)
                if x in rest and extents[x] > floors[x]
            ]:
                # A kernel is often chosen by a row's width, so that is the last to give way.
                name = d.pick([x for x in over for _ in range(1 if self._axes[x].blocked else 3)])
                shorter = [n for n in self._axes[name].real if self._whole(name, n) < extents[name]]
                extents[name] = self._whole(name, max([floors[name], *shorter]))
            return extents
        for name in d.shuffled(rest):
            others = taken(extents) | {name: 1}
            spare = min(room * k // _volume(others, xs) for xs, k in self._budgets if name in xs)
            extent = _meanwhile(d, self._axes[name], meanwhile, min(spare, most[name]))
            if meanwhile in (TINY, ANY) and self.unit(name) > 1:
                extent = extent * self.unit(name) if meanwhile == TINY else extent
                extent = min(extent, spare) // self.unit(name) * self.unit(name)
            extents[name] = self._whole(name, max(extent, floors[name]))
        return extents

    def _real(self, d: Drawer, name: str, phase: str, most: int) -> int:
        axis = self._axes[name]
        options = _DECODE_TOKENS if phase == DECODE and axis.tokens else axis.real
        return self._whole(name, d.pick([n for n in options if n <= most] or [1]))

    def _crowded(self, extents: Mapping[str, int], room: int) -> list[str]:
        """The axes of each product that is past its limit."""
        over = (axes for axes, share in self._budgets if _volume(extents, axes) > room * share)
        return [name for axes in over for name in axes]

    def _whole(self, name: str, extent: int) -> int:
        return -(-max(extent, 1) // self.unit(name)) * self.unit(name)


def _volume(extents: Mapping[str, int], axes: Iterable[str]) -> int:
    """An empty axis counts as 1, since an empty view still has a parent."""
    return math.prod(max(1, extents[name]) for name in axes)


def _within(d: Drawer, options: range, place: str) -> int:
    if place == LOWEST:
        return options[0]
    if place == HIGHEST:
        return options[-1]
    # The ends are the costliest, and have levels of their own, so these favour the low part.
    options = options[: max(_TILE, len(options) // d.pick([4, 2, 1]))]
    if place == TILED:
        tile = d.pick([64, _TILE, 32, 256])
        powers = [x for x in options if x.bit_count() == 1]
        return d.pick(
            d.pick([[x for x in options if x % tile == 0]] * 2 + [powers]) or options[-1:]
        )
    edges = [x for x in (*EDGES, options[-1] - options.step) if x in options and x % _TILE]
    ragged = [x for x in options if x // options.step % (_TILE if options.step == 1 else 2)]
    return d.pick(d.pick([ragged, ragged, edges]) or ragged or options)


def _floor(axis: Axis, meanwhile: str) -> int:
    is_short = meanwhile in (TINY, ANY) or (meanwhile == DECODE and axis.tokens)
    return 1 if is_short else axis.real[0]


def _meanwhile(d: Drawer, axis: Axis, meanwhile: str, most: int) -> int:
    if meanwhile == ANY:
        return d.extent(most)
    if meanwhile == TINY:  # An extent of 1 hides a layout, so it is the least likely.
        return min(most, d.pick([2, 3, 2, 3, 1]))
    if axis.real[0] >= _TILE:
        tile = d.pick([64, _TILE, 32, 128, 256])
        return tile * d.integer(1, min(most // tile, 12)) if tile <= most else 1
    return d.pick([extent for extent in axis.real if extent <= most] or [1])
