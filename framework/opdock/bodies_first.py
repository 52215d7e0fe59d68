"""A packed layout of block weights, for devices that load 16 aligned bytes at a time."""

import math
from collections.abc import Collection

import numpy as np

from opdock import ops
from opdock.dtypes import Bytes, DType
from opdock.steps import Packing, Step, View

_LOAD_BYTES = 16
_CHUNK_BYTES = 4 << 20


class BodiesFirst:
    """Since 1.1. `packing` and `pack`, for a layout in which codes load as 16 aligned bytes.

    A block's *body* is as many of its bytes as make a multiple of 16, and its *rest* is the few
    others, which hold scales. A packed row has all its bodies, then all its rests, and then padding
    to a multiple of 16 bytes. The rest starts a block of the types in `rest_at_start`, and ends one
    of those in `rest_at_end`. Other types are not packed.
    """

    def __init__(self, rest_at_start: Collection[DType], rest_at_end: Collection[DType]) -> None:
        self._rest_at_start, self._types = set(rest_at_start), {*rest_at_start, *rest_at_end}

    def packing(self, step: Step, weight: View) -> Packing | None:
        """The same for `matmul`, `matmul_experts` and `gather_rows`, so that they share a copy.

        All of a table's segments have one layout. So a table that the graph gives in several is not
        packed, as some may be views or state. One that the core cuts into segments is.
        """
        readers = ops.matmul, ops.matmul_experts, ops.gather_rows
        if step.op not in readers or weight.dtype not in self._types:
            return None
        if any(len(table) > 1 for table in step.tables):
            return None
        return Packing("bodies first", math.prod(weight.shape[:-1]) * _row_bytes(weight))

    def pack(self, data: Bytes, target: View) -> None:
        """Write the packed rows to the target's buffer, a few MiB at a time."""
        dtype, row_bytes = target.dtype, _row_bytes(target)
        count, body = target.shape[-1] // dtype.block, _body_bytes(dtype)
        # With each part as one opaque element, NumPy copies it whole and not byte by byte.
        parts = [("body", f"V{body}"), ("rest", f"V{dtype.block_bytes - body}")]
        block = np.dtype(parts[::-1] if dtype in self._rest_at_start else parts)
        row = np.dtype([(name, kind, (count,)) for name, kind in parts])

        blocks = data.reshape(-1).view(block).reshape(-1, count)
        height = max(1, _CHUNK_BYTES // row_bytes)
        for start in range(0, len(blocks), height):
            given = blocks[start : start + height]
            packed = np.zeros(len(given) * row_bytes, np.uint8)
            rows = np.ndarray(len(given), row, packed, strides=(row_bytes,))
            for name, _ in parts:
                rows[name] = given[name]
            target.buffer.write(target.offset + start * row_bytes, packed)

    @staticmethod
    def byte_strides(view: View) -> tuple[int, ...]:
        """Those of any view. If it is packed, the last is from one body to the next."""
        if not view.packing:
            return view.byte_strides
        outer = (stride // view.shape[-1] * _row_bytes(view) for stride in view.strides[:-1])
        return *outer, _body_bytes(view.dtype)


def _body_bytes(dtype: DType) -> int:
    return dtype.block_bytes - dtype.block_bytes % _LOAD_BYTES


def _row_bytes(view: View) -> int:
    size = view.dtype.nbytes(view.shape[-1])
    return size + -size % _LOAD_BYTES
