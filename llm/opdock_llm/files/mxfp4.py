"""MXFP4 in OpenAI's layout, where a byte holds two neighbours, read as GGUF's blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdock import InputError, Weight, dtypes
from opdock.dtypes import Bytes
from opdock_llm.files.disk import StoredType
from opdock_llm.files.finite import is_finite

CODE_BYTES = 16
_MXFP4 = dtypes.named("mxfp4")


def _blocks(exponents: Bytes | int, codes: Bytes) -> Bytes:
    """GGUF's blocks, whose byte `i` holds the values `i` and `i + 16`."""
    halves = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 2)
    first, second = (halves[:, at].copy().view(np.uint8) for at in range(2))
    even, odd = first & 0x0F | second << 4, first >> 4 | second & 0xF0
    pairs = (even | odd.astype(np.uint16) << 8).astype("<u2", copy=False)
    blocks = np.empty((len(halves), _MXFP4.block_bytes), np.uint8)
    blocks[:, 0], blocks[:, 1:] = exponents, pairs.view(np.uint8).reshape(-1, CODE_BYTES)
    return blocks.reshape(-1)


def _with_exponents(data: Bytes) -> Bytes:
    stored = data.reshape(-1, _MXFP4.block_bytes)
    return _blocks(stored[:, 0], stored[:, 1:])


CODES = StoredType(_MXFP4, CODE_BYTES, lambda codes: _blocks(0, codes))
"""A folder's `_blocks` tensor. The exponents are in its `_scales` tensor."""
OLLAMA = StoredType(_MXFP4, _MXFP4.block_bytes, _with_exponents)
"""ollama's first form, in which each exponent comes before its codes."""


def is_used_by(config: Mapping[str, Any]) -> bool:
    """Whether a folder's config.json says that it is gpt-oss with its experts in MXFP4."""
    scheme = config.get("quantization_config")
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else None
    return (config.get("model_type"), method) == ("gpt_oss", "mxfp4")


def joined(folder: Path, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """A folder's weights, with each `NAME_blocks` and `NAME_scales` as the one weight `NAME`."""
    result = dict(weights)
    for name, codes in weights.items():
        if codes.dtype is _MXFP4:
            stem = name.removesuffix("_blocks")
            shape = (*codes.shape[:-1], codes.shape[-1] // _MXFP4.block)
            scales = result.pop(f"{stem}_scales", None)
            if scales is None or (scales.dtype, scales.shape) != (dtypes.i32, shape):
                raise InputError(f"{folder}: {name!r} needs {stem}_scales, as U8{list(shape)}")
            result[stem] = _scaled(folder, stem, result.pop(name), scales)
    return result


def _scaled(folder: Path, name: str, codes: Weight, scales: Weight) -> Weight:
    def source(start: int, stop: int) -> Bytes:
        data = codes.read(start, stop).reshape(-1)
        data[:: _MXFP4.block_bytes] = dtypes.i32.decode(scales.read(start, stop)).reshape(-1)
        if not is_finite(_MXFP4, data):
            raise InputError(
                f"{folder}: tensor {scales.name!r} makes a NaN or an infinity; the file is damaged"
            )
        return data

    return Weight(name, _MXFP4, codes.shape, source)
