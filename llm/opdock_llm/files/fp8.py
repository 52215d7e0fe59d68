"""A folder's FP8 weights, multiplied by their scales and read as BF16."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdock import InputError, Weight, dtypes
from opdock.dtypes import Array, Bytes
from opdock_llm.files.disk import StoredType
from opdock_llm.files.finite import is_finite

_SCALES = "_scale_inv", "_scale"
"""What follows a weight's name in that of its scales. Both kinds multiply."""
_UNNEEDED = ".input_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale"
"""The scales for rounding activations and the cache to FP8, which opdock does not do."""
_VALUES_AT_ONCE = 1 << 20


def _e4m3() -> Array:
    """The value of each byte. The type has subnormals and two NaNs, but no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float16)


_VALUES = _e4m3()
E4M3 = StoredType(dtypes.f16, 1, lambda codes: _VALUES[codes].view(np.uint8))


class Unscaled(Weight):
    """An FP8 tensor as it is stored, which means nothing without its scales."""


def is_used_by(config: Mapping[str, Any]) -> bool:
    """Whether config.json names FP8, as transformers, compressed-tensors or ModelOpt do."""
    scheme = config.get("quantization_config")
    return isinstance(scheme, Mapping) and (
        scheme.get("quant_method") == "fp8"
        or scheme.get("format") == "float-quantized"
        or scheme.get("quant_algo") == "FP8"
    )


def joined(
    folder: Path, config: Mapping[str, Any], weights: Mapping[str, Weight]
) -> dict[str, Weight]:
    """A folder's weights, with each FP8 tensor and its scales as one weight."""
    result = {name: x for name, x in weights.items() if not name.endswith(_UNNEEDED)}
    block = _stated_block(config.get("quantization_config"))
    for name, codes in weights.items():
        if isinstance(codes, Unscaled):
            key = next((name + end for end in _SCALES if name + end in result), None)
            if key is None:
                raise InputError(f"{folder}: tensor {name!r} has the type F8_E4M3, but no scales")
            result[name] = _scaled(folder, codes, result.pop(key), block)
    return result


def _stated_block(scheme: Any) -> list[int]:
    """The rows and columns that share a scale, or nothing if they are not stated."""
    try:
        block = scheme.get("weight_block_size") or next(
            group["weights"]["block_structure"] for group in scheme["config_groups"].values()
        )
        return [size for size in block if type(size) is int and size > 0]
    except (AttributeError, KeyError, TypeError, StopIteration):
        return []


def _scaled(folder: Path, codes: Weight, scales: Weight, block: list[int]) -> Weight:
    """Along each axis there is one scale, one for each index, or one for each block."""
    rank = len(codes.shape)
    grid = (*scales.shape, *[1] * rank)[: max(rank, len(scales.shape))]
    blocks = [*[1] * rank, *block][-rank:]
    spans = [
        next((span for span in (extent or 1, 1, size) if -(-extent // span) == count), 0)
        for extent, count, size in zip(codes.shape, grid, blocks, strict=False)
    ]
    if len(grid) != rank or not all(spans):
        raise InputError(
            f"{folder}: tensor {scales.name!r} has the shape {list(scales.shape)}, which does not "
            f"scale {list(codes.shape)} whole, by rows or by the blocks in quantization_config"
        )
    step = max(1, _VALUES_AT_ONCE // max(1, int(np.prod(codes.shape[1:]))))

    def source(start: int, stop: int) -> Bytes:
        table = scales.dtype.decode(scales.read()).reshape(grid)
        data = np.empty((stop - start, *codes.shape[1:]), np.uint16)
        for at in range(start, stop, step):
            end = min(at + step, stop)
            factors = table[np.arange(at, end) // spans[0]]
            for axis in range(1, rank):
                factors = factors.take(np.arange(codes.shape[axis]) // spans[axis], axis)
            with np.errstate(over="ignore"):
                values = codes.dtype.decode(codes.read(at, end)).reshape(factors.shape) * factors
            rounded = dtypes.bf16.encode(values).view(np.uint16)
            data[at - start : end - start] = rounded.reshape(values.shape)
        if not is_finite(dtypes.bf16, flat := data.reshape(-1).view(np.uint8)):
            raise InputError(
                f"{folder}: tensor {scales.name!r} makes an infinity; the file is damaged"
            )
        return flat

    return Weight(codes.name, dtypes.bf16, codes.shape, source)
