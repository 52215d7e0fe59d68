"""What a call must give. A large weight is cut to the rows that matter before it is decoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock import DType, ops
from opdock.backend import Array, Bytes, Precision
from opdock.dtypes import i32
from opdock_conformance.judge import tolerance

LARGE = 1 << 19
"""The elements of a weight from which it pays to look for rows that repeat."""

_MATRICES: dict[ops.Op, int] = {ops.matmul: 1, ops.matmul_experts: 0}
"""The position of the operand that has a row for each column of the result."""


def expect(
    op: ops.Op,
    types: Sequence[DType],
    rows: Sequence[Bytes],
    attrs: Mapping[str, Any],
    precision: Precision | None,
) -> list[tuple[Array, Array]]:
    """Each result and its bound, from operands as `[..., row bytes]`. With no precision it is 0."""
    rows, columns = list(rows), None
    if op is ops.gather_rows:
        ids = i32.decode(rows[1])
        known = (ids >= 0) & (ids < len(rows[0]))
        if known.sum() < len(rows[0]):
            rows = [rows[0][ids[known]], i32.encode(np.where(known, np.cumsum(known) - 1, -1))]
    elif (at := _MATRICES.get(op)) is not None and _elements(types[at], rows[at]) >= LARGE:
        rows[at], columns = _distinct_rows(rows[at])
    operands = [dtype.decode(data) for dtype, data in zip(types, rows, strict=True)]
    results = op.evaluate(operands, attrs)
    exact = (np.zeros(()),) * len(results)
    bounds = tolerance(op, operands, types, attrs, precision) if precision else exact
    pairs = [(x, np.broadcast_to(bound, x.shape)) for x, bound in zip(results, bounds, strict=True)]
    return pairs if columns is None else [(x[..., columns], y[..., columns]) for x, y in pairs]


def joined(segments: Sequence[Array]) -> Array:
    """A table's segments as one array. A single one is not copied."""
    return segments[0] if len(segments) == 1 else np.concatenate(segments)


def _elements(dtype: DType, data: Bytes) -> int:
    return data.size // dtype.block_bytes * dtype.block


def _distinct_rows(matrices: Bytes) -> tuple[Bytes, Array]:
    """The rows that differ in some matrix of `[..., rows, row bytes]`, and which each row is."""
    flat = np.ascontiguousarray(np.moveaxis(matrices, -2, 0)).reshape(matrices.shape[-2], -1)
    opaque = flat.view(f"V{flat.shape[1]}")[:, 0]
    _, firsts, kinds = np.unique(opaque, return_index=True, return_inverse=True)
    return matrices[..., firsts, :], kinds
