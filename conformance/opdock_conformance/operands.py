"""An operand of a case: every byte of its values, and of the memory around them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from opdock import DType, Tensor
from opdock.backend import Array, Bytes
from opdock.dtypes import i32
from opdock_conformance.cases import Part

STATE, WEIGHT, INPUT, TEMPORARY, OUTPUT = (
    "state",
    "a weight",
    "an input",
    "a temporary",
    "an output",
)
"""The kinds of buffer that an operand may lie in."""


def poison(size: int, tag: int) -> Bytes:
    """Bytes that are NaN in every float type and as a block's scale, and huge as an i32.

    A NaN keeps its bits through arithmetic, so a stray store of poison onto the same poison would
    go unseen. Each stretch of memory therefore has a `tag` of its own.
    """
    return np.full(-(-size // 2), 0x7FC0 | tag % 64, np.uint16).view(np.uint8)[:size]


def is_poison(values: Array) -> Array:
    """Which values are f32 with poison's bits. The NaN that an overflow leads to has others."""
    if values.dtype != np.float32:
        return np.zeros(values.shape, bool)
    return np.asarray(values.view(np.uint32) & 0x7FC0_FFC0 == 0x7FC0_7FC0)


@dataclass(frozen=True)
class Layout(Part):
    """A view within a parent of `size` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.shape, tensor.strides, tensor.offset, math.prod(tensor.storage.shape))

    @property
    def plain(self) -> bool:
        """Whether the view is the whole parent, in order."""
        dense = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.size == math.prod(self.shape) and self.strides == dense

    def within(self, parent: Tensor) -> Tensor:
        return parent.as_strided(self.shape, self.strides, self.offset)

    def blocks(self, dtype: DType, parent: Bytes) -> Array:
        """The view within `parent`, with each block as one opaque element."""
        shape, block = (*self.shape[:-1], self.shape[-1] // dtype.block), f"V{dtype.block_bytes}"
        if 0 in shape:
            return np.empty(shape, block)
        strides = (*map(dtype.nbytes, self.strides[:-1]), self.strides[-1] * dtype.block_bytes)
        return np.ndarray(shape, block, parent, dtype.nbytes(self.offset), strides)

    def __str__(self) -> str:
        where = "" if self.plain else f", strides {list(self.strides)}, offset {self.offset}"
        return f"{list(self.shape)}{where}"


@dataclass(frozen=True, eq=False)
class Operand(Part):
    dtype: DType
    layout: Layout
    parent: Bytes = field(repr=False)
    """The bytes that the view lies in. All but its own values are poison."""
    is_weight: bool = False
    """Whether it is given as a weight, which a device may repack, or else as state."""

    @classmethod
    def holding(
        cls, dtype: DType, layout: Layout, data: Bytes | None, tag: int, is_weight: bool = False
    ) -> Operand:
        parent = poison(dtype.nbytes(layout.size), tag)
        if data is not None and data.size:
            blocks = layout.blocks(dtype, parent)
            blocks[...] = np.ascontiguousarray(data).view(blocks.dtype)
        return cls(dtype, layout, parent, is_weight)

    def values(self) -> Array:
        return self.dtype.decode(self.rows())

    def rows(self) -> Bytes:
        """The bytes of its values, as `[..., row bytes]`."""
        blocks = self.layout.blocks(self.dtype, self.parent)
        data = np.ascontiguousarray(blocks).reshape(-1).view(np.uint8)
        *outer, row = self.layout.shape
        return data.reshape(*outer, self.dtype.nbytes(row))

    def cut(self, axis: int, start: int, stop: int) -> Operand:
        """A part of the view, within the same parent."""
        shape, offset = list(self.layout.shape), self.layout.offset
        shape[axis], offset = stop - start, offset + start * self.layout.strides[axis]
        return replace(self, layout=replace(self.layout, shape=tuple(shape), offset=offset))

    def mirrored(self) -> Operand:
        """A copy with its values in the reverse order. Integers stay, since they may be indices."""
        parent = self.parent.copy()
        if self.dtype is not i32:
            blocks = self.layout.blocks(self.dtype, parent)
            blocks[...] = np.flip(self.layout.blocks(self.dtype, self.parent))
        return replace(self, parent=parent)

    def show(self) -> str:
        values = self.values()
        text = np.array2string(
            values if values.dtype.kind == "i" else values.astype(np.float32),
            max_line_width=92,
            threshold=72 if math.prod(values.shape[:-1]) <= 12 else 0,
            edgeitems=2,
            separator=", ",
        )
        return "\n".join([str(self), *(f"  {row}" for row in text.split("\n") if row)])

    def __str__(self) -> str:
        return f"{self.dtype}{self.layout}" + ", a weight" * self.is_weight
