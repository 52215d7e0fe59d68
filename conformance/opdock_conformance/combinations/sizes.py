"""The sizes of a call: one axis, or a product of two, at a limit, and the other axes meanwhile."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opdock_conformance.combinations.signatures import LONGEST, OUTER, Signature

TINY, ANY, TILES, DECODE, PREFILL = MEANWHILE = (
    "tiny",
    "of any size",
    "whole tiles",
    "as in a decode step",
    "as in a prefill",
)
"""What the axes are that are not at a limit."""
IN_MODELS = DECODE, PREFILL

LOWEST, HIGHEST, ROUND, RAGGED = PLACES = "the lowest", "the highest", "whole tiles", "ragged"
"""Where in its band an extent lies. The two ends are the two sides of each limit."""

TILE = 16
_GRID = 1 << 16
_LONG = 8192
_LIMITS = (
    0,
    TILE,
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
