"""Cases of the primitives."""

from dataclasses import replace

import numpy as np

from opdock import DType, ops
from opdock.dtypes import CACHE_TYPES, FLOATS, f32, i32
from opdock_conformance import values
from opdock_conformance.calls import Call
from opdock_conformance.combinations.dimensions import layout_of
from opdock_conformance.combinations.filling import Filler, segmented
from opdock_conformance.combinations.signatures import (
    HEADS,
    PAST_THE_GRID,
    TOKENS,
    WIDTH,
    Axis,
    Choice,
    Signature,
    Slot,
    Variant,
    output,
    type_of,
)
from opdock_conformance.drawing import PERMUTED
from opdock_conformance.strategies.base import (
    IDS,
    MASKS,
    ORDER,
    SPECIALS,
    WEIGHT_TYPES,
    activations,
    masked,
    ordered,
    row_ids,
    special,
    strategy,
)
from opdock_conformance.values import OTHER_BLOCKS, SIMPLE_BLOCKS, Shape

ROWS = "... rows columns"
MATRIX = {"rows": TOKENS, "columns": WIDTH}

_CASTS = [
    *((i32, target) for target in (i32, f32)),
    *((source, target) for source in (*FLOATS, *SIMPLE_BLOCKS) for target in FLOATS),
    *((source, f32) for source in OTHER_BLOCKS),
]
_BINARY = [(k, t) for k in ops.binary.kinds for t in (f32, i32) if (k, t) != ("div", i32)]
_TABLE = {
    "rows": Axis((64, 256, 1024, 4096), may_be_empty=True),
    "heads": replace(HEADS, most=1100, alone=PAST_THE_GRID),
    "columns": WIDTH,
}


def _stored_as(variant: Variant) -> DType:
    return i32 if type_of(variant) is i32 else f32


def _binary_result(variant: Variant) -> DType:
    return i32 if variant[0] in ops.binary.comparisons else type_of(variant)


_COPY = Signature(
    MATRIX, {"x": Slot(ROWS, type_of, "weight"), "out": output(ROWS, lambda x: x[1])}, SPECIALS
)


@strategy(ops.copy, _COPY, 0.3, _CASTS)
def copy(f: Filler, source: DType, target: DType) -> Call:
    f.size()
    x = f.any_operand("x") if source.block > 1 else f.operand("x", special(f, f.values("x")))
    return Call(ops.copy, {"x": x}, (f.output(),))


def _row_shape(f: Filler) -> Shape:
    """A table's row is a vector or a matrix."""
    heads, columns = f.extents["heads"], f.extents["columns"]
    return (columns,) if heads == 1 and not f.d.chance(4) else (heads, columns)


_GATHER = Signature(
    _TABLE | {"ids": TOKENS},
    {
        "table": Slot("rows heads columns", type_of, "table"),
        "ids": Slot("ids", i32),
        "out": output("ids heads columns", _stored_as),
    },
    IDS | segmented("rows"),
)


@strategy(ops.gather_rows, _GATHER, 0.6, (*WEIGHT_TYPES, i32))
def gather_rows(f: Filler, dtype: DType) -> Call:
    rows, count, row = f.size()["rows"], f.extents["ids"], _row_shape(f)
    table, ids = f.any_table("table", shape=(rows, *row)), row_ids(f, (count,), rows)
    return Call(ops.gather_rows, {"table": table, "ids": ids}, (f.output("out", (count, *row)),))


_SCATTER = Signature(
    _TABLE
    | {"rows": Axis(_TABLE["rows"].real), "ids": replace(TOKENS, within="rows", may_be_empty=True)},
    {
        "table": Slot("rows heads columns", type_of, "state", repeats=False),
        "ids": Slot("ids", i32, repeats=False),
        "rows": Slot("ids heads columns", _stored_as),
    },
    IDS | SPECIALS | segmented("rows"),
)


@strategy(ops.scatter_rows, _SCATTER, 0.6, (*CACHE_TYPES, i32))
def scatter_rows(f: Filler, dtype: DType) -> Call:
    rows, count, row = f.size()["rows"], f.extents["ids"], _row_shape(f)
    table = f.table("table", f.values("table", "normal", (rows, *row)))
    ids, new = row_ids(f, (count,), rows, distinct=True), f.values("rows", shape=(count, *row))
    if exact := dtype.block > 1 and f.d.chance(2):
        new = dtype.decode(dtype.encode(values.in_range(new, dtype)))
    else:
        new = values.in_range(new, dtype) if dtype.block > 1 else special(f, new)
    given = f.operand("rows", new, whole_rows=exact)
    return Call(ops.scatter_rows, {"table": table, "ids": ids, "rows": given}, (), exact=exact)


