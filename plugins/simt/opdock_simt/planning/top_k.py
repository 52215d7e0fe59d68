"""`top_k`: a sorted list for each span of a row, and then merges until one list is left."""

import math
from collections.abc import Iterator

from opdock.backend import Step, Supported, View
from opdock.dtypes import f32, i32
from opdock_simt.planning.arguments import Long, ceil_div, dense, grid, threads
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel

_SHORT_SPAN, _SIFTED_SPAN, _MOST_SIFTED = 256, 4096, 128
"""As in `top_k_select.c`: the longer span is for a `k` that is small enough to sift by."""
_SHORT_LISTS, _LONG_LISTS = 128, 8
"""How many lists are merged at once, with such a `k` and with a larger one."""

KERNELS = SELECT, MERGE = Kernel("top_k_select"), Kernel("top_k_merge")


def terms(step: Step, limits: Limits) -> Supported:
    shapes = (_lists_shape(step, span) for span in _spans(step)[:-1])
    return Supported(workspace=2 * f32.nbytes(sum(map(math.prod, shapes))))


def top_k(step: Step, limits: Limits) -> Iterator[Launch]:
    (x,), k, spans = step.inputs, Long(step.attrs["k"]), _spans(step)
    lists = list(_lists(step))
    blocks = math.prod(x.shape[:-1]) * ceil_div(x.shape[-1], spans[0])
    yield grid(SELECT, blocks, x, *lists[0], x.shape, k, Long(spans[0]))
    for span, old, new in zip(spans, lists, lists[1:], strict=False):
        shape, size = old[0].shape, Long(min(k, span))
        yield threads(MERGE, math.prod(shape), *old, *new, shape, k, size, _fan_in(step))


def _fan_in(step: Step) -> int:
    return _SHORT_LISTS if step.attrs["k"] <= _MOST_SIFTED else _LONG_LISTS


def _spans(step: Step) -> list[int]:
    """How many of a row's elements each list stands for, after each launch."""
    spans = [_SIFTED_SPAN if step.attrs["k"] <= _MOST_SIFTED else _SHORT_SPAN]
    while spans[-1] < step.inputs[0].shape[-1]:
        spans.append(spans[-1] * _fan_in(step))
    return spans


def _lists_shape(step: Step, span: int) -> tuple[int, ...]:
    (*outer, width), k = step.inputs[0].shape, step.attrs["k"]
    return *outer, width // span * min(k, span) + min(k, width % span)


def _lists(step: Step) -> Iterator[tuple[View, ...]]:
    """The values and indices that each launch writes."""
    offset = 0
    for span in _spans(step)[:-1]:
        assert step.workspace
        shape = _lists_shape(step, span)
        size = f32.nbytes(math.prod(shape))
        values = dense(step.workspace, offset, f32, shape)
        yield values, dense(values, size, i32, shape)
        offset += 2 * size
    yield step.outputs
