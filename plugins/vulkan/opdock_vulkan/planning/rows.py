"""The ops with one workgroup for each row, or for each span of one."""

import math

from opdock import ops
from opdock.backend import View
from opdock.dtypes import f32, i32
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    Argument,
    Kernel,
    Plan,
    UnsupportedError,
    ceil_div,
    cut,
    pieces,
)

LONGEST_ROW = 1 << 22
_FEW_THREADS, _MANY_THREADS = 32, 256


def reduce(plan: Plan) -> None:
    (x,), (out,) = plan.step.inputs, plan.step.outputs
    maximum = plan.step.attrs["kind"] == "max"
    for part in pieces(x.shape[-1], LONGEST_ROW):
        _rows(plan, "reduce", {"MAXIMUM": maximum}, cut(x, -1, part), out, continued=part.start > 0)


def norm(plan: Plan) -> None:
    (x, *vectors), (out,) = plan.step.inputs, plan.step.outputs
    constants = {"CENTRED": plan.step.op is ops.layer_norm}
    named = dict(zip(("weight", "bias"), vectors, strict=False))
    _rows(plan, "norm", constants, x, out, eps=float(plan.step.attrs["eps"]), **named)


def softmax(plan: Plan) -> None:
    _rows(plan, "softmax", {}, *plan.step.inputs, *plan.step.outputs)


def top_k(plan: Plan) -> None:
    """Sorts each span of a row, and then merges the lists in pairs until one is left."""
    (x,), k = plan.step.inputs, plan.step.attrs["k"]
    *outer, width = x.shape
    span = _FEW_THREADS if width <= _FEW_THREADS else _MANY_THREADS

    def entries(span: int) -> int:
        return int(width // span * min(k, span) + min(k, width % span))

    # The passes write these in turn, and the last writes the outputs.
    spaces = [
        [plan.scratch(dtype, *outer, entries(size)) for dtype in (f32, i32)]
        for size in (span, 2 * span)
        if size < width
    ]

    def lists(span: int) -> dict[str, View]:
        views = plan.step.outputs if span >= width else spaces[0]
        values, indices = (cut(view, -1, range(entries(span))) for view in views)
        spaces.reverse()
        return {"values": values, "indices": indices}

    groups, new = math.prod(outer) * ceil_div(width, span), lists(span)
    kernel = Kernel.of("top_k_sort", THREADS=span)
    plan.add(kernel, groups, span * (span + ELEMENT_WORK), x=x, shape=x.shape, k=k, **new)
    while span < width:
        old, new = {f"old_{name}": view for name, view in new.items()}, lists(2 * span)
        shape = (*outer, entries(span))
        plan.each(Kernel.of("top_k_merge"), shape, span.bit_length(), k=k, span=span, **old, **new)
        span *= 2


def _rows(
    plan: Plan, name: str, constants: dict[str, bool], x: View, out: View, /, **more: Argument
) -> None:
    *outer, width = x.shape
    if width > LONGEST_ROW:
        raise UnsupportedError(f"its kernel takes rows of up to {LONGEST_ROW:,} elements")
    few = max(_FEW_THREADS, plan.abilities.subgroup_size)
    threads = few if width <= _MANY_THREADS else _MANY_THREADS
    kernel, work = Kernel.of(name, THREADS=threads, **constants), (width + threads) * ELEMENT_WORK
    plan.add(kernel, math.prod(outer), work, x=x, result=out, shape=x.shape, **more)
