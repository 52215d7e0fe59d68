"""Finding NaN and infinity in a weight's bytes, without decoding them."""

import numpy as np

from opdock import DType, dtypes
from opdock.dtypes import Array, Bytes

_INFINITY = {dtypes.f32: 0x7F800000, dtypes.f16: 0x7C00, dtypes.bf16: 0x7F80}
"""The bits of each type's infinity. Without their sign, those of a NaN are a larger integer."""

_MXFP4_MAX_EXPONENT = 252
"""The largest usable exponent: 255 is NaN, and from 253 a block's largest value overflows f32."""


def is_finite(dtype: DType, data: Bytes) -> bool:
    """Whether these whole blocks of `dtype`, in a flat array, hold only finite numbers."""
    if dtype in _INFINITY:
        return _below(data.view(f"u{dtype.block_bytes}"), _INFINITY[dtype])
    blocks = data.reshape(-1, dtype.block_bytes)
    if dtype.name == "mxfp4":
        return bool(blocks[:, 0].max(initial=0) <= _MXFP4_MAX_EXPONENT)
    if dtype.name == "iq1_m":  # Its scale's sign and exponent are the top bits of two words.
        words = blocks.view(np.uint16)
        return _below(words[:, -1] & 0xF000 | words[:, -2] >> 4 & 0x0F00, _INFINITY[dtypes.f16])
    if not dtype.f16_scales:  # I32, or NVFP4, whose 8-bit scales ggml always reads as numbers.
        return True
    # The rest of a block is small integers. `flatten` copies, and NumPy searches a copy fastest.
    scales = blocks[:, dtype.f16_scales[0] : dtype.f16_scales[-1] + 2]
    bits = scales.view(f"u{scales.shape[1]}").flatten().view(np.uint16)
    return _below(bits, _INFINITY[dtypes.f16])


def _below(bits: Array, limit: int) -> bool:
    """Whether each float's bits, without the sign, are below `limit`. It makes no temporary."""
    sign = 1 << 8 * bits.itemsize - 1
    positive, negative = bits.view(f"i{bits.itemsize}").max(initial=0), bits.max(initial=0)
    return bool(positive < limit and negative < sign + limit)
