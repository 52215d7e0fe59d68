"""Matmuls with many rows.

In a workspace the activations are followed by the routing of experts, or by the sums of each split.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opdock import DType, ops
from opdock.backend import Buffer, Step, View
from opdock.dtypes import f32, i32
from opdock_simt import packing
from opdock_simt.planning import activations
from opdock_simt.planning.arguments import Long, aligned, ceil_div, dense, grid, threads, windows
from opdock_simt.runtime import ALIGNMENT, TRIAL_BYTES, Launch, Limits
from opdock_simt.source import MOST_THREADS, THREADS, Kernel, readable_types

ROUTE, ADD_SPLITS = Kernel("route"), Kernel("add_splits")


class Tile(NamedTuple):
    """The part of a matmul's result that one block takes."""

    rows: int
    features: int
    resident: int
    threads: int = THREADS
    matrix_units: bool = True

    def kernel(self, dtype: DType) -> Kernel:
        # A slice of blocks comes with their scales, for which a large tile has little room.
        slice_bytes = 64 if dtype.block > 1 and self.rows >= 64 else 128
        types = ("TYPE", f"OD_{dtype}"), ("TYPE_BLOCK", dtype.block)
        sizes = ("ROWS", self.rows), ("FEATURES", self.features), ("SLICE_BYTES", slice_bytes)
        return Kernel("matmul", (*types, *sizes), self.resident, self.matrix_units, self.threads)

    def blocks(self, rows: int, features: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(features, self.features)


PLAIN = Tile(64, 64, resident=2, matrix_units=False)
ON_UNITS = (
    Tile(16, 64, resident=4),
    Tile(32, 64, resident=4),
    Tile(64, 64, resident=3),
    Tile(128, 128, resident=1, threads=MOST_THREADS),
)
"""These all give the same bits."""

_TYPES = [dtype for dtype in readable_types() if dtype is not i32]
TILED = (
    *(PLAIN.kernel(dtype) for dtype in _TYPES),
    *(tile.kernel(dtype) for tile in ON_UNITS for dtype in _TYPES if dtype is not f32),
)
KERNELS = ROUTE, ADD_SPLITS, *TILED

_FEW_ROWS = 8
"""Up to this many rows for each matrix, `matvec` beats a mostly idle tile."""
_F16_CHUNK = 8
_SPAN_STEP, _MOST_SPLITS, _SPLIT_BYTES = 256, 16, 32 << 20
"""A split takes a multiple of the longest block. The last is the most that their sums may take."""
_WORTH_TUNING, _TRIAL_WORK = 1 << 28, 1 << 26
"""In multiplications: the least matmul that is tuned, and the largest trial for a processor."""
_TRIAL_ROWS, _TRIAL_FEATURES = 512, 16384


def suits(step: Step, limits: Limits) -> bool:
    """Whether the tiled kernel can read the weights, and should be the faster one."""
    weights = activations.weights(step)
    readable = all(view.packing or not packing.packable(view.dtype) for view in weights)
    return readable and _has_many_rows(step, limits)


def may_use_f16(step: Step, limits: Limits) -> bool:
    return _has_many_rows(step, limits) and _on_units(step, limits) and not activations.int8(step)


def words(step: Step, limits: Limits) -> int:
    """The workspace that it needs after the activations, however the operands are laid out."""
    if not _has_many_rows(step, limits):
        return 0
    if step.tables:
        return _rows(step) + 3 * _routed_jobs(step, ON_UNITS[0])
    splits, _ = _splits(step, limits)
    return splits * math.prod(step.outputs[0].shape) if splits > 1 else 0


def launches(steps: Sequence[Step], a: View, limits: Limits) -> Iterator[Launch]:
    """Matmuls that it suits, of one operand, which is ready in `a`, and with the same ids."""
    routings: dict[tuple[int, int], tuple[View, View]] = {}
    for step in steps:
        (out,), weights, depth = step.outputs, activations.weights(step), step.inputs[0].shape[-1]
        tile = _usual_tile(step, limits) if _suits_units(step, a) else PLAIN
        if step.tables:
            if (key := (_experts(step), tile.rows)) not in routings:
                routings[key], route = _sorted_by_expert(step, tile)
                yield route
            yield from _grids(tile, weights, a, out, depth, depth, routings[key])
            continue
        splits, span = _splits(step, limits)
        tile = _tuned(tile, step, splits, span, limits)
        if splits == 1:
            yield from _grids(tile, weights, a, out, depth, span)
            continue
        parts = _after_activations(step, f32, (splits, *out.shape[-2:]))
        yield from _grids(tile, weights, a, _first(parts), depth, span)
        count = _rows(step) * ceil_div(out.shape[-1], 4)
        yield threads(ADD_SPLITS, count, parts, out, parts.shape)


def _grids(
    tile: Tile,
    weights: Sequence[View],
    a: View,
    out: View,
    depth: int,
    span: int,
    routing: tuple[View, View] | None = None,
) -> Iterator[Launch]:
    """If `span` is less than `depth`, each split has a dense copy of `out` after the last's."""
    *batch, rows, features = out.shape
    jobs = routing[0].shape[0] if routing else math.prod(batch) * ceil_div(rows, tile.rows)
    blocks = jobs * ceil_div(features, tile.features) * (ceil_div(depth, span) if depth else 1)
    sizes = Long(depth), Long(jobs), Long(span), Long(f32.nbytes(rows * features))
    for (window,) in windows(weights):
        views = window, a, out, *(routing or (out, out))  # Only experts read the last two.
        yield grid(tile.kernel(weights[0].dtype), blocks, *views, out.shape, *sizes, bool(routing))


def _has_many_rows(step: Step, limits: Limits) -> bool:
    *batch, rows, features = step.outputs[0].shape
    if step.tables:  # So many rows must share each expert that sorting them pays.
        return batch[0] > _FEW_ROWS and _rows(step) > 2 * _experts(step)
    # With no matrix units, part-filled tiles pay only if there is one for each processor.
    enough = (
        rows >= PLAIN.rows or math.prod(batch) * PLAIN.blocks(rows, features) >= limits.processors
    )
    return rows > _FEW_ROWS and (enough or _on_units(step, limits))


def _on_units(step: Step, limits: Limits) -> bool:
    """A model with f32 weights keeps f32 matmuls."""
    return bool(limits.matrix_unit) and activations.weights(step)[0].dtype is not f32


def _suits_units(step: Step, a: View) -> bool:
    if activations.int8(step):
        return True
    return a.shape[-1] % _F16_CHUNK == 0 and all(map(aligned, (a, *activations.weights(step))))


def _usual_tile(step: Step, limits: Limits) -> Tile:
    """The lowest that holds a matrix's rows. A busy expert has about half as many again."""
    if not _on_units(step, limits):
        return PLAIN
    rows = 1.5 * _rows(step) / max(1, _experts(step)) if step.tables else step.outputs[0].shape[-2]
    return next((tile for tile in ON_UNITS if tile.rows >= rows), ON_UNITS[-1])


def _splits(step: Step, limits: Limits) -> tuple[int, int]:
    """The number and length of the spans into which the depth is cut, so as to fill the device.

    This changes a result's last bits, so it depends on no timing.
    """
    (*batch, rows, features), depth = step.outputs[0].shape, step.inputs[0].shape[-1]
    tile, steps = _usual_tile(step, limits), ceil_div(depth, _SPAN_STEP)
    most = min(_MOST_SPLITS, steps, _SPLIT_BYTES // f32.nbytes(rows * features))
    if most < 2 or math.prod(batch) > 1:
        return 1, depth

    def span(splits: int) -> int:
        return ceil_div(steps, splits) * _SPAN_STEP

    def time(splits: int) -> int:
        """In terms of a sum. Writing and adding up a tile's parts is as slow as 4 for each row."""
        waves = ceil_div(splits * tile.blocks(rows, features), tile.resident * limits.processors)
        return waves * (span(splits) + 4 * tile.rows * (splits > 1))

    best = span(min(range(1, most + 1), key=time))
    return ceil_div(depth, best), best


def _tuned(usual: Tile, step: Step, splits: int, span: int, limits: Limits) -> Tile:
    """The fastest of that tile and the next two smaller ones, on a trial of much the same shape."""
    (rows, features), dtype = step.outputs[0].shape[-2:], step.inputs[1].dtype
    if usual is PLAIN or not limits.fastest or rows * features * splits * span < _WORTH_TUNING:
        return usual
    # Rows are rounded up, so that one trial serves many batches.
    unit = max(ON_UNITS[0].rows, usual.rows // 2)
    rows, features = min(ceil_div(rows, unit) * unit, _TRIAL_ROWS), min(features, _TRIAL_FEATURES)
    trial = _Trial(dtype, rows, features, splits, ceil_div(span, _SPAN_STEP) * _SPAN_STEP)
    while sum(trial.sizes) > TRIAL_BYTES or math.prod(trial[1:]) > _TRIAL_WORK * limits.processors:
        trial = trial.halved()
    candidates = ON_UNITS[ON_UNITS.index(usual) :: -1][:3]
    return limits.fastest(repr(trial), candidates, sum(trial.sizes), trial.launches)


class _Trial(NamedTuple):
    """A matmul on a private buffer."""

    dtype: DType
    rows: int
    features: int
    splits: int
    span: int

    @property
    def sizes(self) -> list[int]:
        """The bytes of its weights, its activations in either form, and its result."""
        depth = self.splits * self.span
        weights = self.features * (self.dtype.nbytes(depth) + packing.LOAD_BYTES)
        sizes = weights, *(f32.nbytes(self.rows * x) for x in (depth, self.splits * self.features))
        return [ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]

    def halved(self) -> "_Trial":
        if self.span > _SPAN_STEP:
            return self._replace(span=self.span // _SPAN_STEP // 2 * _SPAN_STEP)
        return self._replace(features=self.features // 2)

    def launches(self, tile: Tile, buffer: Buffer) -> list[Launch]:
        (first, second, _), depth = self.sizes, self.splits * self.span
        weights = View.dense(buffer, 0, self.dtype, (self.features, depth))
        a = View.dense(buffer, first, f32, (self.rows, depth))
        out = View.dense(buffer, first + second, f32, (self.rows, self.features))
        step = Step(ops.matmul, (), (a, weights), (out,), {})
        weights = replace(weights, packing=packing.choose(step, weights))
        return list(_grids(tile, [weights], a, out, depth, self.span))


def _first(parts: View) -> View:
    return replace(parts, shape=parts.shape[1:], strides=parts.strides[1:])


def _after_activations(step: Step, dtype: DType, shape: tuple[int, ...]) -> View:
    assert step.workspace
    return dense(step.workspace, i32.nbytes(activations.words(step)), dtype, shape)


def _sorted_by_expert(step: Step, tile: Tile) -> tuple[tuple[View, View], Launch]:
    """Each job's route and the order of the rows, and the launch that makes them."""
    ids, rows, experts = step.inputs[1], _rows(step), _experts(step)
    order = _after_activations(step, i32, (rows,))
    routes = dense(order, i32.nbytes(rows), i32, (_routed_jobs(step, tile), 3))
    launch = grid(ROUTE, experts + 1, ids, order, routes, rows, ids.shape[1], experts, tile.rows)
    return (routes, order), launch


def _rows(step: Step) -> int:
    return math.prod(step.outputs[0].shape[:-1])


def _experts(step: Step) -> int:
    return sum(segment.shape[0] for table in step.tables for segment in table)


def _routed_jobs(step: Step, tile: Tile) -> int:
    return _rows(step) // tile.rows + _experts(step) + 1
