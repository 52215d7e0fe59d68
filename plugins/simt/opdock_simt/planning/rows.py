"""The ops that take each row by itself."""

import math
from collections.abc import Iterator

from opdock import ops
from opdock.backend import Step
from opdock_simt.planning.arguments import Long, grid, threads
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel

KERNELS = REDUCE, NORM, SOFTMAX, ROPE = tuple(
    map(Kernel, ("reduce", "normalize_rows", "softmax", "rope"))
)


def reduce(step: Step, limits: Limits) -> Iterator[Launch]:
    (x,), largest = step.inputs, step.attrs["kind"] == "max"
    yield grid(REDUCE, _rows(step), x, *step.outputs, x.shape, largest)


def norm(step: Step, limits: Limits) -> Iterator[Launch]:
    x, weight = step.inputs[:2]
    eps, centre = float(step.attrs["eps"]), step.op is ops.layer_norm
    bias = step.inputs[2] if centre else x  # `rms_norm` has none, and reads none.
    yield grid(NORM, _rows(step), x, weight, bias, *step.outputs, x.shape, eps, centre)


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
