"""The matmuls: a matrix-vector kernel for a few rows, and a tiled one for many."""

import math

from opdock.backend import Projection, Step
from opdock_vulkan.planning import matvec, tiles
from opdock_vulkan.planning.dispatch import Plan, ceil_div

_FEW_ROWS = 8
"""Up to this many rows, a tile would be mostly padding."""
_BUSY_TILES = 128
"""Fewer tiles would leave most of a GPU idle, so they pay only for more rows than one holds."""


def matmul(plan: Plan) -> None:
    """Plan a `matmul` or a `matmul_experts`."""
    if has_few_rows(plan.step):
        matvec.multiply(plan, [Projection(plan.step, None)])
    elif plan.step.tables:
        tiles.matmul_experts(plan)
    else:
        tiles.matmul(plan)


def has_few_rows(step: Step) -> bool:
    if step.tables:
        (tokens, slots), experts = step.inputs[1].shape, sum(x.shape[0] for x in step.tables[0])
        groupable = experts <= tiles.MOST_GROUPED_EXPERTS and slots <= tiles.PASS_PAIRS
        return tokens <= _FEW_ROWS or tokens * slots <= matvec.MOST_ROWS * experts or not groupable
    *batch, rows, columns = step.outputs[0].shape
    busy = math.prod(batch) * ceil_div(columns, tiles.SMALLEST_SIDE) >= _BUSY_TILES
    return rows <= (_FEW_ROWS if busy else tiles.SMALLEST_SIDE)
