"""Judges a step of a real model's size on a few of its rows, since all would take minutes."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from opdock import DType, Placeholder, ops
from opdock.backend import Array, Bytes, Precision, Step
from opdock_conformance.judge import judge, tolerance
from opdock_conformance.workloads.operands import MATMULS, PERIOD

_ROWS, _COSTLY_ROWS = 12, 2
"""Random rows to judge beside the first and the last. Those that read a table cost more."""


def judge_sample(
    rng: Generator,
    step: Step,
    operands: Sequence[Sequence[Bytes]],
    results: Sequence[Sequence[Bytes]],
    precision: Precision,
) -> float:
    """The worst error as a share of its bound, or a `ViolationError`.

    Each operand and result is given as the `View.raw` of its segments.
    """
    data = [x[0] if len(x) == 1 else np.concatenate(x) for x in operands]
    types = [segments[0].dtype for segments in step.results]
    got = [_decoded(dtype, np.concatenate(x)) for dtype, x in zip(types, results, strict=True)]
    name = "out" if step.outputs else "table"

    if batched := _batched_operands(step):
        rows = _rows_to_judge(rng, got[0], _COSTLY_ROWS if step.tables else _ROWS)
        data = [x[rows] if position in batched else x for position, x in enumerate(data)]
        name, got = f"out[{rows.tolist()}]", [x[rows] for x in got]
    if repeats := (weight := _repeating_weight(step)) is not None:
        data[weight] = data[weight][..., :PERIOD, :, :]
    if step.op in (ops.gather_rows, ops.matmul_experts):
        data[0], data[-1] = _rows_in_use(data[0], data[-1])

    values = [_decoded(dtype, x) for dtype, x in zip(step.types, data, strict=True)]
    expected = step.op.evaluate(values, step.attrs)
    bounds = tolerance(step.op, values, step.types, step.attrs, precision)
    worst = 0.0
    for dtype, result, right, bound in zip(types, got, expected, bounds, strict=True):
        if repeats:
            columns = np.arange(result.shape[-1]) % PERIOD
            right, bound = right[..., columns], bound[..., columns]
        worst = max(worst, judge(name, result, right, bound, [dtype], free_nans=True))
    return worst


def _batched_operands(step: Step) -> Sequence[int]:
    """The operands whose rows each decide one row of the result, if the rows are independent."""
    if step.op.writes_tables or "." in step.op.name or len(step.outputs[0].shape) == 1:
        return ()
    if step.op is ops.attention:
        return 2, 4
    if step.op is ops.matmul and len(step.outputs[0].shape) == 2:
        return (0,)
    inputs = enumerate(step.inputs, len(step.tables))
    return [position for position, x in inputs if len(x.shape) > 1 or step.op is ops.gather_rows]


def _rows_to_judge(rng: Generator, result: Array, count: int) -> Array:
    """An unwritten value is NaN and a wild one is large, so the worst row is among them."""
    sizes = abs(result).reshape(len(result), -1).max(axis=1)
    return np.unique([0, len(result) - 1, sizes.argmax(), *rng.integers(len(result), size=count)])


def _repeating_weight(step: Step) -> int | None:
    """The position of a matmul's weight. A second operand that a step computed does not repeat."""
    if step.op not in MATMULS:
        return None
    position = 0 if step.tables else 1
    buffer = step.operands[position][0].buffer
    return position if isinstance(buffer, Placeholder) and buffer.purpose == "weight" else None


def _rows_in_use(table: Bytes, raw_ids: Bytes) -> tuple[Bytes, Bytes]:
    """The rows that the ids name, and ids that name the same rows among those."""
    ids = np.ascontiguousarray(raw_ids).view(np.int32)
    known = (ids >= 0) & (ids < len(table))
    used = np.unique(ids[known])
    renumbered = np.where(known, np.searchsorted(used, ids), -1).astype(np.int32)
    return table[used], renumbered.view(np.uint8)


def _decoded(dtype: DType, raw: Bytes) -> Array:
    return dtype.decode(raw.reshape(*raw.shape[:-2], raw.shape[-2] * raw.shape[-1]))
