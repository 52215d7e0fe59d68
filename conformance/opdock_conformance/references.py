"""What a call must give. A large weight is cut to the rows that matter before it is decoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock import DType, ops
from opdock.backend import Array, Bytes, Precision
from opdock_conformance.judge import tolerance

LARGE = 1 << 19
"""The elements of a weight from which it pays to look for rows that repeat."""


def expect(
    op: ops.Op,
    types: Sequence[DType],
    rows: Sequence[Bytes],
    attrs: Mapping[str, Any],
    precision: Precision | None,
) -> list[tuple[Array, Array]]:
    """Each result and its bound, from operands as `[..., row bytes]`. With no precision it is 0."""
    rows, columns = only_rows_in_use(op, rows), None
    if (at := op.matrix_operand) is not None and _elements(types[at], rows[at]) >= LARGE:
        rows[at], columns = _distinct_rows(rows[at])
    operands = [dtype.decode(data) for dtype, data in zip(types, rows, strict=True)]
    results = op.evaluate(operands, attrs)
    exact = (np.zeros(()),) * len(results)
    bounds = tolerance(op, operands, types, attrs, precision) if precision else exact
    pairs = [(x, np.broadcast_to(bound, x.shape)) for x, bound in zip(results, bounds, strict=True)]
    return pairs if columns is None else [(x[..., columns], y[..., columns]) for x, y in pairs]


def only_rows_in_use(op: ops.Op, operands: Sequence[Bytes]) -> list[Bytes]:
    """Operands with the same result, whose table has only the rows that their ids name."""
    kept = list(operands)
    if (at := op.row_ids_operand) is not None:
        ids = np.ascontiguousarray(kept[at]).view(np.int32)
        known = (ids >= 0) & (ids < len(kept[0]))
        if len(used := np.unique(ids[known])) < len(kept[0]):
            renumbered = np.where(known, np.searchsorted(used, ids), -1)
            kept[0], kept[at] = kept[0][used], renumbered.astype(np.int32).view(np.uint8)
    return kept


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
