"""The matmul of a mixture of experts."""

from collections.abc import Callable, Sequence

import numpy as np

from opdock.dtypes import Array, DType, f32, i32
from opdock.graph import Node
from opdock.ops.base import Known, Op, Table, rows_named
from opdock.ops.elementwise import binary, where
from opdock.ops.movement import gather_rows
from opdock.ops.reductions import matmul
from opdock.ops.sharding import Sharding, whole_weight
from opdock.precision import Precision
from opdock.tensor import Tensor


class MatmulExperts(Op):
    """`out[t, s] = experts[ids[t, s]] @ a[t, s]`, or zeros where the id is out of range.

    experts: table [E, N, K] of any float or block type
    a: f32 [T, S, K], or [T, 1, K] for one row that all of a token's experts read
    ids: i32 [T, S], which may repeat within a token; out: f32 [T, S, N]
    """

    name = "matmul_experts"
    narrow_since = (1, 0)
    compute_bound = True
    matrix_operand = 0
    row_ids_operand = 2

    def __call__(
        self, experts: Table, a: Tensor, ids: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        segments = self.table("experts", experts, ranks=(3,))
        if segments[0].dtype is i32:
            self.fail(f"experts must be of a float or block type, not {segments[0]}")
        _, outputs, width = segments[0].shape
        self.operand("ids", ids, i32, ranks=(2,))
        if self.operand("a", a, f32, ranks=(3,)).shape[::2] != (ids.shape[0], width):
            self.fail(f"a {a} does not match ids {ids} and experts {segments[0]}")
        a = self._broadcast("a", a, (*ids.shape, width))
        return self.emit([a, ids], f32, (*ids.shape, outputs), out, tables=[segments])

    def admits(self, precision: Precision, types: Sequence[DType]) -> bool:
        return precision.kind != "int8" or types[0].block > 1

    def reference(self, experts: Array, a: Array, ids: Array) -> Array:
        return _by_expert(matmul.reference, experts, a, ids)

    def bound(self, precision: Precision, experts: Array, a: Array, ids: Array) -> Array:
        return _by_expert(precision.product_error, experts, a, ids)

    def decompose(
        self, experts: Sequence[Tensor], a: Tensor, ids: Tensor, *, out: Tensor, tile_bytes: int
    ) -> None:
        """Each row gathers its own expert, in tiles of at least one of the expert's rows."""
        if out.shape[1] > out.shape[0]:  # The loop is over the shorter of the two axes.
            a, ids, out = a.transpose(1, 0, 2), ids.transpose(), out.transpose(1, 0, 2)
        tokens, slots, outputs = out.shape
        row_bytes = 4 * max(1, a.shape[2])
        tile_rows = max(1, min(outputs, tile_bytes // row_bytes))
        tile_tokens = max(1, tile_bytes // (row_bytes * tile_rows))
        for slot in range(slots):
            for first in range(0, tokens, tile_tokens):
                for start in range(0, outputs, tile_rows):
                    some, rows = slice(first, first + tile_tokens), slice(start, start + tile_rows)
                    chosen = gather_rows([x[:, rows] for x in experts], ids[some, slot])
                    matmul(a[some, slot, None], chosen, out=out[some, slot, None, rows])
        known = binary("le", 0, ids) * binary("lt", ids, sum(x.shape[0] for x in experts))
        where(known[..., None], out, 0.0, out=out)  # Zeros times a NaN row would not be zeros.

    def flops(self, call: Node, known: Known) -> int:
        return matmul.flops(call, known)

    def table_rows(self, call: Node, known: Known) -> int:
        return rows_named(call.tables[0], call.inputs[1], known)

    def column_parallel(self, experts: Sequence[Tensor], a: Tensor, ids: Tensor) -> Sharding:
        return Sharding([1, None, None], 2)

    def sharding(self, axis: int, /, experts: Sequence[Tensor], *_: Tensor) -> Sharding | None:
        """Row-parallel: each device multiplies by its part of K, in every expert."""
        return Sharding([2, 2, None], None) if whole_weight(experts) else None


def _by_expert(
    multiply: Callable[[Array, Array], Array], experts: Array, a: Array, ids: Array
) -> Array:
    out, a = np.zeros((*ids.shape, experts.shape[1])), np.broadcast_to(a, (*ids.shape, a.shape[2]))
    for expert in np.unique(ids[(ids >= 0) & (ids < len(experts))]):
        out[ids == expert] = multiply(a[ids == expert], experts[expert])
    return out


matmul_experts = MatmulExperts()
