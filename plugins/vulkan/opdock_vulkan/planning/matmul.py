"""The matmuls: a matrix-vector kernel for a few rows, and the device's best tiled one for many."""

import math
from dataclasses import dataclass, replace

from opdock.backend import Precision, View
from opdock.dtypes import f32, i32
from opdock_vulkan.abilities import MATRIX_SUBGROUPS
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    Argument,
    Kernel,
    Plan,
    Table,
    ceil_div,
    cut,
    pieces,
    type_id,
    wide,
)

PASS_DEPTH = 1 << 15
PASS_PAIRS = 1 << 16

# These must match the shaders.
_TILE = 64
_VECTOR_ROWS, _VECTOR_COLUMNS = 4, 4
_MOST_GROUPED_EXPERTS = 1024

_FEW_ROWS = 8
"""Up to this many rows, a tile would be mostly padding."""
_BUSY_TILES = 64
"""Fewer tiles would leave most of a GPU idle, so they pay only if they are over half full."""
_VECTOR_WORK = 4
"""What decoding a weight costs, in multiply-adds, when few rows share it."""


@dataclass(frozen=True)
class _Method:
    """A kernel of matmul.glsl, and the tile of each workgroup."""

    suffix: str
    rows: int
    columns: int
    constants: tuple[tuple[str, int], ...] = ()

    def kernel(self, family: str, a: View, *weights: View) -> Kernel:
        formats = {"TYPE": type_id(weights[0]), "WIDE": wide(a, *weights)}
        kernel = Kernel.of(f"{family}_{self.suffix}", **formats, **dict(self.constants))
        return replace(kernel, full_subgroups=self.suffix == "f16")

    def work(self, depth: int) -> int:
        return self.columns * (max(self.rows, _VECTOR_WORK) * depth + self.rows * ELEMENT_WORK)


def matmul(plan: Plan) -> None:
    (a, b), (out,) = plan.step.inputs, plan.step.outputs
    *batch, rows, columns = out.shape
    tiles = math.prod(batch) * ceil_div(columns, _TILE)
    few = rows <= (_FEW_ROWS if tiles >= _BUSY_TILES else _TILE // 2)
    method = _vector(1 if rows == 1 else _VECTOR_ROWS) if few else _tiled(plan, b)
    groups = math.prod(batch) * ceil_div(rows, method.rows) * ceil_div(columns, method.columns)
    for part in pieces(a.shape[-1], PASS_DEPTH):
        x, weights = cut(a, -1, part), cut(b, -1, part)
        kernel, work = method.kernel("matmul", x, weights), method.work(len(part))
        plan.add(kernel, groups, work, source=weights, **_terms(x, out, part))


def matmul_experts(plan: Plan) -> None:
    """Plan `matmul_experts`. The slots of many tokens are first sorted into tiles by expert."""
    (segments,), (a, ids), (out,) = plan.step.tables, plan.step.inputs, plan.step.outputs
    (tokens, slots, columns), experts = out.shape, sum(x.shape[0] for x in segments)
    grouped = (
        tokens > _FEW_ROWS
        and tokens * slots > _VECTOR_ROWS * experts
        and experts <= _MOST_GROUPED_EXPERTS
        and slots <= PASS_PAIRS
    )
    method = _tiled(plan, segments[0]) if grouped else _vector(1)
    pass_tokens = min(tokens, PASS_PAIRS // slots) if grouped else tokens
    order: dict[str, View] = {}
    if grouped:
        order["pairs"] = plan.scratch(i32, _most_tiles(pass_tokens * slots, experts), _TILE)

    for some in pieces(tokens, pass_tokens):
        tiles = count = len(some) * slots
        chosen, result = cut(ids, 0, some), cut(out, 0, some)
        if grouped:
            tiles = _most_tiles(count, experts)
            sizes = {"count": count, "slots": slots, "experts": experts, "tiles": tiles}
            work = tiles * _TILE * ELEMENT_WORK
            plan.add(Kernel.of("group_experts"), 1, work, ids=chosen, **order, **sizes)
        for part in pieces(a.shape[-1], PASS_DEPTH):
            x, weights = cut(cut(a, 0, some), -1, part), [cut(w, -1, part) for w in segments]
            plan.add(
                method.kernel("experts", x, *weights),
                tiles * ceil_div(columns, method.columns),
                method.work(len(part)),
                experts=Table(tuple(weights)),
                ids=chosen,
                **order,
                **_terms(x, result, part),
            )


def _terms(a: View, out: View, part: range) -> dict[str, Argument]:
    continued = part.start > 0
    return {"a": a, "result": out, "shape": out.shape, "depth": len(part), "continued": continued}


def _most_tiles(pairs: int, experts: int) -> int:
    """The most tiles of rows: each expert may end in a partial one, as may ids out of range."""
    return (pairs + (experts + 1) * (_TILE - 1)) // _TILE


def _vector(rows: int) -> _Method:
    return _Method("vector", rows, _VECTOR_COLUMNS, (("ROWS", rows),))


def _tiled(plan: Plan, weights: View) -> _Method:
    """Choose the best tiled kernel, and set the plan's precision. F32 weights keep f32 matmuls."""
    abilities = plan.abilities
    if abilities.matrix_shape and weights.dtype is not f32:
        plan.precision = Precision("f16")
        threads = ("THREADS", MATRIX_SUBGROUPS * abilities.subgroup_size)
        shape = zip("MNK", abilities.matrix_shape, strict=True)
        return _Method("f16", _TILE, _TILE, (threads, *shape))
    if abilities.integer_dot and weights.dtype.block > 1:
        plan.precision = Precision("int8", 32)
        return _Method("int8", _TILE, _TILE)
    return _Method("f32", _TILE, _TILE)
