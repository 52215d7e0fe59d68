"""The ops with one thread for each element."""

import math

from opdock.dtypes import i32
from opdock_vulkan.planning.dispatch import (
    Kernel,
    Plan,
    Table,
    distinct_rows,
    packed,
    type_id,
    with_heads,
)

# In the order of functions.glsl and binary.comp.
_FUNCTIONS = (
    *("neg", "abs", "relu", "sqrt", "rsqrt", "exp", "log", "tanh"),
    *("sigmoid", "silu", "gelu", "softplus", "erf"),
)
_OPERATORS = ("add", "sub", "mul", "div", "max", "min", "eq", "lt", "le")


def copy(plan: Plan) -> None:
    (x,), (out,) = plan.step.inputs, plan.step.outputs
    kernel = Kernel.of("copy", FROM=type_id(x), TO=type_id(out))
    plan.each(kernel, out.shape, source=x, result=out)


def quantize_first(plan: Plan) -> None:
    """Start a matmul's plan by rounding its activations, if it reads them as int8."""
    if int8 := plan.int8_input:
        x, later = distinct_rows(plan.step.inputs[0]), plan.dispatches
        plan.dispatches = []
        plan.each(Kernel.of("quantize", QUANTIZES=True), x.shape, x=x, **int8.arguments)
        plan.dispatches += later


def gather_rows(plan: Plan) -> None:
    (segments,), (ids,), out = plan.step.tables, plan.step.inputs, with_heads(*plan.step.outputs)
    kernel = Kernel.of("gather_rows", TYPE=type_id(segments[0]), PACKED=packed(*segments))
    plan.each(kernel, out.shape, table=Table(tuple(map(with_heads, segments))), ids=ids, result=out)


def scatter_rows(plan: Plan) -> None:
    (segments,), (ids, rows) = plan.step.tables, plan.step.inputs
    table, rows = Table(tuple(map(with_heads, segments)), written=True), with_heads(rows)
    block = segments[0].dtype.block
    kernel = Kernel.of("scatter_rows", TYPE=type_id(segments[0]))
    shape = *rows.shape[:2], rows.shape[2] // block
    plan.each(kernel, shape, block, table=table, ids=ids, rows=rows)


def unary(plan: Plan) -> None:
    (x,), (out,) = plan.step.inputs, plan.step.outputs
    kernel = Kernel.of("unary", KIND=_FUNCTIONS.index(plan.step.attrs["kind"]))
    plan.each(kernel, out.shape, x=x, result=out)


def glu(plan: Plan) -> None:
    (gate, up), (out,) = plan.step.inputs, plan.step.outputs
    int8 = plan.take_int8_output(math.prod(out.shape))
    kernel = Kernel.of("glu", KIND=_FUNCTIONS.index(plan.step.attrs["kind"]), QUANTIZES=bool(int8))
    plan.each(kernel, out.shape, gate=gate, up=up, result=out, **(int8.arguments if int8 else {}))


def binary(plan: Plan) -> None:
    (a, b), (out,) = plan.step.inputs, plan.step.outputs
    kind = _OPERATORS.index(plan.step.attrs["kind"])
    kernel = Kernel.of("binary", KIND=kind, INTEGER=a.dtype is i32)
    plan.each(kernel, out.shape, a=a, b=b, result=out)


def where(plan: Plan) -> None:
    (condition, a, b), (out,) = plan.step.inputs, plan.step.outputs
    plan.each(Kernel.of("where"), out.shape, condition=condition, a=a, b=b, result=out)


def rope(plan: Plan) -> None:
    (x, cos, sin), (out,) = plan.step.inputs, plan.step.outputs
    (tokens, heads, width), pairs = x.shape, cos.shape[1]
    kernel = Kernel.of("rope", ADJACENT=plan.step.attrs["pairs"] == "adjacent")
    shape = tokens, heads, width - pairs
    plan.each(kernel, shape, 2, x=x, cosines=cos, sines=sin, result=out, pairs=pairs)
