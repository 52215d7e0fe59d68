"""The tiled matmuls, which take many rows, as in prefill."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opdock.backend import Precision, Step, View
from opdock.dtypes import f16, f32, i32
from opdock_vulkan.abilities import Abilities, ShapeClass
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    STRIP,
    Argument,
    Kernel,
    Plan,
    Table,
    ceil_div,
    cut,
    distinct_rows,
    packed,
    pieces,
    power_of_two,
    type_id,
    wide,
)

PASS_DEPTH = 1 << 15
PASS_PAIRS = 1 << 16
MOST_GROUPED_EXPERTS = 1024  # As in group_experts.comp.


class _Tile(NamedTuple):
    threads: int
    step_strips: int
    """How much of the depth it stages at once. A small tile takes more, to wait less often."""


_TILES = {
    "f16": {128: _Tile(256, 2), 64: _Tile(128, 4), 32: _Tile(128, 8)},
    "int8": {128: _Tile(256, 4), 64: _Tile(128, 4), 32: _Tile(128, 8)},
    "f32": {64: _Tile(128, 2), 32: _Tile(128, 4)},
}
"""The candidates of each kernel, by their side. Each fits in 32 KiB of shared memory."""
SMALLEST_SIDE = 32
_LARGEST_EXPERT_TILE = 64
"""Each expert ends in a partial tile, so larger ones would be mostly padding."""
_ROUNDING_THREADS = 256

# Past these, the best tile hardly changes. They bound the memory and the time of a tuning run.
CLASS_ROWS, _CLASS_COLUMNS = 512, 8192
_SHALLOW, _DEEP = 256, 1024

_Operands = Callable[[range, range], dict[str, Argument]]
"""The arguments that hold the activations, for a part of their first axis and of their depth."""


def matmul(plan: Plan) -> None:
    (a, b), (out,) = plan.step.inputs, plan.step.outputs
    *batch, rows, columns = out.shape
    side, operands = _side(plan), _activations(plan, a)
    groups = math.prod(batch) * ceil_div(rows, side) * ceil_div(columns, side)
    for part in pieces(a.shape[-1], PASS_DEPTH):
        weights = cut(b, -1, part)
        plan.add(
            _kernel(plan, side, cut(a, -1, part), weights),
            groups,
            _work(side, part),
            source=weights,
            **operands(range(a.shape[0]), part),
            **_terms(out, part),
        )


def matmul_experts(plan: Plan) -> None:
    """Sorts the slots of the tokens into tiles by expert, and then multiplies each tile."""
    (segments,), (a, ids), (out,) = plan.step.tables, plan.step.inputs, plan.step.outputs
    (tokens, slots, columns), experts = out.shape, _expert_count(plan.step)
    side, pass_tokens = _side(plan), min(tokens, PASS_PAIRS // slots)
    operands = _activations(plan, a)
    # The workspace is asked for before any tuning, so it must suit every tile.
    space = plan.scratch(i32, pass_tokens * slots + (experts + 1) * _LARGEST_EXPERT_TILE)

    for some in pieces(tokens, pass_tokens):
        count, chosen, result = len(some) * slots, cut(ids, 0, some), cut(out, 0, some)
        # Each expert may end in a partial tile, as may the ids that are out of range.
        tiles = (count + (experts + 1) * (side - 1)) // side
        pairs = View.dense(space.buffer, space.offset, i32, (tiles, side))
        sizes = {"count": count, "slots": slots, "experts": experts, "tiles": tiles, "side": side}
        work = tiles * side * ELEMENT_WORK
        plan.add(Kernel.of("group_experts"), 1, work, ids=chosen, pairs=pairs, **sizes)
        for part in pieces(a.shape[-1], PASS_DEPTH):
            x, weights = cut(cut(a, 0, some), -1, part), [cut(w, -1, part) for w in segments]
            plan.add(
                _kernel(plan, side, x, *weights),
                tiles * ceil_div(columns, side),
                _work(side, part),
                experts=Table(tuple(weights)),
                ids=chosen,
                pairs=pairs,
                **operands(some, part),
                **_terms(result, part),
            )


def sides(step: Step, abilities: Abilities) -> list[int]:
    """The sizes of tile that the step may take, with the one that pads its rows least first."""
    rows, largest = _rows(step), _LARGEST_EXPERT_TILE if step.tables else math.inf
    allowed = (side for side in _TILES[_method(step, abilities)] if side <= largest)
    return sorted(allowed, key=lambda side: -rows % side)


def shape_class(step: Step, abilities: Abilities) -> ShapeClass:
    weights, results = _weights(step), math.prod(step.outputs[0].shape)
    rows = min(power_of_two(_rows(step)), CLASS_ROWS)
    # The class has as many results as the step, within the bounds, as that sets how full a GPU is.
    columns = ceil_div(results, CLASS_ROWS if step.tables else min(_rows(step), CLASS_ROWS))
    return ShapeClass(
        shader=_shader(step, abilities),
        dtype=weights.dtype,
        packed=packed(weights),
        experts=bool(step.tables),
        rows=rows,
        columns=min(columns + -columns % _SHALLOW, _CLASS_COLUMNS),
        depth=_DEEP if weights.shape[-1] >= _DEEP else _SHALLOW,
    )


def _side(plan: Plan) -> int:
    step, abilities = plan.step, plan.abilities
    return abilities.tuned_sides.get(shape_class(step, abilities)) or sides(step, abilities)[0]


def _method(step: Step, abilities: Abilities) -> str:
    """The best tiled kernel. F32 weights, such as a router's, were kept so for their precision."""
    dtype, (*outer, depth) = _weights(step).dtype, distinct_rows(step.inputs[0]).shape
    rounded_bytes = math.prod(outer) * f16.nbytes(depth + 2 * STRIP)
    fits = rounded_bytes <= abilities.max_buffer * 3 // 4  # Padding may outgrow very short rows.
    if abilities.matrix_shape and dtype is not f32 and fits:
        return "f16"
    return "int8" if abilities.integer_dot and dtype.block > 1 else "f32"


