"""A case: one call of an op, with every byte of its operands and of the memory around them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock import DType
from opdock.backend import Array, Bytes
from opdock.ops import Op


def poison(size: int, tag: int) -> Bytes:
    """Bytes that are NaN in every float type and as a block's scale, and huge as an i32.

    A NaN keeps its bits through arithmetic, so a stray store of poison onto the same poison would
    go unseen. Each stretch of memory therefore has a `tag` of its own.
    """
    return np.full(-(-size // 2), 0x7FC0 | tag % 64, np.uint16).view(np.uint8)[:size]


@dataclass(frozen=True)
class Layout:
    """A view within a parent of `size` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int

    @property
    def plain(self) -> bool:
        """Whether the view is the whole parent, in order."""
        dense = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.size == math.prod(self.shape) and self.strides == dense

    def blocks(self, block: int) -> Array:
        """The index within the parent of each of the view's blocks."""
        axes = np.ix_(*map(np.arange, self.shape[:-1]), np.arange(0, self.shape[-1], block))
        elements = sum(axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        return np.asarray((self.offset + elements) // block)


@dataclass(frozen=True, eq=False)
class Operand:
    dtype: DType
    layout: Layout
    parent: Bytes = field(repr=False)
    """The view's values, amid poison."""
    is_weight: bool = False
    """Given as a weight, which a device may repack, and not as state."""

    @classmethod
    def holding(
        cls, dtype: DType, layout: Layout, data: Bytes | None, tag: int, is_weight: bool = False
    ) -> Operand:
        parent = poison(dtype.nbytes(layout.size), tag)
        if data is not None:
            blocks = layout.blocks(dtype.block)
            rows = data.reshape(*blocks.shape, dtype.block_bytes)
            parent.reshape(-1, dtype.block_bytes)[blocks] = rows
        return cls(dtype, layout, parent, is_weight)

    def values(self, parent: Bytes | None = None) -> Array:
        """The view's values at the start, or within a later copy of the parent."""
        dtype, (*outer, row) = self.dtype, self.layout.shape
        blocks = (self.parent if parent is None else parent).reshape(-1, dtype.block_bytes)
        data = blocks[self.layout.blocks(dtype.block)]
        return dtype.decode(data.reshape(*outer, dtype.nbytes(row)))


Operands = Mapping[str, Operand | tuple[Operand, ...]]


@dataclass(frozen=True, eq=False)
class Case:
    op: Op
    operands: Operands
    """By the op's parameter names, in the order of its reference. A table is a tuple."""
    outputs: tuple[Operand, ...]
    """One that is also among the operands is written in place."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    """Every intermediate is a small integer, so the result must match in any precision."""
    free_nans: bool = False
    """Where the reference gives NaN, anything will do."""

    def flat(self) -> dict[str, Operand]:
        """The operands, with each segment of a table on its own."""
        flat: dict[str, Operand] = {}
        for name, operand in self.operands.items():
            if isinstance(operand, tuple):
                flat |= {f"{name} segment {at}": segment for at, segment in enumerate(operand)}
            else:
                flat[name] = operand
        return flat

    def __str__(self) -> str:
        arguments = [*self.operands, *(f"{name}={value!r}" for name, value in self.attrs.items())]
        lines = [f"{self.op.name}({', '.join(arguments)})" + ", an exact case" * self.exact]
        names = {operand: name for name, operand in self.flat().items()}
        for operand, name in names.items():
            values = operand.values()
            text = np.array2string(
                values if values.dtype.kind == "i" else values.astype(np.float32),
                max_line_width=92,
                threshold=72,
                edgeitems=2,
                separator=", ",
            )
            lines += [
                f"{name}: {_describe(operand)}",
                *(f"  {row}" for row in text.split("\n") if row),
            ]
        for out in self.outputs:
            lines.append(f"out: {f'in place of {names[out]}' if out in names else _describe(out)}")
        return "\n".join(lines)


def _describe(operand: Operand) -> str:
    layout = operand.layout
    where = "" if layout.plain else f", strides {list(layout.strides)}, offset {layout.offset}"
    return f"{operand.dtype}{list(layout.shape)}{where}" + ", a weight" * operand.is_weight
