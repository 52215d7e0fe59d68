"""The ops with one workgroup for each row, or for each span of one."""

import math

from opdock import ops
from opdock.backend import Step, View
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
    wide,
)

LONGEST_ROW = 1 << 22
_FEW_THREADS, _MANY_THREADS = 32, 256
_MOST_SIFTED, _SIFTED_ELEMENTS = 128, 16
"""The largest `k` for which a thread of `top_k` takes several elements, and how many it takes."""
_SHORT_LISTS, _LONG_LISTS = 128, 8
"""How many lists `top_k` merges at once, up to that `k` and past it."""


def reduce(plan: Plan) -> None:
    (x,), (out,) = plan.step.inputs, plan.step.outputs
    maximum = plan.step.attrs["kind"] == "max"
    for part in pieces(x.shape[-1], LONGEST_ROW):
        _rows(plan, "reduce", {"MAXIMUM": maximum}, cut(x, -1, part), out, continued=part.start > 0)


def norm(plan: Plan, residual: Step | None = None) -> None:
    """`residual` is an `add` that makes the norm's operand, to be done in the same dispatch."""
    (x, *vectors), (out,) = plan.step.inputs, plan.step.outputs
    named = dict(zip(("weight", "bias"), vectors, strict=False))
    if residual:
        named["sum"], (x, named["addend"]) = x, residual.inputs
    int8 = plan.take_int8_output(x.shape[-1])
    constants = {
        "CENTRED": plan.step.op is ops.layer_norm,
        "ADDS": bool(residual),
        "WIDE": wide(x, out, *named.values()),
        "QUANTIZES": bool(int8),
    }
    operands = named | (int8.arguments if int8 else {})
    _rows(plan, "norm", constants, x, out, eps=float(plan.step.attrs["eps"]), **operands)


def softmax(plan: Plan) -> None:
    _rows(plan, "softmax", {}, *plan.step.inputs, *plan.step.outputs)


def top_k(plan: Plan) -> None:
    """Makes a sorted list for each span of a row, and then merges lists until one is left."""
    (x,), k = plan.step.inputs, plan.step.attrs["k"]
    *outer, width = x.shape
    threads = _FEW_THREADS if width <= _FEW_THREADS else _MANY_THREADS
    own = _SIFTED_ELEMENTS if k <= _MOST_SIFTED and width > threads else 1
    span, capacity = own * threads, max(threads, own * min(threads, _MOST_SIFTED))

    def lists(span: int) -> dict[str, View]:
        entries = width // span * min(k, span) + min(k, width % span)
        scratch = (plan.scratch(dtype, *outer, entries) for dtype in (f32, i32))
        values, indices = plan.step.outputs if span >= width else scratch
        return {"values": values, "indices": indices}

    groups, new = math.prod(outer) * ceil_div(width, span), lists(span)
    kernel = Kernel.of("top_k_select", THREADS=threads, OWN=own, CAPACITY=capacity)
    work = span * ELEMENT_WORK + threads**2 + min(span, k * own) ** 2
    plan.add(kernel, groups, work, x=x, shape=x.shape, k=k, **new)
    fan_in = _SHORT_LISTS if k <= _MOST_SIFTED else _LONG_LISTS
    while span < width:
        old, new = {f"old_{name}": view for name, view in new.items()}, lists(fan_in * span)
        size, shape = min(k, span), old["old_values"].shape
        probes = min(fan_in, ceil_div(width, span)) * size.bit_length()
        sizes = {"k": k, "fan_in": fan_in, "size": size, "new_size": min(k, fan_in * span)}
        plan.each(Kernel.of("top_k_merge"), shape, probes, **sizes, **old, **new)
        span *= fan_in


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
