"""Judges a step of a real model's size, with the reference of only the rows that are distinct."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from opdock import DType, Placeholder
from opdock.backend import Array, Bytes, Precision, Step, View
from opdock.dtypes import f16, i32
from opdock_conformance.cases import ViolationError
from opdock_conformance.judge import judge, tolerance
from opdock_conformance.references import joined, only_rows_in_use
from opdock_conformance.workloads.operands import PERIOD, purpose, source_of
from opdock_conformance.workloads.recipes import recipe_for

Raw: TypeAlias = Sequence[Sequence[Bytes]]
"""Operands or results, each as the `View.raw` of its segments."""


class _Reference(NamedTuple):
    right: Array
    bound: Array


References: TypeAlias = dict[Hashable, list[_Reference]]
"""The reference of each row that has been multiplied by a real weight, since that is slow."""

_ELEMENTS = 1 << 20
"""About how many elements of a matrix are held in float64 at once."""
_HALF = Precision("f16")


def judge_step(
    step: Step,
    operands: Raw,
    results: Raw,
    precision: Precision,
    *,
    references: References | None = None,
    most_rows: int | None = None,
) -> float:
    """The worst error as a share of its bound, or a `ViolationError`.

    With `most_rows`, a result that has more is judged on that many, and on any that is not finite.
    """
    data = list(map(joined, operands))
    views = [segments[0] for segments in step.results]
    got = [decoded(view.dtype, joined(x)) for view, x in zip(views, results, strict=True)]
    columns: Array | slice = slice(None)
    matrix = None
    if (position := step.op.matrix_operand) is not None:
        matrix = step.operands[position][0]
        if _repeats(matrix, data[position]):
            data[position] = data[position][..., :PERIOD, :, :]
            columns = np.arange(got[0].shape[-1]) % PERIOD

    def hold(name: str, view: View, actual: Array, right: Array, bound: Array) -> float:
        right, bound = right[..., columns], bound[..., columns]
        return judge(name, actual, right, bound, [view.dtype], free_nans=True)

    if got[0].ndim < 2 or not (by_row := recipe_for(step).row_operands(step)):
        whole = _reference(step, _condensed(step, data), precision)
        names = ("out" if view in step.outputs else "table" for view in views)
        parts = zip(names, views, got, whole, strict=True)
        return max(hold(name, view, actual, *each) for name, view, actual, each in parts)

    rows = _chosen_rows(got[0], most_rows)
    # Only a real weight is known to be the same matrix the next time.
    known = references if references is not None and matrix and source_of(matrix) else {}
    keys = [(matrix, precision, *(data[at][row].tobytes() for at in by_row)) for row in rows]
    if missing := {key: row for key, row in zip(keys, rows, strict=True) if key not in known}:
        some = _take(data, by_row, [*missing.values()])
        known.update(zip(missing, _row_references(step, some, by_row, precision), strict=True))

    worst = 0.0
    for at, (view, result) in enumerate(zip(views, got, strict=True)):
        expected = [known[key][at] for key in keys]
        # Rows with the same reference and equal results pass or fail together.
        pairs = zip(expected, rows, strict=True)
        distinct, _ = _distinct((id(each), result[row].tobytes()) for each, row in pairs)
        try:
            stacked = _stacked(expected[n] for n in distinct)
            worst = max(worst, hold("out", view, result[rows[distinct]], *stacked))
        except ViolationError:  # Judge it again, so that the message has the true places.
            if len(rows) == len(result):
                hold("out", view, result, *_stacked(expected))
            for row, each in zip(rows, expected, strict=True):
                hold(f"out[{row}]", view, result[row], *each)
            raise
    return worst


def evaluate(step: Step, operands: Raw) -> list[Array]:
    """The reference's results."""
    data = _condensed(step, list(map(joined, operands)))
    return _side_by_side([step.op.evaluate(values, step.attrs) for values in _parts(step, data)])


def perturbed(step: Step, operands: Raw, precision: Precision, rng: Generator) -> list[Array]:
    """The reference's results, each value moved at random by one to two times its bound."""
    results = []
    references = _reference(step, _condensed(step, list(map(joined, operands))), precision)
    for (view, *_), (right, bound) in zip(step.results, references, strict=True):
        # A value that is slightly off may round to the next f16.
        error = bound + (_HALF.weight_error(right) if view.dtype is f16 else 0)
        noise = rng.uniform(-1, 1, right.shape)
        moved = right + error * (noise + np.sign(noise))
        results.append(right if view.dtype is i32 else np.where(np.isfinite(right), moved, right))
    return results


