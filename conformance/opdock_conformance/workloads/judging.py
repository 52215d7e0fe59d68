"""Judges every value of a step of a real model's size, from the few rows that are distinct."""

from collections.abc import Sequence

import numpy as np

from opdock import DType
from opdock.backend import Array, Bytes, Precision, Step, View
from opdock_conformance.judge import judge, tolerance
from opdock_conformance.workloads.operands import PERIOD, purpose
from opdock_conformance.workloads.recipes import recipe_for


def judge_sample(
    step: Step,
    operands: Sequence[Sequence[Bytes]],
    results: Sequence[Sequence[Bytes]],
    precision: Precision,
) -> float:
    """The worst error as a share of its bound, or a `ViolationError`.

    Each operand and result is given as the `View.raw` of its segments.
    """
    recipe = recipe_for(step)
    data, got = list(map(_joined, operands)), list(map(_joined, results))
    repeats = False
    if (matrix := recipe.matrix) is not None and _repeats(step.operands[matrix][0], data[matrix]):
        data[matrix], repeats = data[matrix][..., :PERIOD, :, :], True
    data = recipe.condense(data)
    by_row = recipe.row_operands(step) if got[0].ndim > 2 else ()
    if by_row:
        distinct, kinds = _distinct_rows([data[position] for position in by_row])
        data = [x[distinct] if position in by_row else x for position, x in enumerate(data)]

    values = [_decoded(dtype, x) for dtype, x in zip(step.types, data, strict=True)]
    expected = step.op.evaluate(values, step.attrs)
    bounds = tolerance(step.op, values, step.types, step.attrs, precision)
    worst = 0.0
    for (view, *_), raw, right, bound in zip(step.results, got, expected, bounds, strict=True):
        result, bound = _decoded(view.dtype, raw), np.broadcast_to(bound, right.shape)
        if repeats:
            columns = np.arange(view.shape[-1]) % PERIOD
            right, bound = right[..., columns], bound[..., columns]
        parts = [("out" if view in step.outputs else "table", result, right, bound)]
        if by_row:  # Rows with equal operands and equal results pass or fail together.
            rows, _ = _distinct_rows([kinds, result])
            parts = [(f"out[{x}]", result[x], right[kinds[x]], bound[kinds[x]]) for x in rows]
        for name, actual, ideal, allowed in parts:
            worst = max(worst, judge(name, actual, ideal, allowed, [view.dtype], free_nans=True))
    return worst


def _repeats(matrix: View, raw: Bytes) -> bool:
    """Whether a matmul's matrix repeats its rows. One that an earlier step computed need not."""
    later, earlier = raw[..., PERIOD:, :, :], raw[..., :-PERIOD, :, :]
    return purpose(matrix) == "weight" or np.array_equal(later, earlier)


def _distinct_rows(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The first row of each kind, taking the arrays side by side, and the kind of every row."""
    kinds: dict[tuple[bytes, ...], int] = {}
    keys = (tuple(x.tobytes() for x in row) for row in zip(*arrays, strict=True))
    numbers = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    return np.unique(numbers, return_index=True)[1], numbers


def _joined(segments: Sequence[Bytes]) -> Bytes:
    return segments[0] if len(segments) == 1 else np.concatenate(segments)


def _decoded(dtype: DType, raw: Bytes) -> Array:
    return dtype.decode(raw.reshape(*raw.shape[:-2], raw.shape[-2] * raw.shape[-1]))
