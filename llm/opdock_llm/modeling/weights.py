"""Weights derived from others. They are read on demand, and a device packs them like any other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opdock import DType, InputError, Weight, dtypes
from opdock.backend import Array
from opdock_llm.files.finite import is_finite


def rows(weight: Weight, start: int, stop: int) -> Weight:
    """`weight[start:stop]`."""
    shape = (stop - start, *weight.shape[1:])
    return Weight(weight.name, weight.dtype, shape, lambda a, b: weight.read(start + a, start + b))


def stacked(name: str, parts: Sequence[Weight]) -> Weight:
    """Weights of one shape and type, along a new first axis."""

    def source(start: int, stop: int) -> dtypes.Bytes:
        data = np.empty((stop - start, parts[0].nbytes), np.uint8)
        for row, part in zip(data, parts[start:stop], strict=True):
            row[:] = part.read().reshape(-1)
        return data

    return Weight(name, parts[0].dtype, (len(parts), *parts[0].shape), source)


def reshaped(weight: Weight, *shape: int) -> Weight:
    """A small weight in another shape. Any read of it reads all of it."""
    row = weight.dtype.nbytes(math.prod(shape[1:]))
    return Weight(
        weight.name, weight.dtype, shape, lambda a, b: weight.read().reshape(-1)[a * row : b * row]
    )


def mapped(weight: Weight, function: Callable[[Array], Array]) -> Weight:
    """`function` of each element, in f32."""
    wide, f32 = weight.astype(dtypes.f32), dtypes.f32
    result = replace(wide, source=lambda a, b: f32.encode(function(f32.decode(wide.read(a, b)))))
    return _checked(result, "comes to a NaN or an infinity; the file is damaged")


def converted(weight: Weight, dtype: DType) -> Weight:
    """The same values in a type that may be too narrow for them, which is then an error."""
    if dtype is weight.dtype:
        return weight
    return _checked(weight.astype(dtype), f"has values too large for {dtype}; use another --quant")


def _checked(weight: Weight, fault: str) -> Weight:
    def source(start: int, stop: int) -> dtypes.Bytes:
        with np.errstate(all="ignore"):
            data = weight.read(start, stop).reshape(-1)
        if not is_finite(weight.dtype, data):
            raise InputError(f"tensor {weight.name!r} {fault}")
        return data

    return replace(weight, source=source)
