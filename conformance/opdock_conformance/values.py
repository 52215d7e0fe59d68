"""Kinds of values. Hypothesis draws a kind and a seed, and NumPy makes the array from them."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from opdock import DType, dtypes
from opdock.backend import Array, Bytes

Shape = tuple[int, ...]

OUTLIER = 1e5
"""A value past the largest f16."""

SIMPLE_BLOCKS = (dtypes.q8_0, dtypes.q4_0)
"""The types whose blocks are one f16 scale and then quants, any bytes of which are valid."""
OTHER_BLOCKS = tuple(t for t in dtypes.ALL if t.block > 1 and t not in SIMPLE_BLOCKS)

_POOL_BLOCKS = 4096


def _outliers(rng: Generator, shape: Shape) -> Array:
    x = rng.standard_normal(shape)
    if x.size:
        x.flat[rng.integers(x.size, size=1 + x.size // 512)] = rng.choice([-OUTLIER, OUTLIER])
    return x


def _patchy(rng: Generator, shape: Shape) -> Array:
    """Each run of 32 is ordinary, tiny or zero, which tests the guards of a quantizer."""
    scales = rng.choice([1, 1e-11, 0], (*shape[:-1], -(-shape[-1] // 32)))
    return np.asarray(rng.standard_normal(shape) * scales.repeat(32, axis=-1)[..., : shape[-1]])


# Failures shrink towards the first.
FLAVOURS: dict[str, Callable[[Generator, Shape], Array]] = {
    "integers": lambda rng, shape: rng.integers(-8, 9, shape).astype(float),
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "small": lambda rng, shape: rng.standard_normal(shape) * 1e-3,
    "hundreds": lambda rng, shape: rng.uniform(-120, 120, shape),
    "one sign": lambda rng, shape: rng.uniform(0.9, 1.1, shape) * rng.choice([1, -1, 3e3, -3e3]),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.05),
    "patchy": _patchy,
    "outliers": _outliers,
    "any size": lambda rng, shape: rng.choice([-1, 1], shape) * 10 ** rng.uniform(-8, 8, shape),
}


def whole_numbers(rng: Generator, shape: Shape, flavour: str) -> Array:
    """i32 values: few and small, or of any size, which no float holds exactly."""
    if flavour == "one sign":  # Neighbours that an f32 cannot tell apart.
        return 2**30 + rng.integers(-2, 3, shape)
    limit = 2**31 if flavour in ("hundreds", "outliers", "any size") else 4
    return rng.integers(-limit, limit, shape)


def masked(rng: Generator, x: Array) -> Array:
    """`x` with -inf scattered through it, over the starts of rows, and over whole rows."""
    width, rows = x.shape[-1], (*x.shape[:-1], 1)
    hidden = rng.random(x.shape) < rng.choice([0, 0.3], rows)
    hidden |= np.arange(width) < rng.choice([0, rng.integers(width + 1), width], rows)
    return np.where(hidden, -np.inf, x)


def special(rng: Generator, x: Array) -> Array:
    """`x` with the values that casts get wrong: ties, the ends of ranges, infinities and NaN."""
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-12]
    ends = [65504, 65519.99, 65520, 2**-14, 2**-15, 2**-24, 2**-126, 1e-40, 3.4e38, np.inf, np.nan]
    picks = rng.choice([*ties, *ends], x.shape) * rng.choice([-1, 1], x.shape)
    return np.where(rng.random(x.shape) < 0.3, picks, x)


def int8_exact(rng: Generator, shape: Shape) -> Array:
    """Small integers with a 127 in every 32, so that quantizing them to int8 changes nothing."""
    runs = rng.integers(-3, 4, (*shape[:-1], shape[-1] // 32, 32)).astype(float)
    one = (*runs.shape[:-1], 1)
    np.put_along_axis(runs, rng.integers(32, size=one), rng.choice([-127, 127], one), axis=-1)
    return runs.reshape(shape)


def least_normal(*types: DType) -> float:
    """The magnitude below which a value that passes through these types may flush to zero."""
    return float(np.finfo(np.float16 if dtypes.f16 in types else np.float32).smallest_normal)


def in_range(x: Array, dtype: DType) -> Array:
    """`x` without what `dtype` would turn into an infinity or a subnormal."""
    if dtype is not dtypes.f16 and dtype.block == 1:
        return x  # No kind of value comes near the ends of an f32's range.
    largest = float(np.finfo(np.float16).max)
    return np.asarray(np.clip(x, -largest, largest) * (abs(x) >= least_normal(dtype)))


def blocks(rng: Generator, shape: Shape, dtype: DType, flavour: str) -> Bytes:
    """Raw blocks, since a quantizer never writes some valid ones, such as a quant of -128."""
    count = (*shape[:-1], shape[-1] // dtype.block)
    if dtype not in SIMPLE_BLOCKS:
        pool = _pool(dtype)
        chosen = pool.take(rng.integers(len(pool), size=count), axis=0)
        for offset in dtype.f16_scales if flavour == "small" else ():
            chosen[..., offset + 1] &= 0x83  # With no exponent it is subnormal.
        return chosen.reshape(*shape[:-1], dtype.nbytes(shape[-1]))
    data = rng.integers(256, size=(*count, dtype.block_bytes), dtype=np.uint8)
    if flavour == "one sign":  # The extreme quants, whose sums saturate a narrow accumulator.
        data[...] = rng.choice([0x00, 0x7F, 0x80, 0xFF])
    if flavour == "integers":
        scales = rng.choice([1, -1, 2], (*count, 1))
    else:
        powers = (-7, -4) if flavour in ("small", "sparse") else (-4, 0)  # The first are subnormal.
        scales = rng.choice([1, 1, -1, 0], (*count, 1)) * 10 ** rng.uniform(*powers, (*count, 1))
    data[..., :2] = dtypes.f16.encode(scales)
    return data.reshape(*shape[:-1], dtype.nbytes(shape[-1]))


@functools.cache
def _pool(dtype: DType) -> Bytes:
    """Random blocks whose values are of a weight's size, and a few of zeros."""
    rng, shape = np.random.default_rng(0), (4 * _POOL_BLOCKS, dtype.block_bytes)
    data = rng.integers(256, size=shape, dtype=np.uint8)
    if dtype.name == "nvfp4":  # Its four scales are unsigned, so a sign bit is not valid.
        data[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        largest = abs(dtype.decode(data)).max(axis=-1)
    pool: Bytes = data[(largest > 1e-2) & (largest < 30)][:_POOL_BLOCKS]
    pool[: len(pool) // 64] = 0
    return pool
