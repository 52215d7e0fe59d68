"""The tiled matmuls, which take many rows, as in prefill."""

import math
from dataclasses import dataclass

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
    packed,
    pieces,
    type_id,
    wide,
)

PASS_DEPTH = 1 << 15
PASS_PAIRS = 1 << 16

# These must match the shaders.
TILE = 64
MOST_GROUPED_EXPERTS = 1024


@dataclass(frozen=True)
class _Method:
    """A tiled kernel of matmul.glsl."""

    suffix: str
    constants: tuple[tuple[str, int], ...] = ()

    def kernel(self, family: str, a: View, *weights: View) -> Kernel:
        formats = {
            "TYPE": type_id(weights[0]),
            "WIDE": wide(a, *weights),
            "PACKED": packed(*weights),
        }
        return Kernel.of(f"{family}_{self.suffix}", **formats, **dict(self.constants))


def matmul(plan: Plan) -> None:
    (a, b), (out,) = plan.step.inputs, plan.step.outputs
    *batch, rows, columns = out.shape
    method = _method(plan, b)
    groups = math.prod(batch) * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    for part in pieces(a.shape[-1], PASS_DEPTH):
        x, weights = cut(a, -1, part), cut(b, -1, part)
        kernel = method.kernel("matmul", x, weights)
        plan.add(kernel, groups, _work(part), source=weights, **terms(x, out, part))


def matmul_experts(plan: Plan) -> None:
    """Sorts the slots of the tokens into tiles by expert, and then multiplies each tile."""
    (segments,), (a, ids), (out,) = plan.step.tables, plan.step.inputs, plan.step.outputs
    (tokens, slots, columns), experts = out.shape, sum(x.shape[0] for x in segments)
    method, pass_tokens = _method(plan, segments[0]), min(tokens, PASS_PAIRS // slots)
    pairs = plan.scratch(i32, _most_tiles(pass_tokens * slots, experts), TILE)

    for some in pieces(tokens, pass_tokens):
        count, chosen, result = len(some) * slots, cut(ids, 0, some), cut(out, 0, some)
        tiles = _most_tiles(count, experts)
        sizes = {"count": count, "slots": slots, "experts": experts, "tiles": tiles}
        work = tiles * TILE * ELEMENT_WORK
        plan.add(Kernel.of("group_experts"), 1, work, ids=chosen, pairs=pairs, **sizes)
        for part in pieces(a.shape[-1], PASS_DEPTH):
            x, weights = cut(cut(a, 0, some), -1, part), [cut(w, -1, part) for w in segments]
            plan.add(
                method.kernel("experts", x, *weights),
                tiles * ceil_div(columns, TILE),
                _work(part),
                experts=Table(tuple(weights)),
                ids=chosen,
                pairs=pairs,
                **terms(x, result, part),
            )


def _work(part: range) -> int:
    return TILE * TILE * (len(part) + ELEMENT_WORK)


def terms(a: View, out: View, part: range) -> dict[str, Argument]:
    continued = part.start > 0
    return {"a": a, "result": out, "shape": out.shape, "depth": len(part), "continued": continued}


def _most_tiles(pairs: int, experts: int) -> int:
    """The most tiles of rows: each expert may end in a partial one, as may ids out of range."""
    return (pairs + (experts + 1) * (TILE - 1)) // TILE


def _method(plan: Plan, weights: View) -> _Method:
    """Choose the best tiled kernel, and set the plan's precision. F32 weights keep f32 matmuls."""
    abilities = plan.abilities
    if abilities.matrix_shape and weights.dtype is not f32:
        plan.precision = Precision("f16")
        threads = ("THREADS", MATRIX_SUBGROUPS * abilities.subgroup_size)
        shape = zip("MNK", abilities.matrix_shape, strict=True)
        return _Method("f16", (threads, *shape))
    if abilities.integer_dot and weights.dtype.block > 1:
        plan.precision = Precision("int8", 32)
        return _Method("int8")
    return _Method("f32")
