"""The ops that take each row by itself."""

import math
from collections.abc import Iterator

from opdock.backend import Step
from opdock_simt.planning import activations
from opdock_simt.planning.arguments import Long, ceil_div, grid, threads
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import THREADS, Kernel

KERNELS = REDUCE, NORM, SOFTMAX, ROPE = tuple(
    map(Kernel, ("reduce", "normalize_rows", "softmax", "rope"))
)

_MOST_PARTS = 16
"""The most blocks that share one row of a norm. Each of them reads all of it."""


def reduce(step: Step, limits: Limits) -> Iterator[Launch]:
    (x,), largest = step.inputs, step.attrs["kind"] == "max"
    yield grid(REDUCE, _rows(step), x, *step.outputs, x.shape, largest)


def norm(step: Step, limits: Limits) -> Iterator[Launch]:
    yield fused_norm(None, step, None, True, limits)


def fused_norm(
    residual: Step | None, step: Step, matmul: Step | None, stores: bool, limits: Limits
) -> Launch:
    """A norm, with the `add` that makes its operand and the int8 activations of a `matmul`.

    Its result is kept in f32 only if it `stores`.
    """
    (total, weight, *bias), (out,) = step.inputs, step.outputs
    # An operand that is absent is not read, and another stands in for it.
    x, addend = residual.inputs if residual else (total, total)
    quantized, depth = activations.target(matmul, out)
    parts = min(ceil_div(x.shape[-1], 4 * THREADS), limits.processors // _rows(step), _MOST_PARTS)
    if out.meets(x) or not parts:  # In place, a block would overwrite what another has yet to read.
        parts = 1
    views = x, addend, weight, *(bias or [weight]), total, out, quantized
    options = float(step.attrs["eps"]), bool(bias), bool(residual), stores, parts
    return grid(NORM, _rows(step) * parts, *views, x.shape, depth, *options)


def softmax(step: Step, limits: Limits) -> Iterator[Launch]:
    (x,) = step.inputs
    yield grid(SOFTMAX, _rows(step), x, *step.outputs, x.shape)


def rope(step: Step, limits: Limits) -> Iterator[Launch]:
    x, cosines, _ = step.inputs
    pairs, adjacent = Long(cosines.shape[1]), step.attrs["pairs"] == "adjacent"
    count = _rows(step) * (x.shape[2] - pairs)
    yield threads(ROPE, count, *step.inputs, *step.outputs, x.shape, pairs, adjacent)


def _rows(step: Step) -> int:
    return math.prod(step.inputs[0].shape[:-1])
