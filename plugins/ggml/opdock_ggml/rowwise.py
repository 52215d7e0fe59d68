"""The ops that have a ggml op of their own, or are a few of those."""

import math

import numpy as np

from opdock.backend import Step
from opdock.dtypes import f32
from opdock_ggml.arithmetic import affine, binary, full, unary
from opdock_ggml.arrays import Array
from opdock_ggml.builder import MOST_WORKGROUPS, Builder, UnsupportedError
from opdock_ggml.prototypes import POOL_MAX

_FUNCTIONS = "neg abs relu sqrt exp log tanh sigmoid silu gelu softplus".split()  # noqa: SIM905
_GATES = {"silu": "swiglu_split", "gelu": "geglu_split", "relu": "reglu_split"}
_LEAST_TILE = 32
"""A GPU's workgroup takes at least this many rows of each operand of a matmul."""
_LOWEST = float(np.finfo(np.float32).min)
_VULKAN_SOFTMAX_ROW = 16384
"""In a longer row, Vulkan's kernel may miss the maximum, so that is subtracted beforehand."""
_NEGLIGIBLE_SCORE = -40
"""As a sink beside a maximum of 0 it takes no weight, and keeps any shift from overflowing."""


def operands(step: Step) -> list[Array]:
    return [Array.of(view) for view in (*step.inputs, *step.outputs)]


def copy(g: Builder, step: Step) -> None:
    x, out = operands(step)
    if x.dtype.block > 1:
        x = g.cast(g.dense(x), f32)
    elif x.dtype is not out.dtype and f32 not in (x.dtype, out.dtype):
        x = g.cast(x, f32)
    g.copy(x, out)


def function(g: Builder, step: Step) -> None:
    (x, out), kind = operands(step), step.attrs["kind"]
    if kind == "rsqrt":
        binary(g, "div", full(g, 1, g.empty(f32, *x.shape)), unary(g, "sqrt", x), out)
    elif kind in _FUNCTIONS:
        unary(g, kind, x, out=out)
    else:
        raise UnsupportedError(f"ggml has no {kind}")


def arithmetic(g: Builder, step: Step) -> None:
    (a, b, out), kind = operands(step), step.attrs["kind"]
    if a.dtype is not f32:
        raise UnsupportedError("ggml has no integer arithmetic")
    if kind not in ("add", "sub", "mul", "div"):
        raise UnsupportedError("ggml has no comparison, maximum or minimum")
    binary(g, kind, a, b, out)


def reduce(g: Builder, step: Step) -> None:
    x, out = operands(step)
    if step.attrs["kind"] != "sum":
        raise UnsupportedError("ggml has no maximum of a row")
    g.op("sum_rows", out.shape, g.dense(x), out=out)


def matmul(g: Builder, step: Step) -> None:
    matmul_arrays(g, *operands(step))


