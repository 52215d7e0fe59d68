"""Compares results with the reference, within the op's bound."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import DType, dtypes, ops
from opdock.backend import Array, Precision
from opdock_conformance.cases import ViolationError
from opdock_conformance.values import SIMPLE_BLOCKS, least_normal

RIGHT, WRONG, NOT_FINITE = ".", "x", "!"

_PICTURE_SIZE = 48, 128
_ULP = float(np.finfo(np.float32).eps)
_LARGEST = {
    dtypes.f32: (2 - 2.0**-23) * 2.0**127,
    dtypes.f16: (2 - 2.0**-10) * 2.0**15,
    dtypes.bf16: (2 - 2.0**-7) * 2.0**127,
}


@dataclass(frozen=True)
class Picture:
    """Where a result is wrong, as its rows by its last axis. A cell may stand for many values."""

    shape: tuple[int, ...]
    rows: tuple[str, ...]

    @classmethod
    def of(cls, wrong: Array, got: Array) -> "Picture":
        grid = (wrong * (2 - np.isfinite(got))).reshape(-1, wrong.shape[-1])
        for axis, most in enumerate(_PICTURE_SIZE):
            starts = np.unique(np.arange(most) * grid.shape[axis] // most)
            grid = np.maximum.reduceat(grid, starts, axis=axis)
        marks = np.array([RIGHT, WRONG, NOT_FINITE])[grid]
        return cls(wrong.shape, tuple("".join(row) for row in marks))


def tolerance(
    op: ops.Op,
    operands: Sequence[Array],
    types: Sequence[DType],
    attrs: Mapping[str, Any],
    precision: Precision,
) -> tuple[Array, ...]:
    """The op's bound for each result, with what the types of its operands add to it."""
    if op is ops.scatter_rows and types[0].block > 1:
        table, ids, rows = operands
        return op.evaluate([np.zeros_like(table), ids, _quantizing_error(rows, types[0])], attrs)
    first, *rest = op.tolerance(operands, attrs, precision)
    is_matmul = op in (ops.matmul, ops.matmul_experts)

    def effect(at: int, error: Array) -> Array:
        """How far the result can move if operand `at` is off by `error`."""
        if op is ops.attention:
            moved = [*operands[:at], operands[at] - error, *operands[at + 1 :]]
            change = abs(op.evaluate(moved, attrs)[0] - op.evaluate(operands, attrs)[0])
        else:
            sizes = [abs(x) if x.dtype.kind == "f" else x for x in operands]
            (change,) = op.evaluate([*sizes[:at], abs(error), *sizes[at + 1 :]], attrs)
        return np.where(np.isfinite(change), change, 0)

    for at, (dtype, x) in enumerate(zip(types, operands, strict=True) if op.reads_tables else ()):
        if dtype is dtypes.f16 and precision.flushes:
            if (tiny := np.where(abs(x) < least_normal(dtype), x, 0)).any():
                first = first + effect(at, tiny)
        elif dtype.block > 1 and x.size and (is_matmul or dtype not in SIMPLE_BLOCKS):
            # A scale and an offset may cancel. Neither term is much past the block's largest value.
            tops = abs(x).reshape(-1, dtype.block).max(axis=-1).repeat(dtype.block).reshape(x.shape)
            first = first + (4 + is_matmul * x.shape[-1]) * _ULP * effect(at, 3 * tops)
    return (first, *rest)


def _quantizing_error(rows: Array, dtype: DType) -> Array:
    """How far quantizing may move each value.

    That is half a step, or a whole one where q4_0 has no quant of +8, plus the scale's rounding.
    """
    top = 127 if dtype is dtypes.q8_0 else 8
    size = abs(rows).reshape(-1, dtype.block)
    step = size.max(axis=-1, keepdims=True) / top
    clipped = size > 7.5 * step if dtype is dtypes.q4_0 else False
    error = step * np.where(clipped, 1, 0.5) + top * (step * 2.0**-10 + 2.0**-24)
    return np.asarray(np.broadcast_to(error, size.shape)).reshape(rows.shape)


@dataclass(frozen=True)
class Accepted:
    """The values that pass for each element of a result: an interval, and perhaps 0 or NaN."""

    low: Array
    high: Array
    """Both ends belong to the interval. It is empty where they are NaN."""
    zero: Array
    """Where zero passes too, since a subnormal may flush."""
    nan: Array
    """Where NaN passes."""
    bound: Array
    """The bound that gave the interval, with what flushing adds to it."""

    def holds(self, got: Array) -> Array:
        inside = (self.low <= got) & (got <= self.high)
        return np.asarray(inside | (self.zero & (got == 0)) | (self.nan & np.isnan(got)))


