"""The bytes of a GGUF header. The `gguf` package's writer wants each tensor whole, in memory."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock import Weight
from opdock_llm.files.gguf_header import (
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    SCALARS,
    STRING,
    VERSIONS,
    stored_string,
)

_KINDS = {np.dtype(code): kind for kind, code in SCALARS.items()}
_ELEMENTS = {bool: "?", int: "<i4", float: "<f4"}


def stored_value(value: Any) -> bytes:
    """A key's type and value. A number gets the type that llama.cpp expects of most keys."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + stored_string(value)
    if isinstance(value, list) and all(isinstance(x, str) for x in value):
        texts = b"".join(map(stored_string, value))
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + texts
    if isinstance(value, list):
        value = np.array(value, _ELEMENTS[type(value[0])])
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _KINDS[value.dtype], len(value)) + value.tobytes()
    if not isinstance(value, np.generic):
        is_count = type(value) is int and value >= 0
        value = np.array(value, "<u4" if is_count else _ELEMENTS[type(value)])
    return struct.pack("<I", _KINDS[value.dtype]) + bytes(value.tobytes())


def header(metadata: Mapping[str, bytes], tensors: Sequence[Weight]) -> bytes:
    """All that precedes the tensors, which follow in order, each with its `padding`."""
    parts = [MAGIC, struct.pack("<IQQ", max(VERSIONS), len(tensors), len(metadata))]
    parts += (stored_string(key) + value for key, value in metadata.items())
    offset = 0
    for tensor in tensors:
        rank, extents = len(tensor.shape), reversed(tensor.shape)
        parts += stored_string(tensor.name), struct.pack(f"<I{rank}Q", rank, *extents)
        parts.append(struct.pack("<IQ", tensor.dtype.id, offset))
        offset += tensor.nbytes + len(padding(tensor.nbytes))
    data = b"".join(parts)
    return data + padding(len(data))


def padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)
