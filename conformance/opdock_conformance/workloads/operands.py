"""Made-up values for the operands of a workload's steps.

Rows repeat with a prime period. That makes a large operand quick to fill, and lets a few rows of
the reference predict every row and column of a result.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator

from opdock import DType, Placeholder
from opdock.backend import Array, Bytes, Step, View
from opdock.dtypes import f32, i32
from opdock_conformance import values
from opdock_conformance.workloads.recipes import LOSSLESS, Trial, recipe_for

PERIOD = 31
"""The rows of a weight or of a table of state repeat with this period."""

_RUN = 32


def fill(trial: Trial, step: Step, position: int, memory: Mapping[View, Bytes]) -> None:
    """Give values to the operand at `position`. `memory` has the bytes of each of its segments."""
    for view in step.operands[position]:
        raw = memory[view]
        if make := recipe_for(step).makers(step).get(position):
            raw[...] = view.dtype.encode(make(trial, step)).reshape(raw.shape)
        elif raw.size:
            flavour = trial.flavour if view.dtype is f32 and purpose(view) != "state" else "normal"
            encoded = functools.partial(_encoded, trial.rng, view.dtype, flavour)
            _repeat(raw, _periods(step, position), encoded)


def purpose(view: View) -> str:
    assert isinstance(view.buffer, Placeholder)
    return view.buffer.purpose


def source_of(view: View) -> Callable[[], Bytes] | None:
    """What reads the real weight that a sample's view is of, if it has one."""
    return view.buffer.source if isinstance(view.buffer, Placeholder) else None


def _periods(step: Step, position: int) -> dict[int, int]:
    """The axes along which an operand repeats, each with its period."""
    recipe, view = recipe_for(step), step.operands[position][0]
    if len(view.shape) == 1:
        return {}
    periods = {0: recipe.row_period} if position in recipe.row_operands(step) else {}
    if position == step.op.matrix_operand:
        periods[len(view.shape) - 2] = PERIOD
    return periods or {0: PERIOD}


def _repeat(raw: Bytes, periods: Mapping[int, int], make: Callable[[values.Shape], Bytes]) -> None:
    """Fill a corner of `raw` with one period on each axis, and copy that over the rest."""
    region = [slice(periods.get(axis)) for axis in range(raw.ndim)]
    corner = raw[*region]
    # A whole period of rows is drawn even for fewer, so that small batches repeat larger ones.
    whole = (periods.get(0, len(corner)), *corner.shape[1:])
    corner[...] = make(whole[:-1]).reshape(whole)[: len(corner)]
    for axis, period in periods.items():
        region[axis] = slice(None)
        rows = np.moveaxis(raw[*region], axis, 0)
        for phase, row in enumerate(rows[:period].copy()):
            rows[phase + period :: period] = row


def _encoded(rng: Generator, dtype: DType, flavour: str, blocks: values.Shape) -> Bytes:
    shape = (*blocks[:-1], blocks[-1] * dtype.block)
    if dtype is i32:
        return i32.encode(values.whole_numbers(rng, shape, "integers"))
    if dtype.block > 1:
        return values.blocks(rng, shape, dtype, "normal")
    if flavour in LOSSLESS:
        return dtype.encode(_lossless(rng, shape, sparse=flavour != LOSSLESS[0]))
    return dtype.encode(values.in_range(values.FLAVOURS[flavour](rng, shape), dtype))


def _lossless(rng: Generator, shape: values.Shape, *, sparse: bool) -> Array:
    runs = -(-shape[-1] // _RUN)
    x = values.int8_exact(rng, (*shape[:-1], runs * _RUN))
    if sparse:
        x *= np.arange(runs * _RUN) // _RUN == rng.integers(runs, size=(*shape[:-1], 1))
    return x[..., : shape[-1]]
