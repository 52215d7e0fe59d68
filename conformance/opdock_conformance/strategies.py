"""How each op's cases are drawn. A subject is an op with one of its kinds or types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import FLOATS, f32, i32
from opdock_conformance import values
from opdock_conformance.attention import attention
from opdock_conformance.cases import Case, Operand, Operands
from opdock_conformance.drawing import ELEMENTS, Drawer, volume
from opdock_conformance.values import BLOCK_TYPES, Shape

WEIGHT_TYPES = (*FLOATS, *BLOCK_TYPES)


@dataclass(frozen=True)
class Subject:
    op: ops.Op
    build: Callable[..., Case]
    variant: tuple[Any, ...]
    share: float
    """Of the profile's number of cases."""

    def __str__(self) -> str:
        return " ".join(map(str, (self.op, *self.variant)))

    def cases(self) -> st.SearchStrategy[Case]:
        return st.composite(lambda draw: self.build(Drawer(draw), *self.variant))()


def copy(d: Drawer, source: DType, target: DType) -> Case:
    shape = d.shape(block=source.block)
    if source in FLOATS and d.chance(2):
        x = d.operand(values.special(d.rng(), d.values(shape, source)), source)
    else:
        x = d.any_operand(shape, source)
    return Case(ops.copy, {"x": x}, (d.output(shape, target),))


def _ids(d: Drawer, count: int, rows: int, *, distinct: bool) -> Operand:
    rng = d.rng()
    ids = (
        rng.permutation(max(rows, count))[:count]
        if distinct
        else rng.integers(rows or 1, size=count)
    )
    if d.chance(2):
        outside = rng.choice([-1, rows, rows + 1, -rows - 1, 2**31 - 1, -(2**31)], count)
        ids = np.where(rng.random(count) < 0.3, outside, ids)
    return d.operand(ids, i32, repeats=not distinct)