def accepted(
    expected: Array, bound: Array, types: Sequence[DType], *, free_nans: bool = False
) -> Accepted:
    """What any value within `bound` of `expected` rounds to in the first of `types`.

    A value that is subnormal in any of them may have been flushed to zero. With `free_nans`,
    anything passes where `expected` is NaN.
    """
    dtype, tiny = _rounding_type(types), least_normal(*types)
    expected = expected.astype(np.float64, copy=False)
    nan = np.isnan(expected)
    if dtype is dtypes.i32:
        return Accepted(expected, expected, np.zeros_like(nan), nan, np.zeros(()))
    with np.errstate(all="ignore"):
        subnormal = abs(expected) < tiny + bound
        bound = np.where(subnormal & (bound > 0), bound + tiny, bound)
        # No bound excuses an overflow.
        limit = np.where(np.isfinite(_rounded(expected, dtype)), _LARGEST[dtype], np.inf)
        low = np.maximum(_rounded(expected - bound, dtype), -limit)
        high = np.minimum(_rounded(expected + bound, dtype), limit)
    saturated = np.isinf(expected) & (bound > 0)
    low[saturated & (expected > 0)] = _LARGEST[dtypes.f16]
    high[saturated & (expected < 0)] = -_LARGEST[dtypes.f16]
    if free_nans:
        low[nan], high[nan] = -np.inf, np.inf
    return Accepted(low, high, subnormal, nan, bound)


def judge(
    name: str,
    got: Array,
    expected: Array,
    bound: Array,
    types: Sequence[DType],
    *,
    free_nans: bool = False,
) -> float:
    """The worst error as a fraction of its bound.

    If `got` is not `accepted`, a `ViolationError` says where.
    """
    if np.array_equal(got, expected):
        return 0.0
    dtype, bound = _rounding_type(types), np.broadcast_to(bound, got.shape)
    expected = np.broadcast_to(expected, got.shape)
    with np.errstate(all="ignore"):
        # A finite value within its bound passes however it was rounded, which settles most.
        error = abs(got - expected.astype(np.float64, copy=False))
        right = error <= bound if dtype is not dtypes.i32 else error == 0
        right &= np.isfinite(got)
        if not right.all():
            rest = np.unravel_index(np.flatnonzero(~right), right.shape)
            allowed = accepted(expected[rest], bound[rest], types, free_nans=free_nans)
            right[rest], bound = allowed.holds(got[rest]), bound.astype(np.float64)
            bound[rest] = allowed.bound
            demand(name, right, got.astype(np.float64), expected, bound)
        if dtype is dtypes.i32:
            return 0.0
        fractions = abs(got - dtype.decode(dtype.encode(expected))) / bound
        return min(1.0, float(fractions.max(initial=0, where=np.isfinite(fractions))))


def _rounding_type(types: Sequence[DType]) -> DType:
    """The type that a result is rounded to. Blocks are judged by the f32 that they decode to."""
    return dtypes.f32 if types[0].block > 1 else types[0]


def _rounded(x: Array, dtype: DType) -> Array:
    return dtype.decode(dtype.encode(x)).astype(np.float64)


def demand_same(name: str, got: Array, expected: Array, claim: str) -> None:
    """Raise unless two results of the device are equal, as its `claim` says that they are."""
    try:
        same = (got == expected) & (np.signbit(got) == np.signbit(expected))
        demand(name, same | (np.isnan(got) & np.isnan(expected)), got, expected)
    except ViolationError as violation:
        raise ViolationError(f"{claim}:\n{violation}", violation.picture) from None


def demand(
    name: str, right: Array, got: Array, expected: Array, bound: Array | None = None
) -> None:
    """Raise a `ViolationError` that locates the wrong values, unless all of them are `right`."""
    if right.all():
        return
    places = np.argwhere(~right)
    first = tuple(places[0])
    limit = 0 if bound is None else bound[first]
    allowed = f"at most {limit:.3g} is allowed" if limit else "it must be exact"
    error = abs(float(got[first]) - float(expected[first]))
    region = ", ".join(
        f"{low}" if low == high else f"{low}:{high + 1}"
        for low, high in zip(places.min(axis=0), places.max(axis=0), strict=True)
    )
    raise ViolationError(
        f"{name}{list(map(int, first))} is {got[first]:.10g}, not {expected[first]:.10g}"
        f"{f': off by {error:.3g}, where {allowed}' if np.isfinite(error) else ''}\n"
        f"wrong: {len(places)} of {right.size} values, within {name}[{region}]",
        Picture.of(~right, got),
    )
