"""Matmuls with many rows. In a workspace, the routing of experts follows the activations."""

import math
from collections.abc import Iterator, Sequence

from opdock import DType
from opdock.backend import Step, View
from opdock.dtypes import i32
from opdock_simt.planning import activations
from opdock_simt.planning.arguments import Long, ceil_div, dense, grid, windows
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel, readable_types

ROUTE = Kernel("route")

_BATCHED, _ROUTED = 0, 2
_TILE = 64
_FEW_ROWS = 8
"""Up to this many rows for each matrix, `matvec` beats a mostly idle tile."""


def _kernel(dtype: DType) -> Kernel:
    defines = ("TYPE", f"OD_{dtype}"), ("INT8", int(dtype.block > 1)), ("TILE", _TILE)
    return Kernel("matmul", defines, resident=3)


TILED = tuple(_kernel(dtype) for dtype in readable_types() if dtype is not i32)
KERNELS = ROUTE, *TILED


def suits(step: Step, limits: Limits) -> bool:
    """Whether the tiled kernel should be the faster one.

    A block walks a tile's whole depth alone, so a few part-filled tiles leave the GPU idle.
    """
    if step.tables:
        return _routed(step)
    rows, features = step.outputs[0].shape[-2:]
    tiles = _batched_jobs(step.outputs[0]) * ceil_div(features, _TILE)
    return rows >= _TILE or (rows > _FEW_ROWS and tiles >= limits.processors)


def words(step: Step, limits: Limits) -> int:
    """The workspace that it needs after the activations."""
    return _rows(step) + 3 * _routed_jobs(step) if _routed(step) else 0


def launches(steps: Sequence[Step], a: View, limits: Limits) -> Iterator[Launch]:
    """Matmuls that it suits, of one operand, which is ready in `a`, and with the same ids."""
    routings: dict[int, tuple[View, View]] = {}
    for step in steps:
        (out,), weights, depth = step.outputs, activations.weights(step), step.inputs[0].shape[-1]
        mode, jobs, routing = _BATCHED, _batched_jobs(out), (out, out)  # That routing is unread.
        if step.tables:
            if _experts(step) not in routings:
                routings[_experts(step)], route = _sorted_by_expert(step)
                yield route
            mode, jobs, routing = _ROUTED, _routed_jobs(step), routings[_experts(step)]
        kernel, blocks = _kernel(weights[0].dtype), jobs * ceil_div(out.shape[-1], _TILE)
        for (window,) in windows(weights):
            views = window, a, out, *routing
            yield grid(kernel, blocks, *views, out.shape, Long(depth), Long(jobs), mode)


def _batched_jobs(out: View) -> int:
    return math.prod(out.shape[:-2]) * ceil_div(out.shape[-2], _TILE)


def _sorted_by_expert(step: Step) -> tuple[tuple[View, View], Launch]:
    """Each job's route and the order of the rows, and the launch that makes them."""
    assert step.workspace
    ids, rows, experts = step.inputs[1], _rows(step), _experts(step)
    order = dense(step.workspace, i32.nbytes(activations.words(step)), i32, (rows,))
    routes = dense(order, i32.nbytes(rows), i32, (_routed_jobs(step), 3))
    launch = grid(ROUTE, experts + 1, ids, order, routes, rows, ids.shape[1], experts, _TILE)
    return (routes, order), launch


def _rows(step: Step) -> int:
    return math.prod(step.outputs[0].shape[:-1])


def _experts(step: Step) -> int:
    return sum(segment.shape[0] for table in step.tables for segment in table)


def _routed(step: Step) -> bool:
    """Whether so many rows share each expert that sorting them pays."""
    tokens = step.outputs[0].shape[0]
    return bool(step.tables) and tokens > _FEW_ROWS and _rows(step) > 2 * _experts(step)


def _routed_jobs(step: Step) -> int:
    return _rows(step) // _TILE + _experts(step) + 1
