"""A strided array in a buffer, in NumPy's axis order, with the views that lowering needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opdock import DType
from opdock.backend import Buffer, View
from opdock_ggml.prototypes import RANK


class Array(NamedTuple):
    buffer: Buffer | None
    """None for memory that is only being counted."""
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, as a `View`'s are."""
    packed: bool = False
    """Whether it is all of a weight that has a tensor of its own."""

    @classmethod
    def of(cls, view: View) -> Array:
        strides = _dense_strides(view.shape) if view.packing else view.strides
        return cls(view.buffer, view.offset, view.dtype, view.shape, strides, bool(view.packing))

    @classmethod
    def dense(cls, buffer: Buffer | None, offset: int, dtype: DType, shape: Sequence[int]) -> Array:
        return cls(buffer, offset, dtype, tuple(shape), _dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def ggml_strides(self) -> list[int]:
        """In bytes, the innermost first. An axis of one element gets the stride of a dense one."""
        dtype, padding = self.dtype, (1,) * (RANK - len(self.shape))
        shape, strides = self.shape[::-1] + padding, self.strides[::-1] + padding
        result = [dtype.block_bytes * (strides[0] if shape[0] > 1 else 1)]
        following = result[0] * (shape[0] // dtype.block)
        for extent, stride in zip(shape[1:], strides[1:], strict=True):
            result.append(dtype.nbytes(stride) if extent > 1 else following)
            following = result[-1] * extent
        return result

    def part(self, axis: int, start: int, stop: int, step: int = 1) -> Array:
        """The elements from `start` to `stop`, or to the end, of one axis."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + self.dtype.nbytes(start * strides[axis])
        shape[axis] = len(range(start, min(stop, shape[axis]), step))
        strides[axis] *= step
        return Array(self.buffer, offset, self.dtype, tuple(shape), tuple(strides))

    def transpose(self, *axes: int) -> Array:
        shape, strides = (tuple(each[at] for at in axes) for each in (self.shape, self.strides))
        return Array(self.buffer, self.offset, self.dtype, shape, strides)

    def reshape(self, *shape: int) -> Array:
        assert self.is_dense
        assert math.prod(shape) == self.size
        return Array.dense(self.buffer, self.offset, self.dtype, shape)

    def expand(self, axis: int) -> Array:
        """With a new axis of one element before `axis`."""
        shape, strides = ((*x[:axis], 1, *x[axis:]) for x in (self.shape, self.strides))
        return Array(self.buffer, self.offset, self.dtype, shape, strides, self.packed and not axis)

    def split(self, axis: int, outer: int) -> Array:
        """With `axis` as two axes, of which the first has `outer` elements."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * inner, *self.strides[axis:])
        return Array(self.buffer, self.offset, self.dtype, shape, strides)

    def broadcast(self, *shape: int) -> Array:
        if shape == self.shape:
            return self
        own = zip(self.shape, self.strides, strict=True)
        strides = [0] * (len(shape) - len(self.shape)) + [x * (n > 1) for n, x in own]
        return Array(self.buffer, self.offset, self.dtype, shape, tuple(strides))

    def compact(self, axes: int = RANK) -> Array:
        """With one element of each broadcast axis among the first `axes`."""
        pairs = enumerate(zip(self.shape, self.strides, strict=True))
        shape = tuple(extent if stride or at >= axes else 1 for at, (extent, stride) in pairs)
        return self if shape == self.shape else self._replace(shape=shape)

    def as_type(self, dtype: DType) -> Array | None:
        """The bytes of its rows as values of a plain type, if they are aligned for that."""
        sizes = [self.dtype.nbytes(x) for x in (*self.strides[:-1], self.shape[-1])]
        used = [size for size, n in zip(sizes, (*self.shape[:-1], 2), strict=True) if n > 1]
        if not self.has_dense_rows or any(x % dtype.block_bytes for x in (self.offset, *used)):
            return None
        *strides, width = (size // dtype.block_bytes for size in sizes)
        return Array(self.buffer, self.offset, dtype, (*self.shape[:-1], width), (*strides, 1))


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(strides[::-1])
