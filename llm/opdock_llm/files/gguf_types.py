"""How the types and byte orders that GGUF can store become opdock's, as tensors are read."""

from typing import Any

import numpy as np

from opdock import InputError, dtypes
from opdock.dtypes import Bytes
from opdock_llm.files import mxfp4
from opdock_llm.files.disk import StoredType

_WITHDRAWN = (4, 5, 31, 32, 33, 36, 37, 38)
"""The ids that GGUF has dropped: Q4_2, Q4_3, and Q4_0 and IQ4_NL interleaved for ARM."""

_PLAIN = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}

# The offsets of a block's 16-bit numbers, which a big-endian file swaps. Types that pack wider
# words in byte arrays are left out, since the format does not say which order those have.
_SWAP_ONLY_SCALES = "q4_0 q4_1 q8_0 q2_k q3_k q4_k q5_k q6_k tq1_0 tq2_0 iq4_nl mxfp4 nvfp4"
_WORDS = {name: dtypes.named(name).f16_scales for name in _SWAP_ONLY_SCALES.split()}
_WORDS |= {"bf16": (0,), "iq4_xs": (0, 2)}


def stored_type(number: int, order: str, architecture: object = None) -> StoredType:
    """How to read a tensor of the GGUF type `number`, in the byte order "<" or ">".

    The message of the `ValueError` for an unusable type completes "the tensor has ...".
    """
    from gguf import GGMLQuantizationType  # Slow to import, and only weights need it.

    if (number, architecture) == (4, "gptoss"):  # ollama reused the id before GGUF had MXFP4.
        return mxfp4.OLLAMA
    if number in _WITHDRAWN:
        raise ValueError(f"the type {number}, which GGUF has dropped; get a newer file")
    try:
        name = GGMLQuantizationType(number).name
    except ValueError:
        raise ValueError(
            f"the unknown type {number}; is the file from a fork of llama.cpp?"
        ) from None
    if name in _PLAIN:
        return plain(np.dtype(order + _PLAIN[name]))
    try:
        dtype = dtypes.named(name)
    except InputError:
        raise ValueError(f"the type {name}, which opdock lacks") from None
    if order == "<":
        return StoredType(dtype, dtype.block_bytes)
    if dtype.name not in _WORDS:
        raise ValueError(f"the type {name}, which opdock reads only from little-endian files")

    def swap(data: Bytes) -> Bytes:
        blocks = data.reshape(-1, dtype.block_bytes)
        for at in _WORDS[dtype.name]:
            blocks[:, at : at + 2].view(np.uint16).byteswap(inplace=True)
        return data

    return StoredType(dtype, dtype.block_bytes, swap)


def plain(stored: np.dtype[Any]) -> StoredType:
    """How to read a tensor of a NumPy type, as the nearest type that opdock has."""
    dtype = dtypes.i32 if stored.kind == "i" else dtypes.f16 if stored.char == "e" else dtypes.f32

    def convert(data: Bytes) -> Bytes:
        values = data.view(stored)
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(dtype.numpy)
        if dtype is dtypes.i32 and (converted != values).any():
            raise ValueError("has integers that do not fit in 32 bits")
        return converted.view(np.uint8)

    return StoredType(dtype, stored.itemsize, None if stored == dtype.numpy else convert)
