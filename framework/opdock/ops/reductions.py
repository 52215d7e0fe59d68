"""Primitives that combine the elements along the last axis."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from opdock.dtypes import Array, DType, f32, i32
from opdock.graph import Node
from opdock.ops.base import Known, Op, Rowwise
from opdock.ops.sharding import Sharding, whole_weight
from opdock.precision import Precision
from opdock.tensor import Tensor


class Reduce(Rowwise):
    """The `sum` or `max` of each row: f32 [..., N] to [..., 1]. An empty row gives 0 or -inf."""

    name = "reduce"
    primitive = True
    narrow_since = (1, 1)
    kinds = ("sum", "max")
    choices: ClassVar = {"kind": kinds}

    def __call__(self, kind: str, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        shape = (*self.operand("x", x, f32).shape[:-1], 1)
        return self.emit([x], f32, shape, out, kind=self.choice("kind", kind, self.kinds))

    def reference(self, x: Array, *, kind: str) -> Array:
        combine, start = (np.add, 0.0) if kind == "sum" else (np.maximum, -np.inf)
        result: Array = combine.reduce(x, axis=-1, keepdims=True, initial=start)
        return result

    def bound(self, precision: Precision, x: Array, *, kind: str) -> Array | float:
        if kind == "sum":
            return precision.sum_error(x.shape[-1], lambda x: x.sum(axis=-1, keepdims=True), x)
        # Rounding keeps the order, so the largest operand is still the largest.
        return precision.operand_error(self.reference(x, kind=kind))


class Matmul(Op):
    """`out = a @ b.mT`: f32 [..., M, K] by [..., N, K] of any float or block type, to [..., M, N].

    The builder broadcasts the batch axes, so devices see equal ones, perhaps with zero strides.
    """

    name = "matmul"
    primitive = True
    narrow_since = (1, 0)
    compute_bound = True
    matrix_operand = 1

    def __call__(self, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        self.operand("a", a, f32, ranks=(2, 3, 4))
        if self.operand("b", b, ranks=(2, 3, 4)).dtype is i32:
            self.fail(f"b must be of a float or block type, not {b}")
        if a.shape[-1] != b.shape[-1]:
            self.fail(f"a is {a} and b is {b}, but their last axes must be equal")
        batch = self._common_shape(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-2], b.shape[-2])
        if batch and len(b.shape) == 2 and a.size and a.contiguous and out is None:
            # A matmul of two matrices has a weight that a device can pack and the core can shard.
            return self(a.reshape(-1, a.shape[-1]), b).reshape(*shape)
        a, b = (x.broadcast_to(*batch, *x.shape[-2:]) for x in (a, b))
        return self.emit([a, b], f32, shape, out)

    def reference(self, a: Array, b: Array) -> Array:
        return a @ b.mT

    def bound(self, precision: Precision, a: Array, b: Array) -> Array:
        return precision.product_error(a, b)

    def flops(self, call: Node, known: Known) -> int:
        return 2 * call.outputs[0].size * call.inputs[0].shape[-1]

    def column_parallel(self, a: Tensor, b: Tensor) -> Sharding | None:
        return Sharding([None, 0], 1) if len(b.shape) == 2 else None

    def sharding(self, axis: int, /, a: Tensor, b: Tensor) -> Sharding | None:
        """Row-parallel: each device multiplies by its part of K."""
        return Sharding([1, 1], None) if len(b.shape) == 2 and whole_weight([b]) else None

    def admits(self, precision: Precision, types: Sequence[DType]) -> bool:
        return precision.kind != "int8" or types[1].block > 1


class TopK(Rowwise):
    """The `k` largest of each row of f32 [..., N], in falling order, and their i32 indices.

    Ties go to the lower index. NaN counts as -inf.
    """

    name = "top_k"
    primitive = True

    def __call__(
        self, x: Tensor, *, k: int, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        *outer, width = self.operand("x", x, f32).shape
        if width > 2**31:
            self.fail(f"the rows of {x} are too long for i32 indices")
        shape = (*outer, self.count("k", k, 0, width))
        values, indices = out or (x.graph.empty(dtype, shape) for dtype in (f32, i32))
        for tensor, dtype in (values, f32), (indices, i32):
            if self.operand("out", tensor, dtype).shape != shape:
                self.fail(f"out must be {dtype}{list(shape)}, not {tensor}")
        self._record([], [x], [values, indices], {"k": shape[-1]})
        return values, indices

    def reference(self, x: Array, *, k: int) -> tuple[Array, Array]:
        x = np.where(np.isnan(x), -np.inf, x)
        indices = np.argsort(-x, axis=-1, kind="stable")[..., :k]
        return np.take_along_axis(x, indices, axis=-1), indices

    def bound(self, precision: Precision, x: Array, *, k: int) -> tuple[float, float]:
        return 0.0, 0.0


reduce = Reduce()
matmul = Matmul()
top_k = TopK()
