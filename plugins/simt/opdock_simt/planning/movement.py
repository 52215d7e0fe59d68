"""`copy`, `gather_rows` and `scatter_rows`."""

import math
from collections.abc import Iterator

from opdock.backend import Step, View
from opdock_simt.planning.arguments import ceil_div, merged, threads, windows, with_heads
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel, grid_types

COPY, GATHER, SCATTER = Kernel("copy"), Kernel("gather_rows"), Kernel("scatter_rows")
KERNELS = COPY, GATHER, SCATTER, *(x.reading(t) for x in (COPY, GATHER) for t in grid_types())

_PIECE, _CACHE_BLOCK = 16, 32


def copy(step: Step, limits: Limits) -> Iterator[Launch]:
    x, out = merged(*step.inputs, *step.outputs)
    yield threads(COPY.reading(x.dtype), _runs(out, _PIECE), x, out, out.shape)


def gather_rows(step: Step, limits: Limits) -> Iterator[Launch]:
    (ids,), out = step.inputs, with_heads(step.outputs[0])
    kernel = GATHER.reading(step.tables[0][0].dtype)
    for (window,) in windows([*map(with_heads, step.tables[0])]):
        yield threads(kernel, _runs(out, _PIECE), window, ids, out, out.shape)


def scatter_rows(step: Step, limits: Limits) -> Iterator[Launch]:
    ids, rows = step.inputs[0], with_heads(step.inputs[1])
    for (window,) in windows([*map(with_heads, step.tables[0])]):
        yield threads(SCATTER, _runs(rows, _CACHE_BLOCK), window, ids, rows, rows.shape)


def _runs(view: View, length: int) -> int:
    return math.prod(view.shape[:-1]) * ceil_div(view.shape[-1], length)
