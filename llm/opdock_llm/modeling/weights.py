"""Weights derived from others. They are read on demand, and a device packs them like any other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opdock import DType, InputError, Weight, dtypes
from opdock.backend import Array
from opdock_llm.files.encoders import encode
from opdock_llm.files.finite import is_finite

_VALUES_PER_THREAD = 1 << 19
"""How many values are decoded at a time for a conversion."""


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


def transposed(weight: Weight) -> Weight:
    """A matrix, or each of a stack of them, transposed. Anything else stays as it is."""
    if len(weight.shape) not in (2, 3) or weight.dtype.block > 1:
        return weight
    *stack, height, width = weight.shape
    whole: list[dtypes.Bytes] = []

    def source(start: int, stop: int) -> dtypes.Bytes:
        element = f"u{weight.dtype.block_bytes}"
        if stack:
            values = weight.read(start, stop).view(element)
        else:  # Each row needs the whole matrix, so that is kept until the last has been read.
            data = whole.pop() if whole else weight.read()
            whole[:] = [data] * (stop < width)
            values = data.view(element)[:, start:stop]
        return np.ascontiguousarray(values.swapaxes(-1, -2)).view(np.uint8)

    return Weight(weight.name, weight.dtype, (*stack, width, height), source)


def unzipped(weight: Weight) -> tuple[Weight, Weight]:
    """`weight[:, 0::2]` and `weight[:, 1::2]`."""
    if len(weight.shape) < 2 or (len(weight.shape) == 2 and weight.dtype.block > 1):
        raise InputError(f"tensor {weight.name!r} must have a row for each output of each expert")
    count, pairs, *rest = weight.shape

    def half(first: int) -> Weight:
        def source(start: int, stop: int) -> dtypes.Bytes:
            data = weight.read(start, stop).reshape(stop - start, pairs, -1)
            return np.ascontiguousarray(data[:, first::2])

        shape = count, len(range(first, pairs, 2)), *rest
        return Weight(weight.name, weight.dtype, shape, source)

    return half(0), half(1)


def taken(weight: Weight, indices: Array, axis: int = 0) -> Weight:
    """`np.take` of a weight of floats."""

    def source(start: int, stop: int) -> dtypes.Bytes:
        wanted = indices[start:stop] if axis == 0 else indices
        span = (wanted.min(), wanted.max() + 1) if axis == 0 else (start, stop)
        values = weight.read(*map(int, span)).view(f"u{weight.dtype.block_bytes}")
        return values.take(wanted - span[0] if axis == 0 else wanted, axis).view(np.uint8)

    shape = (*weight.shape[:axis], len(indices), *weight.shape[axis + 1 :])
    return Weight(weight.name, weight.dtype, shape, source)


def mapped(weight: Weight, function: Callable[[Array], Array]) -> Weight:
    """`function` of each element, in f32."""
    wide, f32 = weight.astype(dtypes.f32), dtypes.f32
    result = replace(wide, source=lambda a, b: f32.encode(function(f32.decode(wide.read(a, b)))))
    return _checked(result, "comes to a NaN or an infinity; the file is damaged")


def converted(weight: Weight, dtype: DType, threads: int = 1, option: str = "--quant") -> Weight:
    """The same values in a type that may be too narrow for them, which is then an error."""
    if dtype is weight.dtype:
        return weight
    row = math.prod(weight.shape[1:])
    step = max(1, threads * _VALUES_PER_THREAD // max(1, row))

    def source(start: int, stop: int) -> dtypes.Bytes:
        data = np.empty(dtype.nbytes((stop - start) * row), np.uint8)
        for at in range(start, stop, step):
            part = encode(
                dtype, weight.dtype.decode(weight.read(at, min(at + step, stop))), threads
            )
            data[dtype.nbytes((at - start) * row) :][: part.size] = part
        return data

    result = Weight(weight.name, dtype, weight.shape, source)
    return _checked(result, f"has values too large for {dtype}; use another {option}")


def _checked(weight: Weight, fault: str) -> Weight:
    def source(start: int, stop: int) -> dtypes.Bytes:
        with np.errstate(all="ignore"):
            data = weight.read(start, stop).reshape(-1)
        if not is_finite(weight.dtype, data):
            raise InputError(f"tensor {weight.name!r} {fault}")
        return data

    return replace(weight, source=source)
