"""Finding NaN and infinity in a weight's bytes, without decoding them."""

import numpy as np

from opdock import DType, dtypes
from opdock.dtypes import Array, Bytes

_INFINITY = {dtypes.f32: 0x7F800000, dtypes.f16: 0x7C00, dtypes.bf16: 0x7F80}
"""The bits of each type's infinity. Without their sign, those of a NaN are a larger integer."""

_SCALE_BYTES = {
    (0, 2): "q4_0 q5_0 q8_0 iq1_s iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs",
    (0, 4): "q4_1 q5_1 q4_k q5_k",
    (-4, None): "q2_k",
    (-2, None): "q3_k q6_k tq1_0 tq2_0",
}
"""Where a block has its one or two f16 scales. The rest of it is small integers."""
_SCALES = {
    dtypes.named(name): slice(*span)
    for span, names in _SCALE_BYTES.items()
    for name in names.split()
}

_MXFP4_MAX_EXPONENT = 252
"""255 is NaN, and from 253 on a block's largest value overflows an f32."""


def is_finite(dtype: DType, data: Bytes) -> bool:
    """Whether these whole blocks of `dtype`, in a flat array, hold only finite numbers."""
    if dtype in _INFINITY:
        return _below(data.view(f"u{dtype.block_bytes}"), _INFINITY[dtype])
    if dtype.name == "mxfp4":
        return bool(data[:: dtype.block_bytes].max(initial=0) <= _MXFP4_MAX_EXPONENT)
    if dtype is dtypes.i32 or dtype.name == "nvfp4":  # ggml reads every NVFP4 scale as a number.
        return True
    return _below(_scales(dtype, data.reshape(-1, dtype.block_bytes)), _INFINITY[dtypes.f16])


def _scales(dtype: DType, blocks: Bytes) -> Array:
    """The bits of the blocks' f16 scales, in a contiguous array, which NumPy searches fastest."""
    if dtype.name == "iq1_m":  # The sign and exponent are in the top bits of its last two words.
        words = blocks.view(np.uint16)
        return words[:, -1] & 0xF000 | words[:, -2] >> 4 & 0x0F00
    scales = blocks[:, _SCALES[dtype]]
    return scales.view(f"u{scales.shape[1]}").flatten().view(np.uint16)


def _below(bits: Array, limit: int) -> bool:
    """Whether each float's bits, without the sign, are below `limit`. It makes no temporary."""
    sign = 1 << 8 * bits.itemsize - 1
    positive, negative = bits.view(f"i{bits.itemsize}").max(initial=0), bits.max(initial=0)
    return bool(positive < limit and negative < sign + limit)
