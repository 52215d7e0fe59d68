"""Primitives that move values and round them at most once, to nearest with ties to even."""

from typing import Any

import numpy as np

from opdock.dtypes import CACHE_TYPES, FLOATS, Array, DType, f32, i32
from opdock.graph import Node
from opdock.ops.base import Elementwise, Known, Op, Table, loaded, rows_named
from opdock.ops.sharding import Sharding
from opdock.tensor import Tensor


class Copy(Elementwise):
    """`out = x`, between any layouts.

    Casts go from any float or block type to any float type, and from i32 to f32.
    """

    name = "copy"
    primitive = True
    flops_per_element = 0

    def __call__(
        self, x: Tensor, dtype: DType | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        self.operand("x", x)
        if out is not None:
            x = self._broadcast("x", x, self.operand("out", out).shape)
        dtype = dtype or (x if out is None else out).dtype
        if dtype not in ((i32, f32) if x.dtype is i32 else FLOATS):
            self.fail(f"there is no cast from {x.dtype} to {dtype!r}")
        return self.emit([x], dtype, x.shape, out)

    def reference(self, x: Array) -> Array:
        return x


class GatherRows(Op):
    """`out[i] = table[ids[i]]`, or zeros where the id is out of range.

    table: any type [R, C] or [R, H, C]; ids: i32 [N]; out: f32, or i32 from an i32 table.
    """

    name = "gather_rows"
    primitive = True
    flops_per_element = 0
    vocab_parallel = True
    row_ids_operand = 1

    def __call__(self, table: Table, ids: Tensor, *, out: Tensor | None = None) -> Tensor:
        segments = self.table("table", table, ranks=(2, 3))
        self.operand("ids", ids, i32, ranks=(1,))
        shape = (*ids.shape, *segments[0].shape[1:])
        return self.emit([ids], loaded(segments[0].dtype), shape, out, tables=[segments])

    def reference(self, table: Array, ids: Array) -> Array:
        rows = np.zeros((len(ids), *table.shape[1:]), table.dtype)
        valid = (ids >= 0) & (ids < len(table))
        rows[valid] = table[ids[valid]]
        return rows

    def table_rows(self, call: Node, known: Known) -> int:
        return rows_named(call.tables[0], call.inputs[0], known)

    def sharding(self, axis: int, /, *_: Any) -> Sharding | None:
        return Sharding([axis, None], axis) if axis else None


class ScatterRows(Op):
    """`table[ids[i]] = rows[i]`, in place. An id out of range writes nothing.

    table: a float type, q8_0, q4_0 or i32, [R, C] or [R, H, C]; ids: i32 [N]; rows: f32, or i32
    for an i32 table. Where ids repeat, that row's bytes come from any of their rows.

    A q8_0 block's scale is its largest magnitude over 127, and a q4_0 block's is its value of
    largest magnitude over -8. Each value takes the nearest quant. So rows that were gathered from
    such a table are stored unchanged. A scale past the largest f16 gives any values in its block.
    """

    name = "scatter_rows"
    primitive = True
    flops_per_element = 0
    reads_tables = False
    writes_tables = True

    def __call__(self, table: Table, ids: Tensor, rows: Tensor) -> None:
        segments = self.table("table", table, *CACHE_TYPES, i32, ranks=(2, 3))
        self.operand("ids", ids, i32, ranks=(1,))
        self.operand("rows", rows, loaded(segments[0].dtype))
        if rows.shape != (*ids.shape, *segments[0].shape[1:]):
            self.fail(f"rows {rows} do not match ids {ids} and table {segments[0]}")
        self._record([segments], [ids, rows], [], {})

    def reference(self, table: Array, ids: Array, rows: Array) -> Array:
        valid = (ids >= 0) & (ids < len(table))
        updated = table.copy()
        updated[ids[valid]] = rows[valid]
        return updated

    def table_rows(self, call: Node, known: Known) -> int:
        return rows_named(call.tables[0], call.inputs[0], known)

    def sharding(self, axis: int, /, *_: Any) -> Sharding | None:
        return Sharding([axis, None, axis], axis) if axis else None


copy = Copy()
gather_rows = GatherRows()
scatter_rows = ScatterRows()
