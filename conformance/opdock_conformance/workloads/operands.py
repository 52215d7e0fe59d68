"""Made-up values for the operands of a workload's steps.

Rows repeat with a prime period. That makes a large operand quick to fill, and lets a few rows of a
weight predict every column of a matmul. No tile, page or power of two lines up with the period.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator

from opdock import DType, ops
from opdock.backend import Array, Bytes, Step, View
from opdock.dtypes import i32
from opdock_conformance import values

PERIOD = 31

MATMULS = ops.matmul, ops.matmul_experts
LOSSLESS = "lossless", "sparse lossless"
"""Activations that int8 holds exactly, so that an int8 matmul is held to the bound of f32. That
bound grows with the sum of the terms' magnitudes, so the sparse ones show much smaller errors."""

_RUN = 32
_MOST_SEQUENCES = 3

Maker = Callable[[Generator, Step], Array]


def fill(
    rng: Generator, step: Step, position: int, flavour: str, memory: Mapping[View, Bytes]
) -> None:
    """Give values to the operand at `position`. `memory` has the bytes of each of its segments."""
    for view in step.operands[position]:
        raw = memory[view]
        if make := constraints(step).get(position):
            raw[...] = view.dtype.encode(make(rng, step)).reshape(raw.shape)
        elif raw.size:
            # A table of state has a cell on its first axis, and a matrix a row on its last but one.
            axis = max(0, len(view.shape) - 2) if step.op in MATMULS else 0
            _repeat(raw, axis, functools.partial(_encoded, rng, view.dtype, flavour))


def constraints(step: Step) -> Mapping[int, Maker]:
    """By their positions, makers of the operands that cannot hold just any values."""
    if step.op is ops.unary and step.attrs["kind"] in ("sqrt", "rsqrt", "log"):
        return {0: _positive(0)}
    if step.op is ops.binary and step.attrs["kind"] == "div":
        return {1: _positive(1)}
    return _CONSTRAINTS.get(step.op, {})


def _repeat(raw: Bytes, axis: int, make: Callable[[values.Shape], Bytes]) -> None:
    *shape, blocks, block_bytes = raw.shape
    if not shape:
        raw[...] = make((blocks,)).reshape(raw.shape)
        return
    shape[axis] = min(PERIOD, shape[axis])
    rows = np.moveaxis(make((*shape, blocks)).reshape(*shape, blocks, block_bytes), axis, 0)
    for phase, row in enumerate(rows):
        np.moveaxis(raw, axis, 0)[phase::PERIOD] = row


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


def _shape(step: Step, position: int) -> values.Shape:
    return step.operands[position][0].shape


def _table_rows(step: Step) -> int:
    return sum(segment.shape[0] for segment in step.tables[0])


def _positive(position: int) -> Maker:
    return lambda rng, step: rng.uniform(0.1, 10, _shape(step, position))


def _fractions(position: int, sign: int = 1) -> Maker:
    return lambda rng, step: sign * rng.random(_shape(step, position))


def _row_ids(position: int) -> Maker:
    def make(rng: Generator, step: Step) -> Array:
        ids = rng.integers(max(1, _table_rows(step)), size=_shape(step, position))
        ids.flat[-1] = _table_rows(step) - 1
        return ids

    return make


def _distinct_row_ids(rng: Generator, step: Step) -> Array:
    (count,) = _shape(step, 1)
    return rng.permutation(max(count, _table_rows(step)))[:count]


def _page_table(rng: Generator, step: Step) -> Array:
    return rng.integers(_table_rows(step) // step.attrs["page_size"], size=_shape(step, 3))


def _spans(rng: Generator, step: Step) -> Array:
    """The sequences share the tokens evenly, and each one's end somewhere in its last pages."""
    (sequences, columns), (tokens, _) = _shape(step, 3), _shape(step, 4)
    positions, token = columns * step.attrs["page_size"], np.arange(tokens)
    sequence = token * sequences // tokens
    later_tokens = np.searchsorted(sequence, sequence, side="right") - 1 - token
    stop = rng.integers(positions // 2, positions, sequences)[sequence] + 1 - later_tokens
    start = rng.choice([0, positions // 4], sequences)[sequence]
    return np.stack([sequence, np.minimum(start, stop // 2), np.maximum(stop, 1)], axis=1)


def _slots(rng: Generator, step: Step) -> Array:
    """A few runs of tokens, each of which reads a slot of its own and writes it back."""
    tokens, _ = step.inputs[-1].shape
    own = rng.permutation(_table_rows(step))[: min(tokens, _MOST_SEQUENCES)]
    edges, slots = np.arange(len(own) + 1) * tokens // len(own), np.full((tokens, 2), -1)
    slots[edges[:-1], 0] = slots[edges[1:] - 1, 1] = own
    return slots


def _unit_keys(rng: Generator, step: Step) -> Array:
    """Longer keys than these, which models never make, would make the update unstable."""
    keys = rng.standard_normal(_shape(step, 2))
    return np.asarray(keys / np.linalg.norm(keys, axis=-1, keepdims=True))


_CONSTRAINTS: Mapping[ops.Op, Mapping[int, Maker]] = {
    ops.gather_rows: {1: _row_ids(1)},
    ops.scatter_rows: {1: _distinct_row_ids},
    ops.matmul_experts: {2: _row_ids(2)},
    ops.attention: {3: _page_table, 4: _spans},
    ops.causal_conv1d: {3: _slots},
    ops.gated_delta: {2: _unit_keys, 4: _fractions(4, -1), 5: _fractions(5), 6: _slots},
}
