"""Cases of the primitives."""

import numpy as np

from opdock import DType, ops
from opdock.dtypes import CACHE_TYPES, FLOATS, f32, i32
from opdock_conformance import values
from opdock_conformance.calls import Call, Operands
from opdock_conformance.drawing import Drawer, volume
from opdock_conformance.strategies.base import (
    WEIGHT_TYPES,
    activations,
    maybe_masked,
    row_ids,
    strategy,
)
from opdock_conformance.values import OTHER_BLOCKS, SIMPLE_BLOCKS, Shape

_CASTS = [
    *((i32, target) for target in (i32, f32)),
    *((source, target) for source in (*FLOATS, *SIMPLE_BLOCKS) for target in FLOATS),
    *((source, f32) for source in OTHER_BLOCKS),
]
_BINARY = [(k, t) for k in ops.binary.kinds for t in (f32, i32) if (k, t) != ("div", i32)]


@strategy(ops.copy, 0.3, _CASTS)
def copy(d: Drawer, source: DType, target: DType) -> Call:
    shape = d.shape(block=source.block)
    if source in FLOATS and d.chance(2):
        x = d.operand(values.special(d.rng(), d.values(shape, source)), source)
    else:
        x = d.any_operand(shape, source)
    return Call(ops.copy, {"x": x}, (d.output(shape, target),))


@strategy(ops.gather_rows, 0.6, (*WEIGHT_TYPES, i32))
def gather_rows(d: Drawer, dtype: DType) -> Call:
    rows, *row = d.shape(d.integer(2, 3), block=dtype.block)
    weight, flavour = d.weight(), d.flavour()
    table = tuple(
        d.any_operand((cut.stop - cut.start, *row), dtype, flavour, weight=weight)
        for cut in d.segments(rows)
    )
    count = d.axis(d.room // volume(row))
    operands: Operands = {"table": table, "ids": row_ids(d, (count,), rows)}
    return Call(ops.gather_rows, operands, (d.output((count, *row), i32 if dtype is i32 else f32),))


@strategy(ops.scatter_rows, 0.6, (*CACHE_TYPES, i32))
def scatter_rows(d: Drawer, dtype: DType) -> Call:
    rows, *row = d.shape(d.integer(2, 3), dtype.block)
    before, source = d.values((rows, *row), dtype, "normal"), i32 if dtype is i32 else f32
    table = tuple(d.operand(before[cut], dtype, repeats=False) for cut in d.segments(rows))
    count = d.pick([rows, d.axis(rows + 2)])
    ids, new = row_ids(d, (count,), rows, distinct=True), d.values((count, *row), source)
    exact = dtype.block > 1 and d.chance(2)
    if dtype.block > 1:
        new = values.in_range(new, dtype)
        new = dtype.decode(dtype.encode(new)) if exact else new
    elif source is f32 and d.chance(3):
        new = values.special(d.rng(), new)
    given = d.operand(new, source, repeats=not exact)
    return Call(ops.scatter_rows, {"table": table, "ids": ids, "rows": given}, (), exact=exact)


@strategy(ops.unary, 0.5, ops.unary.kinds, batched=("x",))
def unary(d: Drawer, kind: str) -> Call:
    data = d.values(d.shape())
    if kind in ("sqrt", "rsqrt", "log"):
        data = abs(data)
    x = d.operand(maybe_masked(d, data) if kind == "exp" else data)
    return Call(ops.unary, {"x": x}, (d.output(data.shape, f32, x),), {"kind": kind})


def _broadcasts_to(d: Drawer, shape: Shape) -> Shape:
    if not d.chance(2):
        return shape
    return tuple(1 if d.chance(2) else n for n in shape[d.integer(0, len(shape) - 1) :])


@strategy(ops.binary, 0.4, _BINARY)
def binary(d: Drawer, kind: str, dtype: DType) -> Call:
    shape = d.shape()
    shapes = (shape, _broadcasts_to(d, shape))[:: d.pick([1, -1])]
    exact = kind != "div" and d.chance(4)
    flavour = "integers" if exact else d.pick([None, None, "one sign"])
    first, second = (d.values(each, dtype, flavour) for each in shapes)
    if kind == "div":
        second = np.where(second == 0, 1, second)
    elif dtype is f32 and kind != "mul":
        first = maybe_masked(d, first)
    a, b = d.operand(first, dtype), d.operand(second, dtype)
    if (
        a.layout.shape == b.layout.shape
        and np.isfinite(first).all()
        and first.all()
        and d.chance(8)
    ):
        b = a
    out = d.output(shape, i32 if kind in ops.binary.comparisons else dtype, a, b)
    return Call(ops.binary, {"a": a, "b": b}, (out,), {"kind": kind}, exact=exact)


@strategy(ops.where, 0.6, (f32, i32))
def where(d: Drawer, dtype: DType) -> Call:
    shape = d.shape()
    condition = d.operand(d.values(shape, i32) * d.rng().integers(2, size=shape), i32)
    choices = [d.values(_broadcasts_to(d, shape), dtype) for _ in "ab"]
    if dtype is f32 and d.chance(2):
        choices = [values.special(d.rng(), x) for x in choices]
    a, b = (d.operand(x, dtype) for x in choices)
    out = d.output(shape, dtype, condition, a, b)
    return Call(ops.where, {"condition": condition, "a": a, "b": b}, (out,))


@strategy(ops.reduce, 1, ops.reduce.kinds, batched=("x",))
def reduce(d: Drawer, kind: str) -> Call:
    shape, exact = d.shape(), d.chance(3)
    data = d.values(shape, f32, "integers" if exact else None)
    x = d.operand(maybe_masked(d, data) if kind == "max" else data)
    return Call(ops.reduce, {"x": x}, (d.output((*shape[:-1], 1)),), {"kind": kind}, exact=exact)


@strategy(ops.matmul, 2, WEIGHT_TYPES, batched=("a",))
def matmul(d: Drawer, dtype: DType) -> Call:
    batch = tuple(d.axis(4) for _ in range(d.pick([0, 0, 0, 1, 2])))
    room = 4 * d.room * (2 if dtype.block > 32 else 1) // volume(batch)
    if not d.thin and not batch and d.chance(5):  # Large and odd, as a vocabulary is.
        n = d.integer(1, 2100)
        k = d.axis(room // n, dtype.block)
    elif d.chance(2):
        n = d.axis(room // dtype.block)
        k = d.axis(room // max(n, 1), dtype.block)
    else:
        k = d.axis(room, dtype.block)
        n = d.axis(room // max(k, 1))
    single = not d.chance(2) if d.real else d.chance(6)
    m = 1 if single else d.axis(min(600, room // max(k, n, 1)))
    a, flavour, exactness = activations(d, (*batch, m, k), dtype)
    b_shape = (*(_broadcasts_to(d, batch) if batch else ()), n, k)
    b = d.any_operand(b_shape, dtype, flavour, weight=d.weight())
    return Call(ops.matmul, {"a": a, "b": b}, (d.output((*batch, m, n)),), {}, *exactness)


@strategy(ops.top_k, 1.5)
def top_k(d: Drawer) -> Call:
    *outer, width = shape = d.shape()
    k, data = min(width, d.extent(width)), maybe_masked(d, d.values(shape))
    if d.chance(6):
        data = np.where(d.rng().random(shape) < 0.2, np.nan, data)
    outputs = d.output((*outer, k)), d.output((*outer, k), i32)
    return Call(ops.top_k, {"x": d.operand(data)}, outputs, {"k": k})
