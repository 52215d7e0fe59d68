"""The packed layout of block weights, which `kernels/blocks.h` describes and reads."""

import math

import numpy as np

from opdock import DType, ops
from opdock.backend import Bytes, Packing, Step, View
from opdock_simt.source import block_types

LOAD_BYTES = 16
"""The widest load. A body's size and a packed row's are multiples of it."""

_READERS = ops.matmul, ops.matmul_experts, ops.gather_rows
_CHUNK_BYTES = 4 << 20


def packable(dtype: DType) -> bool:
    return bool(block_types().get(dtype))


def choose(step: Step, weight: View) -> Packing | None:
    """The same layout for every op that takes one, so that a tied embedding is stored once."""
    if step.op not in _READERS or not packable(weight.dtype):
        return None
    return Packing("bodies first", math.prod(weight.shape[:-1]) * _row_bytes(weight))


def pack(data: Bytes, target: View) -> None:
    dtype, row_bytes = target.dtype, _row_bytes(target)
    body = _body_bytes(dtype)
    sizes = {"rest": dtype.block_bytes - body, "body": body}
    # With each part as one opaque element, NumPy copies it whole and not byte by byte.
    fields = [(name, f"V{size}") for name, size in sizes.items()]
    block = np.dtype(fields if block_types()[dtype] == "FRONT" else fields[::-1])
    count = target.shape[-1] // dtype.block
    row = np.dtype([(name, kind, (count,)) for name, kind in fields[::-1]])

    blocks = data.reshape(-1).view(block).reshape(-1, count)
    height = max(1, _CHUNK_BYTES // row_bytes)
    for start in range(0, len(blocks), height):
        given = blocks[start : start + height]
        packed = np.zeros(len(given) * row_bytes, np.uint8)
        rows = np.ndarray(len(given), row, packed, strides=(row_bytes,))
        for name in sizes:
            rows[name] = given[name]
        target.buffer.write(target.offset + start * row_bytes, packed)


def byte_strides(view: View) -> tuple[int, ...]:
    """Those of any view. If it is packed, the last is from one body to the next."""
    if not view.packing:
        return view.byte_strides
    outer = (stride // view.shape[-1] * _row_bytes(view) for stride in view.strides[:-1])
    return *outer, _body_bytes(view.dtype)


def _body_bytes(dtype: DType) -> int:
    return dtype.block_bytes // LOAD_BYTES * LOAD_BYTES


def _row_bytes(view: View) -> int:
    size = view.dtype.nbytes(view.shape[-1])
    return size + -size % LOAD_BYTES