def _shader(step: Step, abilities: Abilities) -> str:
    return f"{'experts' if step.tables else 'matmul'}_{_method(step, abilities)}"


def _kernel(plan: Plan, side: int, a: View, *weights: View) -> Kernel:
    abilities, method = plan.abilities, _method(plan.step, plan.abilities)
    tile, constants = _TILES[method][side], {}
    if method == "f16":
        assert abilities.matrix_shape
        constants = dict(zip("MNK", abilities.matrix_shape, strict=True))
        # The squarest grid of subgroups loads the fewest matrices.
        square = power_of_two(math.isqrt(tile.threads // abilities.subgroup_size - 1) + 1)
        constants["SUBGROUPS_ACROSS"] = min(square, side // constants["N"])
    return Kernel.of(
        _shader(plan.step, abilities),
        TYPE=type_id(weights[0]),
        WIDE=method == "int8" or wide(a, *weights),
        PACKED=packed(*weights),
        TILE=side,
        THREADS=tile.threads,
        STEP_STRIPS=tile.step_strips,
        **constants,
    )


def _activations(plan: Plan, a: View) -> _Operands:
    """Plans the rounding that the step's kernel needs of them, and sets the plan's precision."""
    method = _method(plan.step, plan.abilities)
    if method == "int8":
        int8 = plan.quantized(a)
        return lambda some, part: int8.cut(0, some).cut(-1, part).arguments

    rounded = _rounded_to_f16(plan, a) if method == "f16" else None

    def operands(some: range, part: range) -> dict[str, Argument]:
        views = {"a": cut(a, -1, part)}
        if rounded:
            octets, views["spoiled_rows"] = rounded
            views["octets"] = cut(octets, -1, range(part.start, _whole_strips(part.stop)))
        return {name: cut(view, 0, some) for name, view in views.items()}

    return operands


def _rounded_to_f16(plan: Plan, a: View) -> tuple[View, View]:
    """The rows as f16, and a mark for each that says whether f16 cannot hold it."""
    plan.precision = Precision("f16")
    if plan.f16_input:
        return plan.f16_input
    *outer, depth = shape = distinct_rows(a).shape
    octets, marks = plan.scratch_rows(a, f16, _whole_strips(depth)), plan.scratch_rows(a, i32, 1)
    plan.add(
        Kernel.of("to_f16", THREADS=_ROUNDING_THREADS),
        math.prod(outer),
        (depth + _ROUNDING_THREADS) * ELEMENT_WORK,
        x=a,
        octets=octets,
        spoiled_rows=marks,
        shape=shape,
    )
    plan.f16_input = octets, marks
    return plan.f16_input


def _whole_strips(depth: int) -> int:
    return depth + -depth % STRIP


def _terms(out: View, part: range) -> dict[str, Argument]:
    return {"result": out, "shape": out.shape, "depth": len(part), "continued": part.start > 0}


def _work(side: int, part: range) -> int:
    return side * side * (len(part) + ELEMENT_WORK)


def _weights(step: Step) -> View:
    return step.tables[0][0] if step.tables else step.inputs[1]


def _expert_count(step: Step) -> int:
    return sum(segment.shape[0] for segment in step.tables[0])


def _rows(step: Step) -> int:
    """The rows that one matrix of weights meets, on average."""
    if step.tables:
        return ceil_div(math.prod(step.inputs[1].shape), max(1, _expert_count(step)))
    return step.outputs[0].shape[-2]