_UNARY = Signature(MATRIX, {"x": Slot(ROWS), "out": output(ROWS, f32, "x")})


@strategy(ops.unary, _UNARY, 0.5, ops.unary.kinds, batched=("x",))
def unary(f: Filler, kind: str) -> Call:
    f.size()
    data = f.values("x")
    if kind in ("sqrt", "rsqrt", "log"):
        data = abs(data)
    elif kind == "exp" and f.d.chance(2):
        data = values.masked(f.d.rng(), data)
    return Call(ops.unary, {"x": f.operand("x", data)}, (f.output(),), {"kind": kind})


_TWO = {"a": Slot(ROWS, type_of), "b": Slot(ROWS, type_of)}


@strategy(
    ops.binary,
    Signature(MATRIX, _TWO | {"out": output(ROWS, _binary_result, "a b")}, MASKS),
    0.4,
    _BINARY,
)
def binary(f: Filler, kind: str, dtype: DType) -> Call:
    f.size()
    exact = f.exact and kind != "div"
    first, second = f.values("a"), f.values("b", f.flavour if exact else f.other_flavour())
    if kind == "div":
        second = np.where(second == 0, 1, second)
    elif dtype is f32 and kind != "mul":
        first = masked(f, first)
    a, b = f.operand("a", first), f.operand("b", second)
    out = f.output()
    if f.is_plain("b") and out is not b and np.isfinite(first).all() and first.all():
        b = a if f.d.chance(4) else b
    return Call(ops.binary, {"a": a, "b": b}, (out,), {"kind": kind}, exact=exact)


_WHERE = Signature(
    MATRIX,
    {"condition": Slot(ROWS, i32), **_TWO, "out": output(ROWS, type_of, "condition a b")},
    SPECIALS,
)


@strategy(ops.where, _WHERE, 0.6, (f32, i32))
def where(f: Filler, dtype: DType) -> Call:
    f.size()
    flags = f.values("condition") * f.d.rng().integers(2, size=f.shape("condition"))
    operands = {"condition": f.operand("condition", flags)}
    operands |= {name: f.operand(name, special(f, f.values(name))) for name in "ab"}
    return Call(ops.where, operands, (f.output(),))


_REDUCE = Signature(
    MATRIX | {"columns": replace(WIDTH, may_be_empty=True)},
    {"x": Slot(ROWS), "out": output("... rows _")},
    MASKS | ORDER,
)


@strategy(ops.reduce, _REDUCE, 1, ops.reduce.kinds, batched=("x",))
def reduce(f: Filler, kind: str) -> Call:
    f.size()
    data = ordered(f, f.values("x"))
    x = f.operand("x", masked(f, data) if kind == "max" else data)
    out = f.output("out", (*data.shape[:-1], 1))
    return Call(ops.reduce, {"x": x}, (out,), {"kind": kind}, exact=f.exact)


_MATMUL = Signature(
    {"M": TOKENS, "N": replace(WIDTH, blocked=False), "K": replace(WIDTH, may_be_empty=True)},
    {"a": Slot("... M K"), "b": Slot("... N K", type_of, "weight"), "out": output("... M N")},
    work="... M N K",
)


@strategy(ops.matmul, _MATMUL, 2, WEIGHT_TYPES, batched=("a",))
def matmul(f: Filler, dtype: DType) -> Call:
    f.size()
    a, flavour, exactness = activations(f, f.shape("a"), dtype)
    is_shared = f.levels[layout_of("b")] != PERMUTED and f.d.chance(2)  # One matrix for the batch.
    shape = f.shape("b")[-2 if is_shared else 0 :]
    b = f.any_operand("b", flavour, shape)
    return Call(ops.matmul, {"a": a, "b": b}, (f.output(),), {}, *exactness)


_TOP_K = Signature(
    MATRIX | {"k": Axis((1, 2, 8, 40), most=2100, alone=PAST_THE_GRID, within="columns")},
    {"x": Slot(ROWS), "out0": output("... rows k"), "out1": output("... rows k", i32)},
    {"the masking": Choice(("none", "some -inf", "some -inf and NaN"))} | ORDER,
    work="... rows columns k",  # A kernel may take a round for each of the k.
    effort=8,
)


@strategy(ops.top_k, _TOP_K, 1.5)
def top_k(f: Filler) -> Call:
    k = min(f.size()["k"], f.extents["columns"])
    data = masked(f, ordered(f, f.values("x")))
    if f.levels["the masking"].endswith("NaN"):
        data = np.where(f.d.rng().random(data.shape) < 0.2, np.nan, data)
    outputs = tuple(f.output(name, (*data.shape[:-1], k)) for name in ("out0", "out1"))
    return Call(ops.top_k, {"x": f.operand("x", data)}, outputs, {"k": k})