def decoded(dtype: DType, raw: Bytes) -> Array:
    return dtype.decode(raw.reshape(*raw.shape[:-2], raw.shape[-2] * raw.shape[-1]))


def _condensed(step: Step, data: list[Bytes]) -> list[Bytes]:
    """Operands with the same result that are cheaper to judge."""
    return recipe_for(step).condense(only_rows_in_use(step.op, data))


def _reference(step: Step, data: list[Bytes], precision: Precision) -> list[_Reference]:
    rights, bounds = [], []
    for values in _parts(step, data):
        rights.append(step.op.evaluate(values, step.attrs))
        allowed = tolerance(step.op, values, step.types, step.attrs, precision)
        bounds.append([*map(np.broadcast_to, allowed, (x.shape for x in rights[-1]))])
    return [*map(_Reference, _side_by_side(rights), _side_by_side(bounds))]


def _row_references(
    step: Step, data: list[Bytes], by_row: Sequence[int], precision: Precision
) -> list[list[_Reference]]:
    """For each row, the reference of each result. Rows that condense alike share theirs."""
    data = _condensed(step, data)
    count = len(data[by_row[0]])
    distinct, kinds = _distinct(tuple(data[at][n].tobytes() for at in by_row) for n in range(count))
    whole = _reference(step, _take(data, by_row, distinct), precision)
    each = [[_Reference(x.right[n], x.bound[n]) for x in whole] for n in range(len(distinct))]
    return [each[kind] for kind in kinds]


def _parts(step: Step, data: list[Bytes]) -> Iterator[list[Array]]:
    """The values of the operands. A matmul's come in parts, each with some rows of its matrix."""
    at = step.op.matrix_operand
    values = [x if n == at else decoded(step.types[n], x) for n, x in enumerate(data)]
    if at is None:
        yield values
        return
    dtype, matrix = step.types[at], data[at]
    width = matrix[..., :1, :, 0].size * dtype.block
    # Each part goes over the activations again, so none is smaller than they are.
    count = max(1, max(_ELEMENTS, *(x.size for x in values if x is not matrix)) // max(1, width))
    for start in range(0, matrix.shape[-3], count):
        part = decoded(dtype, matrix[..., start : start + count, :, :])
        yield [*values[:at], part, *values[at + 1 :]]


def _side_by_side(parts: Sequence[Sequence[Array]]) -> list[Array]:
    return [x[0] if len(x) == 1 else np.concatenate(x, -1) for x in zip(*parts, strict=True)]


def _stacked(rows: Iterable[_Reference]) -> _Reference:
    return _Reference(*map(np.stack, zip(*rows, strict=True)))


def _chosen_rows(result: Array, most: int | None) -> Array:
    """Rows from the first to the last, and the first of those that are not finite."""
    if most is None or len(result) <= most:
        return np.arange(len(result))
    spoiled = np.flatnonzero(~np.isfinite(result).reshape(len(result), -1).all(axis=1))
    return np.union1d(np.linspace(0, len(result) - 1, most).astype(int), spoiled[:most])


def _take(data: list[Bytes], by_row: Sequence[int], rows: Array | list[int]) -> list[Bytes]:
    return [x[rows] if at in by_row else x for at, x in enumerate(data)]


def _repeats(matrix: View, raw: Bytes) -> bool:
    """Whether a matmul's matrix repeats its rows, as one that was made up does."""
    if not isinstance(matrix.buffer, Placeholder) or source_of(matrix):
        return False
    later, earlier = raw[..., PERIOD:, :, :], raw[..., :-PERIOD, :, :]
    return purpose(matrix) == "weight" or np.array_equal(later, earlier)


def _distinct(keys: Iterable[Hashable]) -> tuple[Array, Array]:
    """The index of the first key of each kind, and the kind of every key."""
    kinds: dict[Hashable, int] = {}
    numbers = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    return np.unique(numbers, return_index=True)[1], numbers