def matmul_arrays(g: Builder, a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b.mT`. Each batch axis of `b` divides that of `a`."""
    b = b.compact(len(b.shape) - 2)
    g.check_grid(a.shape[-2] // _LEAST_TILE, b.shape[-2] // _LEAST_TILE)
    rows_apart = b.has_dense_rows and (b.shape[-2] == 1 or b.strides[-2] >= b.shape[-1])
    weight = b if g.adapter.backend == "CPU" and rows_apart else g.dense(b)
    return g.op("mul_mat", (*a.shape[:-1], b.shape[-2]), weight, g.dense(a), out=out)


def rms_norm(g: Builder, step: Step) -> None:
    x, weight, out = operands(step)
    weight, rows = g.dense(weight), x.size // x.shape[-1]

    def normalize(x: Array, out: Array) -> None:
        with g.scope(), g.fusing():
            g.op("mul", x.shape, unary(g, "rms_norm", x, step.attrs["eps"]), weight, out=out)

    if g.adapter.on_host or rows <= MOST_WORKGROUPS:
        normalize(x, out)
        return
    x, result = g.dense(x).reshape(rows, x.shape[-1]), g.empty(f32, rows, x.shape[-1])
    for start in range(0, rows, MOST_WORKGROUPS):
        normalize(*(each.part(0, start, start + MOST_WORKGROUPS) for each in (x, result)))
    g.copy(result.reshape(*out.shape), out)


def layer_norm(g: Builder, step: Step) -> None:
    x, weight, bias, out = operands(step)
    if not g.adapter.on_host:  # Vulkan's variance cancels unless the mean is near zero already.
        x = g.dense(x)
        sums = g.op("sum_rows", (*x.shape[:-1], 1), x)
        x = binary(g, "sub", x, affine(g, sums, 1 / x.shape[-1]))
    scaled = unary(g, "norm", x, step.attrs["eps"])
    binary(g, "add", binary(g, "mul", scaled, weight, scaled), bias, out)


def softmax(g: Builder, step: Step) -> None:
    x, out = operands(step)
    softmax_array(g, x, None, 1, out)


def softmax_array(g: Builder, x: Array, mask: Array | None, scale: float, out: Array) -> Array:
    """ggml gives NaN for a wholly masked row, unless a sink, the lowest f32, takes its weight."""
    sink = _LOWEST
    if g.adapter.backend == "Vulkan" and x.shape[-1] > _VULKAN_SOFTMAX_ROW:
        x = affine(g, x, scale)
        if mask:
            binary(g, "add", x, g.cast(mask, f32), x)
        binary(g, "sub", x, _row_maxima(g, x), x)
        mask, scale, sink = None, 1, _NEGLIGIBLE_SCORE
    sinks = full(g, sink, g.empty(f32, x.shape[-3] if len(x.shape) > 2 else 1))
    return g.op("soft_max_ext", x.shape, g.dense(x), mask, scale, 0, out=out, sinks=sinks)


def _row_maxima(g: Builder, x: Array) -> Array:
    """[..., 1], with the lowest f32 for a row of -inf. Two poolings give a GPU more threads."""
    for width in (first := math.gcd(x.shape[-1], 256)), x.shape[-1] // first:
        shape = (*x.shape[:-1], x.shape[-1] // width)
        x = g.op("pool_2d", shape, x, POOL_MAX, width, 1, width, 1, 0, 0)
    return x


def glu(g: Builder, step: Step) -> None:
    (gate, up, out), kind = operands(step), step.attrs["kind"]
    if kind in _GATES:
        g.op(_GATES[kind], out.shape, g.dense(gate), g.dense(up), out=out)
    else:
        binary(g, "mul", unary(g, kind, gate), up, out)


def rope(g: Builder, step: Step) -> None:
    """`x * cos + swapped(x) * signed(sin)`. ggml's own op takes positions, and not angles."""
    x, cos, sin, out = operands(step)
    (tokens, pairs), is_adjacent = cos.shape, step.attrs["pairs"] == "adjacent"

    def members(x: Array) -> tuple[Array, Array]:
        if is_adjacent:
            return x.part(2, 0, 2 * pairs, 2), x.part(2, 1, 2 * pairs, 2)
        return x.part(2, 0, pairs), x.part(2, pairs, 2 * pairs)

    def joined(first: Array, second: Array) -> Array:
        both = g.empty(f32, tokens, first.shape[1], 2 * pairs)
        for source, target in zip((first, second), members(both), strict=True):
            g.copy(source, target)
        return both

    def factors() -> list[Array]:
        c, s = cos.expand(1), sin.expand(1)
        return [joined(c, c), joined(unary(g, "neg", s), s)]

    cosines, sines = g.shared(("rope", is_adjacent), step.inputs[1:], factors)
    rotated, width = x.part(2, 0, 2 * pairs), x.shape[2]
    swapped = joined(*members(x)[::-1])
    terms = binary(g, "mul", rotated, cosines), binary(g, "mul", swapped, sines, swapped)
    binary(g, "add", *terms, out.part(2, 0, 2 * pairs))
    if width > 2 * pairs and x != out:
        g.copy(x.part(2, 2 * pairs, width), out.part(2, 2 * pairs, width))
