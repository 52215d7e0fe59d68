"""Draws the extents of a call, within the memory and the time that a case may take."""

import math
from collections.abc import Iterable, Mapping

from opdock_conformance.combinations.signatures import (
    LONGEST,
    Axis,
    Signature,
    Slot,
    Variant,
    type_of,
)
from opdock_conformance.combinations.sizes import (
    ANY,
    DECODE,
    HIGHEST,
    IN_MODELS,
    LOWEST,
    NO_LIMIT,
    ROUND,
    TILE,
    TINY,
    Size,
)
from opdock_conformance.drawing import EDGES, Drawer

Extents = dict[str, int]

_DECODE_TOKENS = (1, 1, 1, 2, 4, 8)
_ROOM = 1 << 15
"""The usual limit on an operand's elements, which keeps a case to a few milliseconds."""
_WIDEST_ROOM = 32 * _ROOM
_NARROWEST = 64
"""The shortest row that models have."""
_LARGEST = LONGEST * _NARROWEST
"""The limit that holds even beside a long axis."""
_WEIGHT_ROOM = 4
"""How many times larger a weight may be. `references` reads only its distinct rows."""
_WORK = 64
"""How many multiplications of a matmul take as long as one element of an operand."""


class Sizer:
    """Knows which extents one variant of an op can have."""

    def __init__(self, signature: Signature, variant: Variant) -> None:
        self.axes, self._block = signature.all_axes, type_of(variant).block
        self._wide = signature.wide
        self._budgets = [
            (slot.axes, _WEIGHT_ROOM if slot.role in ("weight", "table") else 1)
            for slot in signature.slots.values()
        ]
        """Each product of axes that is limited, with its limit as a multiple of the room."""
        if signature.work:
            self._budgets.append((Slot(signature.work).axes, _WORK // signature.effort))

    def unit(self, name: str) -> int:
        return self._block if self.axes[name].blocked else 1

    def options(self, size: Size, name: str, limits: Iterable[range] = ()) -> range:
        """The extents within an axis's band that suit the type and the `limits`."""
        band, unit = size.bands[name], self.unit(name)
        ranges = [band] if size.alone else [band, range(self.axes[name].most + 1), *limits]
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
        whole = {name: extents.get(name, self.unit(name)) for name in self.axes}
        too_long = any(
            n > max(self.axes[x].most, self.axes[x].alone, self.unit(x)) for x, n in whole.items()
        )
        whole = {name: max(n, self.axes[name].padded) for name, n in whole.items()}
        return not too_long and not self.crowded(whole, room)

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
        rest = _OtherAxes(self, size, meanwhile, extents, limits, padded)
        room = self._room(d, size, meanwhile, _volume(extents, extents))
        return rest.as_in_a_model(d, room) if meanwhile in IN_MODELS else rest.one_by_one(d, room)

    def _room(self, d: Drawer, size: Size, meanwhile: str, at_limit: int) -> int:
        """The most elements in an operand, if the axes at a limit have `at_limit` together."""
        room = _ROOM * d.pick([*[1] * 11, 8] if meanwhile == ANY else [*[1] * 11, 4, 4, 4, 4, 16])
        if meanwhile == TINY:
            return max(_ROOM, (1 if size.alone else 2) * at_limit)
        if meanwhile in IN_MODELS and (self._wide or d.chance(2)):
            room = max(room, min(d.pick([2, 4]) * _NARROWEST * at_limit, _WIDEST_ROOM))
        if meanwhile in IN_MODELS and size is NO_LIMIT:
            room = max(room, _ROOM * d.pick([2, 4, 8, 8]))
        return room

    def spare(self, extents: Mapping[str, int], name: str, room: int) -> int:
        """How long an axis can be beside the others."""
        others, budgets = {**extents, name: 1}, self._budgets
        return min(room * share // _volume(others, axes) for axes, share in budgets if name in axes)

    def crowded(self, extents: Mapping[str, int], room: int) -> list[str]:
        """The axes of each product that is past its limit."""
        over = (axes for axes, share in self._budgets if _volume(extents, axes) > room * share)
        return [name for axes in over for name in axes]

    def whole(self, name: str, extent: int) -> int:
        """`extent`, rounded up to at least one whole block."""
        return -(-max(extent, 1) // self.unit(name)) * self.unit(name)


class _OtherAxes:
    """The axes of one call that are at no limit, with the least and the most that each can be."""

    def __init__(
        self,
        sizer: Sizer,
        size: Size,
        level: str,
        given: Extents,
        limits: Mapping[str, range],
        padded: Mapping[str, int],
    ) -> None:
        self._sizer, self._level, self._given, self._padded = sizer, level, given, padded
        axes = {name: axis for name, axis in sizer.axes.items() if name not in given}
        least = {name: sizer.whole(name, limits.get(name, range(1)).start) for name in sizer.axes}
        for name, extent in given.items():
            if outer := sizer.axes[name].within:
                least[outer] = max(least[outer], extent)
        self._most = {x: min(axes[x].most, limits.get(x, range(LONGEST))[-1]) for x in axes}
        self._floors = floors = {
            x: max(least[x], min(self._most[x], _floor(axes[x], level))) for x in axes
        }
        # Beside a long axis only one other can be as wide as in a model, and that is a row's.
        room = min(_LARGEST, max(4 * _ROOM, _NARROWEST * _volume(given, given)))
        room = room if level == DECODE or not size.long else room // 2
        while over := [x for x in self._crowded(given, room) if floors[x] > least[x]]:
            name = max(over, key=lambda x: (not axes[x].blocked, floors[x]))
            floors[name] = max(least[name], sizer.whole(name, floors[name] // 2))

    def as_in_a_model(self, d: Drawer, room: int) -> Extents:
        """Give each an extent that models have, and shorten some until the call fits."""
        axes, whole, extents = self._sizer.axes, self._sizer.whole, dict(self._given)
        for name, floor in self._floors.items():
            real = (
                _DECODE_TOKENS if self._level == DECODE and axes[name].tokens else axes[name].real
            )
            extents[name] = max(
                floor, whole(name, d.pick([n for n in real if n <= self._most[name]] or [1]))
            )
        while over := [x for x in self._crowded(extents, room) if extents[x] > self._floors[x]]:
            # A kernel is often chosen by a row's width, so that is the last to give way.
            name = d.pick([x for x in over for _ in range(1 if axes[x].blocked else 3)])
            shorter = [n for n in axes[name].real if whole(name, n) < extents[name]]
            extents[name] = whole(name, max([self._floors[name], *shorter]))
        return extents

    def one_by_one(self, d: Drawer, room: int) -> Extents:
        """Draw each in the room that the earlier ones have left."""
        sizer, extents = self._sizer, dict(self._given)
        for name in d.shuffled(list(self._floors)):
            spare, unit = sizer.spare(self._taken(extents), name, room), sizer.unit(name)
            extent = _extent(d, sizer.axes[name], self._level, min(spare, self._most[name]))
            if self._level in (TINY, ANY) and unit > 1:
                extent = min(extent * unit if self._level == TINY else extent, spare) // unit * unit
            extents[name] = sizer.whole(name, max(extent, self._floors[name]))
        return extents

    def _crowded(self, known: Extents, room: int) -> list[str]:
        return [x for x in self._sizer.crowded(self._taken(known), room) if x in self._floors]

    def _taken(self, known: Extents) -> Extents:
        """The room that each axis takes. One that is not yet known is at its least."""
        return {x: max(n, self._padded.get(x, 1)) for x, n in (self._floors | known).items()}


def _volume(extents: Mapping[str, int], axes: Iterable[str]) -> int:
    """An empty axis counts as 1, since an empty view still has a parent."""
    return math.prod(max(1, extents[name]) for name in axes)


def _within(d: Drawer, options: range, place: str) -> int:
    if place == LOWEST:
        return options[0]
    if place == HIGHEST:
        return options[-1]
    # The ends are the costliest, and have levels of their own, so these favour the low part.
    options = options[: max(TILE, len(options) // d.pick([4, 2, 1]))]
    if place == ROUND:
        tile = d.pick([64, TILE, 32, 256])
        powers = [x for x in options if x.bit_count() == 1]
        return d.pick(
            d.pick([[x for x in options if x % tile == 0]] * 2 + [powers]) or options[-1:]
        )
    edges = [x for x in (*EDGES, options[-1] - options.step) if x in options and x % TILE]
    ragged = [x for x in options if x // options.step % (TILE if options.step == 1 else 2)]
    return d.pick(d.pick([ragged, ragged, edges]) or ragged or options)


def _floor(axis: Axis, meanwhile: str) -> int:
    is_short = meanwhile in (TINY, ANY) or (meanwhile == DECODE and axis.tokens)
    return 1 if is_short else axis.real[0]


def _extent(d: Drawer, axis: Axis, meanwhile: str, most: int) -> int:
    if meanwhile == ANY:
        return d.extent(most)
    if meanwhile == TINY:  # An extent of 1 hides a layout, so it is the least likely.
        return min(most, d.pick([2, 3, 2, 3, 1]))
    if axis.real[0] >= TILE:
        tile = d.pick([64, TILE, 32, 128, 256])
        return tile * d.integer(1, min(most // tile, 12)) if tile <= most else 1
    return d.pick([extent for extent in axis.real if extent <= most] or [1])
