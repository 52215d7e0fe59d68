"""The draws that every op's strategy is made of. Each shrinks to small, dense and plain."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from hypothesis import strategies as st

from opdock import DType, dtypes
from opdock.backend import Array, Bytes
from opdock_conformance import values
from opdock_conformance.operands import Layout, Operand
from opdock_conformance.values import Shape

T = TypeVar("T")

_ELEMENTS = 1 << 15
"""The usual limit on an operand, which keeps a case to a few milliseconds."""
_LARGEST_EXTENT = 8200
# Kernels switch code paths at powers of two, so draw both sides of each.
_EDGES: list[int] = sorted({2**power + step for power in range(3, 14) for step in (-1, 0, 1)})
_TILES = (64, 4, 16, 32, 128, 256)
_CEILINGS = (100, 700, 2100, _LARGEST_EXTENT)
_EMPTY_ONE_IN = 24
_RANK = 4


def volume(shape: Sequence[int]) -> int:
    """The size of `shape` with empty axes counted as 1, since an empty view still has a parent."""
    return math.prod(max(1, extent) for extent in shape)


_integers = functools.cache(st.integers)


@functools.cache
def _index(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


class Drawer:
    """Draws the parts of one case. Layouts are independent of shapes, values and each other."""

    thin = False
    """Whether a strategy must keep small the sizes that it picks by itself."""
    _gaps: Sequence[int] = (0, 0, 1, 3)

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw
        self._tags, self._weighted = 0, False
        # A kernel's fastest path needs all operands dense at once, which is rare by chance.
        self._dense = self.chance(6)
        self.real = False
        """Whether the call must look like one of a real model's."""
        if not self.thin and self.chance(5):
            self.like_a_model()
        self.room = _ELEMENTS * (8 if self.chance(12) else 1)
        """The most elements in an operand."""

    def whole_weights(self) -> None:
        """From now on, each operand that may be a weight is a whole one, as in a model."""
        self._dense = self._weighted = True

    def like_a_model(self) -> None:
        """From now on, weights are whole, operands dense and extents multiples of tiles."""
        self.whole_weights()
        self.real = True

    def pick(self, options: Sequence[T]) -> T:
        return options[self._draw(_index(len(options)))]

    def integer(self, low: int, high: int) -> int:
        return self._draw(_integers(low, high))

    def chance(self, one_in: int) -> bool:
        return self.pick(range(one_in)) == one_in - 1

    def weight(self) -> bool:
        """Whether to give an operand as a weight."""
        return self._weighted or self.chance(2)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.integer(0, 2**16))

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        """One or more of something, any of which a shrink may drop."""
        return self._draw(st.lists(st.builds(draw_one), min_size=1, max_size=most))

    def extent(self, most: int = _LARGEST_EXTENT) -> int:
        if self.chance(_EMPTY_ONE_IN):
            return 0
        most = max(1, min(most, _LARGEST_EXTENT))
        kind = "round" if self.real else self.pick(["small", "edge", "any"])
        if kind == "round" and most >= min(_TILES):
            tile = self.pick([tile for tile in _TILES if tile <= most])
            return tile * self.integer(1, min(most // tile, 12))
        if kind == "edge" and most >= _EDGES[0]:
            return self.pick([edge for edge in _EDGES if edge <= most])
        return self.integer(1, min(most, 9 if kind == "small" else self.pick(_CEILINGS)))

    def axis(self, most: int = _LARGEST_EXTENT, block: int = 1) -> int:
        """An extent in whole blocks, of the sort that a launch grid may have to cover."""
        return self.extent(min(most, _LARGEST_EXTENT) // block) * block

    def shape(self, rank: int | None = None, block: int = 1) -> Shape:
        """Any axis may be the long one, though most often the last is."""
        rank, most = (rank, rank) if rank else (self.integer(1, _RANK), _RANK)
        first = self.integer(0, rank - 1) if self.chance(3) else rank - 1
        extents = [*[1] * (rank - 1), block]
        for axis in first, *(axis for axis in reversed(range(rank)) if axis != first):
            unit = extents[axis]
            extents[axis] = self.axis(self.room * unit // volume(extents), unit)
        # With as many draws at every rank, a shrink can drop an axis and leave the rest as it is.
        for _ in range(most - rank):
            self.extent(1)
        return tuple(extents)

    def flavour(self) -> str:
        return self.pick(list(values.FLAVOURS))

    def values(self, shape: Shape, dtype: DType = dtypes.f32, flavour: str | None = None) -> Array:
        flavour, rng = flavour or self.flavour(), self.rng()
        if dtype is dtypes.i32:
            return values.whole_numbers(rng, shape, flavour)
        return values.in_range(values.FLAVOURS[flavour](rng, shape), dtype)

    def layout(self, shape: Shape, block: int = 1, *, repeats: bool = False) -> Layout:
        rank = len(shape)
        order, gaps, steps, offset, tail = list(range(rank)), [0] * rank, [1] * rank, 0, 0
        movable = rank - (block > 1)  # The last axis of a block type stays where it is.
        if not self._dense and self._strided():
            offset, tail = self.pick([0, 1, 2, 3, 5, 16, 67]) * block, 64 * block
            gaps = [self.pick(self._gaps) for _ in shape]
            if self.chance(3):
                order[:movable] = self._draw(st.permutations(order[:movable]))
            if movable and self.chance(3):
                steps[self.integer(0, movable - 1)] = self.pick([2, 3, 0] if repeats else [2, 3])
        strides, size = [0] * rank, 1
        for axis in reversed(order):
            strides[axis] = size * steps[axis]
            gap = gaps[axis] * (block if axis == rank - 1 else 1)
            size *= shape[axis] * max(1, steps[axis]) + gap
        return Layout(shape, tuple(strides), offset, offset + size + tail)

    def operand(
        self, x: Array, dtype: DType = dtypes.f32, *, weight: bool = False, repeats: bool = True
    ) -> Operand:
        """`x` in some layout. With `repeats`, that may broadcast one slice of it over an axis."""
        with np.errstate(all="ignore"):
            return self._place(dtype.encode(x), dtype, x.shape, weight, repeats)

    def any_operand(
        self, shape: Shape, dtype: DType, flavour: str | None = None, *, weight: bool = False
    ) -> Operand:
        if dtype.block == 1:
            return self.operand(self.values(shape, dtype, flavour), dtype, weight=weight)
        data = values.blocks(self.rng(), shape, dtype, flavour or self.flavour())
        return self._place(data, dtype, shape, weight=True, repeats=True)

    def output(self, shape: Shape, dtype: DType = dtypes.f32, *in_place: Operand) -> Operand:
        """A place for a result, or one of the inputs `in_place` if that can hold it."""
        able = [
            x
            for x in in_place
            if (x.dtype, x.layout.shape) == (dtype, shape)
            and all(x.layout.strides)
            and not x.is_weight
        ]
        if able and self.chance(3):
            return self.pick(able)
        return Operand.holding(dtype, self.layout(shape), None, self._tag())

    def segments(self, rows: int, multiple: int = 1) -> list[slice]:
        """Divide `rows` into a table's equal segments and its shorter last one."""
        units = rows // multiple
        each = -(-units // self.pick([1, 1, 2, 3, 7])) * multiple
        return [slice(at, min(at + each, rows)) for at in range(0, rows or 1, each or 1)]

    def _strided(self) -> bool:
        return self.chance(2)

    def _place(
        self, data: Bytes, dtype: DType, shape: Shape, weight: bool, repeats: bool
    ) -> Operand:
        layout = self.layout(shape, dtype.block, repeats=repeats)
        return Operand.holding(dtype, layout, data, self._tag(), weight)

    def _tag(self) -> int:
        self._tags += 1
        return self._tags


class Thin(Drawer):
    """Draws extents of 1 to 3, but for the axes that `long` names by the order of their draws."""

    thin = True
    _gaps = (0, 1, 1, 3)

    def __init__(self, outer: Drawer, long: dict[int, int] | None = None) -> None:
        super().__init__(outer._draw)
        self.axes = 0
        """How many axes it has drawn."""
        self._long = long or {}

    def extent(self, most: int = _LARGEST_EXTENT) -> int:
        return self.pick([2, 1, 3])

    def axis(self, most: int = _LARGEST_EXTENT, block: int = 1) -> int:
        self.axes += 1
        if long := self._long.get(self.axes - 1):
            return -(-long // block) * block
        return (self.pick([2, 1]) if self._long else self.extent()) * block

    def _strided(self) -> bool:
        """Usually true, since it is the strided kernels that put an axis on the launch grid."""
        return self.pick([False, True, True, True])
