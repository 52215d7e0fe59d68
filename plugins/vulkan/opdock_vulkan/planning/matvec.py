"""The matmuls of few rows, as in decoding. One dispatch may do several of the same operand."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opdock import DType
from opdock.backend import Projection, Step, View
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    STRIP,
    Address,
    Argument,
    Kernel,
    Plan,
    Table,
    ceil_div,
    cut,
    packed,
    pieces,
    power_of_two,
    type_id,
    wide,
)
from opdock_vulkan.planning.tiles import PASS_DEPTH

# These must match matvec.glsl.
MOST_ROWS, MOST_TYPES = 4, 2
_THREADS, _TEAM_COLUMNS, _MOST_MEMBERS, _MOST_SHARE_STRIPS = 64, 4, 4, 4

_FEWEST_LANES = 16
_BUSY_BYTES = 4 << 20
"""The weights to have in flight: about what the fastest GPUs read during one load's latency."""
_WEIGHT_WORK = 4
"""What decoding a weight costs, in multiply-adds, when few rows share it."""


def multiply(plan: Plan, members: Sequence[Projection]) -> None:
    """Plan matmuls of one operand. They must be of one `kind`, and of at most MOST_TYPES types."""
    first = members[0].matmul
    types = sorted({weights(x.matmul)[0].dtype for x in members}, key=lambda dtype: dtype.id)
    integer = _is_integer(types[0], plan.abilities)
    a = first.inputs[0]
    int8 = plan.quantized(a).map(lambda view: _with_rows(first, view)) if integer else None
    a = _with_rows(first, a)
    *batch, rows, depth = (1,) * (4 - len(a.shape)) + a.shape

    own_rows = min(power_of_two(rows), MOST_ROWS)
    row_tiles = ceil_div(rows, own_rows)
    columns = [member.matmul.outputs[0].shape[-1] for member in members]
    shares = [_share_strips(dtype) if integer else 1 for dtype in types]
    lanes = _lanes(math.prod(batch) * sum(columns), depth, types[0], shares[0] * STRIP)
    tile_columns = _THREADS // lanes * _TEAM_COLUMNS
    *starts, tiles = itertools.accumulate((ceil_div(n, tile_columns) for n in columns), initial=0)
    grid = *batch, tiles, row_tiles

    for part in pieces(depth, PASS_DEPTH):
        segments = [[cut(x, -1, part) for x in weights(member.matmul)] for member in members]
        views = [*itertools.chain(*segments)]
        ids = {view.dtype: type_id(view) for view in views}
        constants = {"TYPE": ids[types[0]], "OTHER_TYPE": ids[types[-1]], "PACKED": packed(*views)}
        operands: dict[str, Argument] = {"ids": first.inputs[1]} if first.tables else {}
        if int8:
            constants |= {"SHARE_STRIPS": shares[0], "OTHER_SHARE_STRIPS": shares[-1]}
            operands |= int8.cut(-1, part).arguments
        else:
            constants["WIDE"] = wide(x := cut(a, -1, part), *views)
            operands["a"] = Address(x)
        name = "matvec_int8" if int8 else "matvec_f32"
        plan.add(
            Kernel.of(name, **constants, ROWS=own_rows, LANES=lanes, EXPERTS=bool(first.tables)),
            math.prod(grid),
            tile_columns * (max(own_rows, _WEIGHT_WORK) * len(part) + own_rows * ELEMENT_WORK),
            **operands,
            grid=grid,
            first_tiles=(*starts, *[tiles] * (_MOST_MEMBERS - len(starts))),
            rows=rows,
            depth=len(part),
            continued=part.start > 0,
            members=[
                _member(member, own, own[0].dtype is not types[0], last=part.stop == depth)
                for member, own in zip(members, segments, strict=True)
            ],
        )


def weights(step: Step) -> tuple[View, ...]:
    return step.tables[0] if step.tables else step.inputs[1:]


def kind(step: Step, abilities: Abilities) -> Hashable:
    """What the matmuls of one dispatch have in common: their arithmetic, and their alignment."""
    view = weights(step)[0]
    unaligned = view.dtype.block > 1 and view.dtype.block_bytes % 16 != 0 and not view.packing
    return _is_integer(view.dtype, abilities), unaligned


def _is_integer(dtype: DType, abilities: Abilities) -> bool:
    return abilities.integer_dot and dtype.block > 1


def _share_strips(dtype: DType) -> int:
    return min(dtype.block // STRIP, _MOST_SHARE_STRIPS)


def _lanes(columns: int, depth: int, dtype: DType, share: int) -> int:
    """The fewest that keep the memory busy, since a lane's setup pays off over several turns."""
    busy = ceil_div(_BUSY_BYTES * dtype.block, columns * share * dtype.block_bytes)
    return min(max(power_of_two(min(busy, depth // share)), _FEWEST_LANES), _THREADS)


def _member(
    member: Projection, segments: Sequence[View], other_type: bool, *, last: bool
) -> dict[str, Argument]:
    step, (out,) = member.matmul, member.matmul.outputs
    fields: dict[str, Argument] = {
        "result": Address(_with_rows(step, out), written=True),
        "columns": out.shape[-1],
        "has_other_type": other_type,
    }
    if step.tables:
        fields["experts"] = Table(tuple(segments))
    else:
        fields["weights"] = Address(segments[0])
    if member.bias and last:
        fields["bias"] = Address(_with_rows(step, member.bias.inputs[1]))
        fields["biased"] = Address(_with_rows(step, member.bias.outputs[0]), written=True)
        fields["has_bias"] = True
    return fields


def _with_rows(step: Step, view: View) -> View:
    """With experts, each slot of each token is a matrix of one row."""
    if not step.tables:
        return view
    (*outer, size), (*strides, stride) = view.shape, view.strides
    return replace(view, shape=(*outer, 1, size), strides=(*strides, 0, stride))
