"""Finding NaN and infinity in a weight's bytes, without decoding them."""

from collections.abc import Iterator

import numpy as np

from opdock import DType, dtypes
from opdock.dtypes import Array, Bytes

_INFINITY = {dtypes.f32: 0x7F800000, dtypes.f16: 0x7C00, dtypes.bf16: 0x7F80}
"""The bits of each type's infinity. Without their sign, those of a NaN are a larger integer."""

_SCALES_AT = {
    (0,): "q4_0 q5_0 q8_0 iq1_s iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs",
    (0, 1): "q4_1 q5_1 q4_k q5_k",
    (-2, -1): "q2_k",
    (-1,): "q3_k q6_k tq1_0 tq2_0",
}
"""Which 16-bit words of a block are f16 scales. The rest of it is small integers."""
_SCALES = {dtypes.named(name): at for at, names in _SCALES_AT.items() for name in names.split()}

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
    return all(_below(scales, _INFINITY[dtypes.f16]) for scales in _scales(dtype, data))


def _scales(dtype: DType, data: Bytes) -> Iterator[Array]:
    """The bits of the blocks' f16 scales, in contiguous arrays, which NumPy searches fastest."""
    words = data.view(np.uint16).reshape(-1, dtype.block_bytes // 2)
    if dtype.name == "iq1_m":  # Its scale is spread over the top four bits of its last four words.
        yield words[:, -1] & 0xF000 | words[:, -2] >> 4 & 0x0F00
    else:
        yield from (words[:, at].copy() for at in _SCALES[dtype])


def _below(bits: Array, limit: int) -> bool:
    """Whether each float's bits, without the sign, are below `limit`. It makes no temporary."""
    sign = 1 << 8 * bits.itemsize - 1
    positive, negative = bits.view(f"i{bits.itemsize}").max(initial=0), bits.max(initial=0)
    return bool(positive < limit and negative < sign + limit)
