"""The simulated chip: a bf16 matrix unit, and a vector unit that takes `exp` from a table."""

import numpy as np

from opdock.backend import Array

BATCH_SIZES = (1, 32)
"""The numbers of rows that its sequencer has programs for."""
LANES = 32
"""Every row is a whole number of vectors of this many elements."""
WIDEST_SOFTMAX = 4096
"""A row must fit the vector unit's local memory."""

_TILE_ROWS = 256
_TABLE_SIZE, _LEAST_POWER = 256, -24
_TABLE = np.exp2(np.arange(_TABLE_SIZE, dtype=np.float32) / _TABLE_SIZE)

EXP_RELATIVE = 2 ** (0.5 / _TABLE_SIZE) - 1
"""The nearest entry of the table is at most half a step away."""
EXP_ABSOLUTE = 2.0**_LEAST_POWER
"""A smaller result is zero."""


def to_bf16(x: Array) -> Array:
    """The bits of the nearest bf16 values, with ties to even."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(x), 0x7FC0, rounded).astype(np.uint16)


def from_bf16(bits: Array) -> Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def rounded(x: Array) -> Array:
    return from_bf16(to_bf16(x))


def exp(x: Array) -> Array:
    """For `x <= 0`: a power of two, times the table's nearest entry."""
    powers = x * np.float32(np.log2(np.e))
    steps = np.rint(np.fmax(powers, _LEAST_POWER) * _TABLE_SIZE).astype(np.int32)
    values = np.ldexp(_TABLE[steps % _TABLE_SIZE], steps // _TABLE_SIZE)
    return np.where(powers < _LEAST_POWER, 0, values)


def matmul(a: Array, b: Array, out: Array) -> None:
    """`b` holds floats, or else the bits of bf16 values. Sums are kept in f32."""
    a = rounded(a)
    for start in range(0, len(b), _TILE_ROWS):
        tile = b[start : start + _TILE_ROWS]
        tile = from_bf16(tile) if tile.dtype == np.uint16 else rounded(tile)
        out[:, start : start + _TILE_ROWS] = rounded(a @ tile.T)


def softmax(x: Array, out: Array) -> None:
    x = rounded(x)
    powers = exp(x - x.max(axis=-1, keepdims=True, initial=np.finfo(np.float32).min))
    # The largest power is 1, so only a wholly masked row sums to less.
    out[...] = rounded(powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1))
