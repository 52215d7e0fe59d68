"""The packed layout of block weights, which `kernels/blocks.h` describes and reads."""

from opdock import DType
from opdock.backend import BodiesFirst
from opdock_simt.source import block_types

LOAD_BYTES = 16
"""The widest load. A body's size and a packed row's are multiples of it."""


def packable(dtype: DType) -> bool:
    return bool(block_types().get(dtype) and dtype.block_bytes % LOAD_BYTES)


_LAYOUT = BodiesFirst(
    rest_at_start=[x for x, side in block_types().items() if side == "FRONT" and packable(x)],
    rest_at_end=[x for x, side in block_types().items() if side == "BACK" and packable(x)],
)
choose, pack, byte_strides = _LAYOUT.packing, _LAYOUT.pack, _LAYOUT.byte_strides
