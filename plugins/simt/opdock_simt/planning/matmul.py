"""`matmul` and `matmul_experts`.

A workspace holds the activations in int8, if the weights have blocks, and then the routing.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from opdock import DType, ops
from opdock.backend import Precision, Step, Supported, View
from opdock.dtypes import i32
from opdock_simt.planning.arguments import Long, ceil_div, dense, grid, threads, windows
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import THREADS, Kernel, readable_types

PREPARATIONS = QUANTIZE, ROUTE = Kernel("quantize"), Kernel("route")
"""The kernels that fill a workspace, which the matmuls of one group share."""

_BATCHED, _SINGLE, _ROUTED = range(3)
_INT8_BLOCK, _INT8_WORDS = 32, 12
"""The activations in an int8 block, and the 32-bit words that the block takes."""
_MATVEC_HEIGHT, _TEAM_FEATURES, _TILE = 4, 2, 64
_WARPS_PER_PROCESSOR, _LONG_ROW = 32, 1024
"""Fewer warps keep too few loads in flight, so a whole block then shares a long row."""
_FEW_ROWS = 8
"""Up to this many rows for each matrix, reading it once for every four beats a mostly idle tile."""


def _kernel(name: str, dtype: DType) -> Kernel:
    int8 = dtype.block > 1
    types = ("TYPE", f"OD_{dtype}"), ("INT8", int(int8))
    if name == "matmul":
        return Kernel(name, (*types, ("TILE", _TILE)), resident=3)
    sizes = ("HEIGHT", _MATVEC_HEIGHT), ("FEATURES", _TEAM_FEATURES)
    return Kernel(name, (*types, *sizes), resident=7 if int8 else 5)


MATMULS = tuple(
    _kernel(name, dtype)
    for name in ("matvec", "matmul")
    for dtype in readable_types()
    if dtype is not i32
)
KERNELS = *PREPARATIONS, *MATMULS


def terms(step: Step, limits: Limits) -> Supported:
    words = math.prod(_quantized_shape(step))
    if _routed(step):
        words += _rows(step) + 3 * _routed_jobs(step)
    precision = Precision("int8", _INT8_BLOCK) if _int8(step) else Precision()
    return Supported(precision=precision, workspace=i32.nbytes(words))


def matmul(step: Step, limits: Limits) -> Iterator[Launch]:
    a, (out,), weights, space = step.inputs[0], step.outputs, _weights(step), step.workspace
    depth = a.shape[-1]
    if space and math.prod(_quantized_shape(step)):
        a, quantize = _quantized(step, space)
        yield quantize

    routes = order = step.inputs[-1]  # Unless they are set below, only experts read them, as ids.
    if step.op is ops.matmul:
        mode, tiled = _BATCHED, _tiles_pay(out, limits)
        jobs = _batched_jobs(out, _TILE if tiled else _MATVEC_HEIGHT)
    elif space and _routed(step):
        mode, tiled, jobs = _ROUTED, True, _routed_jobs(step)
        routes, order, route = _sorted_by_expert(step, space)
        yield route
    else:
        mode, tiled, jobs = _SINGLE, False, _rows(step)

    features, options = _TILE, []
    if not tiled:
        warps, teams = THREADS // limits.warp, jobs * ceil_div(out.shape[-1], _TEAM_FEATURES)
        whole_block = depth >= _LONG_ROW and teams < _WARPS_PER_PROCESSOR * limits.processors
        features, options = _TEAM_FEATURES * (1 if whole_block else warps), [whole_block]
    kernel = _kernel("matmul" if tiled else "matvec", weights[0].dtype)
    blocks = jobs * ceil_div(out.shape[-1], features)
    for (window,) in windows(weights):
        views = window, a, out, routes, order
        yield grid(kernel, blocks, *views, out.shape, Long(depth), Long(jobs), mode, *options)


def shared_activations(steps: Sequence[Step], eligible: Sequence[bool]) -> Iterator[range]:
    """Runs of int8 matmuls that can share the first one's workspace."""

    def operands(index: int) -> Hashable:
        step = steps[index]
        if not eligible[index] or step.op not in (ops.matmul, ops.matmul_experts):
            return index
        shared = step.inputs[: 1 if step.op is ops.matmul else 2]
        if not _int8(step) or any(step.outputs[0].buffer is view.buffer for view in shared):
            return index
        return shared, _experts(step)

    for _, run in itertools.groupby(range(len(steps)), key=operands):
        first, *rest = run
        if rest:
            yield range(first, rest[-1] + 1)


def _tiles_pay(out: View, limits: Limits) -> bool:
    """Whether the tiled kernel should be the faster one.

    A block walks a tile's whole depth alone, so a few part-filled tiles leave the GPU idle.
    """
    rows, features = out.shape[-2:]
    tiles = _batched_jobs(out, _TILE) * ceil_div(features, _TILE)
    return rows >= _TILE or (rows > _FEW_ROWS and tiles >= limits.processors)


def _batched_jobs(out: View, height: int) -> int:
    return math.prod(out.shape[:-2]) * ceil_div(out.shape[-2], height)


def _quantized(step: Step, space: View) -> tuple[View, Launch]:
    """The activations in int8, broadcast as the given ones are, and the launch that makes them."""
    a, shape = step.inputs[0], _quantized_shape(step)
    source, target = replace(a, shape=(*shape[:-1], a.shape[-1])), dense(space, 0, i32, shape)
    launch = threads(QUANTIZE, math.prod(source.shape) // _INT8_BLOCK, source, target, source.shape)
    strides = (own * bool(given) for own, given in zip(target.strides, a.strides, strict=True))
    return replace(target, strides=tuple(strides)), launch


def _sorted_by_expert(step: Step, space: View) -> tuple[View, View, Launch]:
    """Each job's route, the order of the rows, and the launch that makes them."""
    ids, rows, experts = step.inputs[1], _rows(step), _experts(step)
    order = dense(space, i32.nbytes(math.prod(_quantized_shape(step))), i32, (rows,))
    routes = dense(order, i32.nbytes(rows), i32, (_routed_jobs(step), 3))
    launch = grid(ROUTE, experts + 1, ids, order, routes, rows, ids.shape[1], experts, _TILE)
    return routes, order, launch


def _weights(step: Step) -> Sequence[View]:
    return step.tables[0] if step.tables else step.inputs[1:]


def _int8(step: Step) -> bool:
    return _weights(step)[0].dtype.block > 1


def _quantized_shape(step: Step) -> tuple[int, ...]:
    """The shape of the int8 activations, in words. A row that is broadcast is stored once."""
    a = step.inputs[0]
    rows = (
        extent if stride else 1 for extent, stride in zip(a.shape[:-1], a.strides, strict=False)
    )
    return *rows, a.shape[-1] // _INT8_BLOCK * _INT8_WORDS * _int8(step)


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