def gather_rows(d: Drawer, dtype: DType) -> Case:
    rows, *row = d.shape(d.integer(2, 3), block=dtype.block)
    weight, flavour = d.chance(2), d.flavour()
    table = tuple(
        d.any_operand((cut.stop - cut.start, *row), dtype, flavour, weight=weight)
        for cut in d.segments(rows)
    )
    count = d.extent(ELEMENTS // volume(row))
    operands: Operands = {"table": table, "ids": _ids(d, count, rows, distinct=False)}
    return Case(ops.gather_rows, operands, (d.output((count, *row), i32 if dtype is i32 else f32),))


def scatter_rows(d: Drawer, dtype: DType) -> Case:
    rows, *row = d.shape(d.integer(2, 3))
    before, source = d.values((rows, *row), dtype, "normal"), i32 if dtype is i32 else f32
    table = tuple(d.operand(before[cut], dtype, repeats=False) for cut in d.segments(rows))
    count = d.extent(rows + 2)
    ids, new = _ids(d, count, rows, distinct=True), d.values((count, *row), source)
    if source is f32 and d.chance(3):
        new = values.special(d.rng(), new)
    return Case(ops.scatter_rows, {"table": table, "ids": ids, "rows": d.operand(new, source)}, ())


def _maybe_masked(d: Drawer, x: Array) -> Array:
    return values.masked(d.rng(), x) if d.chance(2) else x


def unary(d: Drawer, kind: str) -> Case:
    data = d.values(d.shape())
    if kind in ("sqrt", "rsqrt", "log"):
        data = abs(data)
    x = d.operand(_maybe_masked(d, data) if kind == "exp" else data)
    return Case(ops.unary, {"x": x}, (d.output(data.shape, f32, x),), {"kind": kind})


def _broadcasts_to(d: Drawer, shape: Shape) -> Shape:
    if not d.chance(2):
        return shape
    return tuple(1 if d.chance(2) else n for n in shape[d.integer(0, len(shape) - 1) :])


def binary(d: Drawer, kind: str, dtype: DType) -> Case:
    shape = d.shape()
    shapes = (shape, _broadcasts_to(d, shape))[:: d.pick([1, -1])]
    exact = kind != "div" and d.chance(4)
    first, second = (d.values(each, dtype, "integers" if exact else None) for each in shapes)
    if kind == "div":
        second = np.where(second == 0, 1, second)
    elif dtype is f32 and kind != "mul":
        first = _maybe_masked(d, first)
    a, b = d.operand(first, dtype), d.operand(second, dtype)
    if (
        a.layout.shape == b.layout.shape
        and np.isfinite(first).all()
        and first.all()
        and d.chance(8)
    ):
        b = a
    out = d.output(shape, i32 if kind in ops.binary.comparisons else dtype, a, b)
    return Case(ops.binary, {"a": a, "b": b}, (out,), {"kind": kind}, exact=exact)


def where(d: Drawer, dtype: DType) -> Case:
    shape = d.shape()
    condition = d.operand(d.values(shape, i32) * d.rng().integers(2, size=shape), i32)
    choices = [d.values(_broadcasts_to(d, shape), dtype) for _ in "ab"]
    if dtype is f32 and d.chance(2):
        choices = [values.special(d.rng(), x) for x in choices]
    a, b = (d.operand(x, dtype) for x in choices)
    out = d.output(shape, dtype, condition, a, b)
    return Case(ops.where, {"condition": condition, "a": a, "b": b}, (out,))


def reduce(d: Drawer, kind: str) -> Case:
    shape, exact = d.shape(), d.chance(3)
    data = d.values(shape, f32, "integers" if exact else None)
    x = d.operand(_maybe_masked(d, data) if kind == "max" else data)
    return Case(ops.reduce, {"x": x}, (d.output((*shape[:-1], 1)),), {"kind": kind}, exact=exact)


def matmul(d: Drawer, dtype: DType) -> Case:
    batch = tuple(d.extent(4) for _ in range(d.pick([0, 0, 0, 1, 2])))
    room = 4 * ELEMENTS // volume(batch)
    k = d.extent(2100 // dtype.block) * dtype.block
    n = d.extent(room // max(k, 1))
    m = d.extent(min(300, room // max(k, n, 1)))
    exact = d.chance(2)
    if exact and dtype.block > 1:
        a = d.operand(values.int8_exact(d.rng(), (*batch, m, k)), repeats=False)
    else:
        a = d.any_operand((*batch, m, k), f32, "integers" if exact else None)
    b_shape = (*(_broadcasts_to(d, batch) if batch else ()), n, k)
    b = d.any_operand(b_shape, dtype, "integers" if exact else None, weight=d.chance(2))
    return Case(ops.matmul, {"a": a, "b": b}, (d.output((*batch, m, n)),), exact=exact)


def top_k(d: Drawer) -> Case:
    *outer, width = shape = d.shape()
    k, data = min(width, d.extent(width)), _maybe_masked(d, d.values(shape))
    if d.chance(6):
        data = np.where(d.rng().random(shape) < 0.2, np.nan, data)
    outputs = d.output((*outer, k)), d.output((*outer, k), i32)
    return Case(ops.top_k, {"x": d.operand(data)}, outputs, {"k": k})


def rms_norm(d: Drawer) -> Case:
    shape = d.shape()
    x, weight = d.any_operand(shape, f32), d.any_operand(shape[-1:], f32, weight=d.chance(2))
    attrs = {"eps": d.pick([1e-5, 1e-6, 1e-12, 0.5])}
    return Case(ops.rms_norm, {"x": x, "weight": weight}, (d.output(shape, f32, x),), attrs)


def softmax(d: Drawer) -> Case:
    shape = d.shape()
    x = d.operand(_maybe_masked(d, d.values(shape)))
    return Case(ops.softmax, {"x": x}, (d.output(shape, f32, x),))


def glu(d: Drawer, kind: str) -> Case:
    shape = d.shape()
    gate, up = d.any_operand(shape, f32), d.any_operand(shape, f32)
    return Case(
        ops.glu, {"gate": gate, "up": up}, (d.output(shape, f32, gate, up),), {"kind": kind}
    )


def rope(d: Drawer, pairs: str) -> Case:
    tokens, _, width = shape = d.shape(3)
    turned = (tokens, d.integer(0, width // 2) if d.chance(2) else width // 2)
    if exact := d.chance(3):
        cos, sin = (d.values(turned, f32, "integers") for _ in "cs")
    else:
        angles = d.rng().uniform(-np.pi, np.pi, turned)
        cos, sin = np.cos(angles), np.sin(angles)
    x = d.any_operand(shape, f32, "integers" if exact else None)
    operands = {"x": x, "cos": d.operand(cos), "sin": d.operand(sin)}
    return Case(ops.rope, operands, (d.output(shape, f32, x),), {"pairs": pairs}, exact=exact)


def _subjects(build: Callable[..., Case], share: float, *variants: Any) -> list[Subject]:
    op = ops.named(build.__name__)
    each = [variant if isinstance(variant, tuple) else (variant,) for variant in variants]
    return [Subject(op, build, variant, share) for variant in each or [()]]


_CASTS = [(i32, i32), (i32, f32), *((a, b) for a in WEIGHT_TYPES for b in FLOATS)]
_BINARY = [(k, t) for k in ops.binary.kinds for t in (f32, i32) if (k, t) != ("div", i32)]

SUBJECTS = (
    *_subjects(copy, 0.4, *_CASTS),
    *_subjects(gather_rows, 0.6, *WEIGHT_TYPES, i32),
    *_subjects(scatter_rows, 0.6, *FLOATS, i32),
    *_subjects(unary, 0.5, *ops.unary.kinds),
    *_subjects(binary, 0.4, *_BINARY),
    *_subjects(where, 0.6, f32, i32),
    *_subjects(reduce, 1, *ops.reduce.kinds),
    *_subjects(matmul, 2, *WEIGHT_TYPES),
    *_subjects(top_k, 1.5),
    *_subjects(rms_norm, 1.5),
    *_subjects(softmax, 1.5),
    *_subjects(glu, 0.5, *ops.glu.kinds),
    *_subjects(rope, 1.2, *ops.rope.pairings),
    *_subjects(attention, 1.5, *FLOATS),
)
