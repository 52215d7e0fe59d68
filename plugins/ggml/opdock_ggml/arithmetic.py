"""Elementwise f32 arithmetic on arrays of any layout, and tests of whole numbers built on it.

ggml has no integer arithmetic and no comparison. So indices are computed in f32, which is exact
up to `EXACT`. A larger i32 rounds, but stays out of range.
"""

import numpy as np

from opdock.dtypes import f32, i32
from opdock_ggml.arrays import Array
from opdock_ggml.builder import Builder, UnsupportedError

EXACT = 1 << 23
"""Up to here an f32 holds every whole number, and every half."""


def check_exact(*counts: int) -> None:
    if max(counts) >= EXACT:
        raise UnsupportedError("ggml has no integer arithmetic for indices past 2^23")


def unary(g: Builder, name: str, x: Array, *parameters: float, out: Array | None = None) -> Array:
    return g.op(name, x.shape, g.dense(x), *parameters, out=out)


def binary(g: Builder, name: str, a: Array, b: Array, out: Array | None = None) -> Array:
    """ggml broadcasts only the second operand."""
    shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
    a, b = a.broadcast(*shape), b.broadcast(*shape)
    if name in ("add", "mul") and a.compact().size < b.compact().size:
        a, b = b, a
    return g.op(name, shape, g.dense(a), g.dense(b.compact()), out=out)


def affine(g: Builder, x: Array, scale: float, bias: float = 0) -> Array:
    return unary(g, "scale_bias", x, scale, bias)


def full(g: Builder, value: float, out: Array) -> Array:
    """Fill an f32 array. ggml takes the shape from an operand, which it does not read."""
    like = out if out.is_dense and g.is_aligned(out) else g.empty(f32, *out.shape)
    g.op("fill", out.shape, like, value, out=like)
    return out if like is out else g.copy(like, out)


def arange(g: Builder, count: int) -> Array:
    return g.op("arange", (count,), 0, count, 1)


def as_floats(g: Builder, ids: Array) -> Array:
    return g.cast(ids, f32)


def as_ids(g: Builder, x: Array) -> Array:
    return g.cast(x, i32)


def positive(g: Builder, x: Array) -> Array:
    """1 where a whole number is above 0, and else 0. Backends disagree on `step(0)`."""
    shifted = affine(g, x, 1, -0.5)
    return unary(g, "step", shifted, out=shifted)


def within(g: Builder, x: Array, start: int, stop: int) -> Array:
    """1 where a whole number is in `range(start, stop)`, and else 0."""
    above, below = affine(g, x, 1, 0.5 - start), affine(g, x, -1, stop - 0.5)
    above, below = (unary(g, "step", each, out=each) for each in (above, below))
    return binary(g, "mul", above, below, out=above)


def select(g: Builder, condition: Array, a: Array, b: Array | float) -> Array:
    """`a` where the condition is 1, and `b` where it is 0. Both must be finite."""
    chosen = binary(g, "mul", condition, a)
    if isinstance(b, Array):
        return binary(g, "add", chosen, binary(g, "mul", affine(g, condition, -1, 1), b))
    return binary(g, "add", chosen, affine(g, condition, -b, b)) if b else chosen
