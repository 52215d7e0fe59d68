"""The matmuls: a matrix-vector kernel for a few rows, and a tiled one for many."""

import math

from opdock.backend import View
from opdock_vulkan.planning import tiles
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    Kernel,
    Plan,
    Table,
    ceil_div,
    cut,
    pieces,
    type_id,
    wide,
)
from opdock_vulkan.planning.tiles import PASS_DEPTH, PASS_PAIRS, terms

_VECTOR_ROWS, _VECTOR_COLUMNS = 4, 4  # As in matmul_vector.comp.

_FEW_ROWS = 8
"""Up to this many rows, a tile would be mostly padding."""
_BUSY_TILES = 64
"""Fewer tiles would leave most of a GPU idle, so they pay only if they are over half full."""
_VECTOR_WORK = 4
"""What decoding a weight costs, in multiply-adds, when few rows share it."""


def matmul(plan: Plan) -> None:
    (a, b), (out,) = plan.step.inputs, plan.step.outputs
    *batch, rows, columns = out.shape
    busy = math.prod(batch) * ceil_div(columns, tiles.TILE) >= _BUSY_TILES
    if rows > (_FEW_ROWS if busy else tiles.TILE // 2):
        tiles.matmul(plan)
        return
    own_rows = 1 if rows == 1 else _VECTOR_ROWS
    groups = math.prod(batch) * ceil_div(rows, own_rows) * ceil_div(columns, _VECTOR_COLUMNS)
    for part in pieces(a.shape[-1], PASS_DEPTH):
        x, weights = cut(a, -1, part), cut(b, -1, part)
        kernel = _kernel("matmul", own_rows, x, weights)
        plan.add(kernel, groups, _work(own_rows, part), source=weights, **terms(x, out, part))


def matmul_experts(plan: Plan) -> None:
    (segments,), (a, ids), (out,) = plan.step.tables, plan.step.inputs, plan.step.outputs
    (tokens, slots, columns), experts = out.shape, sum(x.shape[0] for x in segments)
    if (
        tokens > _FEW_ROWS
        and tokens * slots > _VECTOR_ROWS * experts
        and experts <= tiles.MOST_GROUPED_EXPERTS
        and slots <= PASS_PAIRS
    ):
        tiles.matmul_experts(plan)
        return
    for part in pieces(a.shape[-1], PASS_DEPTH):
        x, weights = cut(a, -1, part), [cut(w, -1, part) for w in segments]
        plan.add(
            _kernel("experts", 1, x, *weights),
            tokens * slots * ceil_div(columns, _VECTOR_COLUMNS),
            _work(1, part),
            experts=Table(tuple(weights)),
            ids=ids,
            **terms(x, out, part),
        )


def _kernel(family: str, rows: int, a: View, *weights: View) -> Kernel:
    return Kernel.of(
        f"{family}_vector", TYPE=type_id(weights[0]), WIDE=wide(a, *weights), ROWS=rows
    )


def _work(rows: int, part: range) -> int:
    return _VECTOR_COLUMNS * (max(rows, _VECTOR_WORK) * len(part) + rows * ELEMENT_WORK)
