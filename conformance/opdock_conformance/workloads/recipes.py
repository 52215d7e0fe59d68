"""What the check of a workload must know about each op: one `Recipe` for each.

An op with no recipe, such as another package's, gets random finite operands and is judged whole.
That is right for any op that takes any values, though slow if it is large.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from opdock import ops
from opdock.backend import Array, Bytes, Step

LOSSLESS = "lossless", "sparse lossless"
"""Activations that int8 holds exactly, so that an int8 matmul is held to the bound of f32. That
bound grows with the sum of the terms' magnitudes, so the sparse ones show much smaller errors."""

_ROW_PERIOD, _COSTLY_ROW_PERIOD, _SEQUENCE_PERIOD = 13, 5, 3
"""These are primes, so that no tile, page or power of two lines up with them."""
_JUDGED_CELLS = 4096
"""About how many cells the distinct queries of an attention step see in all."""
_SPANNED_POSITIONS = 1 << 20
"""About how many positions all its spans cover, which bounds the device's time."""
_CONTINUE, _FROM_ZEROS, _NOWHERE = -1, -2, -1


class Trial(NamedTuple):
    """One run of a sample."""

    rng: Generator
    number: int
    flavour: str
    """The kind of its activations."""


Maker = Callable[[Trial, Step], Array]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to make up an op's operands, and how to judge its result quickly.

    Operands are numbered as in `Step.operands`.
    """

    flavours: Callable[[Step], tuple[str, ...]] = lambda step: ("normal", "hundreds")
    """The kind of activations for each trial."""
    makers: Callable[[Step], Mapping[int, Maker]] = lambda step: {}
    """Makers of the operands that cannot hold just any values."""
    row_operands: Callable[[Step], tuple[int, ...]] = lambda step: ()
    """The operands whose rows each decide one row of the result. With none, it is judged whole."""
    row_period: int = _ROW_PERIOD
    """The rows of activations repeat with this period, so that a few of them predict the rest."""
    condense: Callable[[list[Bytes]], list[Bytes]] = list
    """Turns raw operands into ones with the same result that are cheaper to judge."""


def recipe_for(step: Step) -> Recipe:
    return _RECIPES.get(step.op, Recipe())


def _shape(step: Step, position: int) -> tuple[int, ...]:
    return step.operands[position][0].shape


def _table_rows(step: Step) -> int:
    return sum(segment.shape[0] for segment in step.tables[0])


def _ids(raw: Bytes) -> Array:
    return np.ascontiguousarray(raw).view(np.int32)[..., 0]


def _raw(ids: Array) -> Bytes:
    return ids.astype(np.int32)[..., None].view(np.uint8)


def _inputs_with_rows(step: Step) -> tuple[int, ...]:
    """An input with one axis, such as a norm's weight, is shared by all rows."""
    return tuple(at for at, view in enumerate(step.inputs) if len(view.shape) > 1)


def _positive_for(position: int, *kinds: str) -> Callable[[Step], Mapping[int, Maker]]:
    def make(trial: Trial, step: Step) -> Array:
        rows, *rest = _shape(step, position)
        return trial.rng.uniform(0.1, 10, (_ROW_PERIOD, *rest))[np.arange(rows) % _ROW_PERIOD]

    return lambda step: {position: make} if step.attrs["kind"] in kinds else {}


def _matmul_flavours(step: Step) -> tuple[str, ...]:
    return "normal", "outliers", *LOSSLESS


def _row_ids(trial: Trial, step: Step) -> Array:
    """Ids for the last operand, among which is the table's last row."""
    (rows, *rest), period = _shape(step, -1), recipe_for(step).row_period
    ids = trial.rng.integers(max(1, _table_rows(step)), size=(min(rows, period), *rest))
    ids.flat[-1] = _table_rows(step) - 1
    return ids[np.arange(rows) % period]


def _distinct_row_ids(trial: Trial, step: Step) -> Array:
    (count,) = _shape(step, 1)
    return trial.rng.permutation(max(count, _table_rows(step)))[:count]


def _spanned_columns(step: Step) -> range:
    """The columns of the page table that spans reach: all of them, or else the last ones."""
    (_, columns), (tokens, _) = _shape(step, 3), _shape(step, 4)
    most = max(1, _SPANNED_POSITIONS // tokens // step.attrs["page_size"])
    return range(max(0, columns - most), columns)


def _page_table(trial: Trial, step: Step) -> Array:
    """A long span has pages at both of its ends and here and there, and is masked elsewhere."""
    (sequences, columns), (tokens, _) = _shape(step, 3), _shape(step, 4)
    rng, page_size, spanned = trial.rng, step.attrs["page_size"], _spanned_columns(step)
    table = rng.integers(_table_rows(step) // page_size, size=(_SEQUENCE_PERIOD, columns))
    queries = min(tokens, _COSTLY_ROW_PERIOD * min(sequences, _SEQUENCE_PERIOD))
    kept = max(2, _JUDGED_CELLS // queries // page_size - 2)
    for row in table:
        row[rng.permutation(spanned[1:-1])[kept:].astype(int)] = -1
    return table[np.arange(sequences) % _SEQUENCE_PERIOD]


def _spans(trial: Trial, step: Step) -> Array:
    """Each sequence has a run of tokens, whose stops rise by one and then fall back, as q repeats.

    In one trial the sequences share the tokens evenly, as drafts do. In the next, all but the last
    have one token each, as decodes have beside a prompt.
    """
    (sequences, _), (tokens, _) = _shape(step, 3), _shape(step, 4)
    page_size, spanned, token = step.attrs["page_size"], _spanned_columns(step), np.arange(tokens)
    even, beside_prompt = token * sequences // tokens, np.minimum(token, sequences - 1)
    sequence = beside_prompt if trial.number % 2 else even
    # Spans start within the first page and stop within the last. One in three starts on its edge.
    skipped, unused = trial.rng.integers(max(1, page_size // 2), size=(2, _SEQUENCE_PERIOD))
    skipped[trial.number % _SEQUENCE_PERIOD] = 0
    start = spanned.start * page_size + skipped[sequence % _SEQUENCE_PERIOD]
    stop = spanned.stop * page_size - unused[sequence % _SEQUENCE_PERIOD]
    stop += token % _COSTLY_ROW_PERIOD + 1 - _COSTLY_ROW_PERIOD
    return np.stack([sequence, start, np.maximum(stop, start + 1)], axis=1)


def _merge_equal_sequences(operands: list[Bytes]) -> list[Bytes]:
    """Spans of sequences that have the same pages name the same sequence."""
    pages, spans = _ids(operands[3]), _ids(operands[4]).copy()
    distinct, numbers = np.unique(pages, axis=0, return_inverse=True)
    known = (spans[:, 0] >= 0) & (spans[:, 0] < len(pages))
    spans[known, 0] = numbers.reshape(-1)[spans[known, 0]]
    return [*operands[:3], _raw(distinct), _raw(spans), *operands[5:]]


def _recurrence_flavours(step: Step) -> tuple[str, ...]:
    """The reference is slow, so there is one trial, unless it cannot hold each kind of run."""
    return ("normal",) * (1 if _shape(step, -1)[0] > 3 else 3)


def _slots(trial: Trial, step: Step) -> Array:
    """Runs of three kinds: one updates its slot and takes a snapshot, one forks, one starts fresh.

    Each trial begins with another kind. A table with too few slots leaves some states unstored.
    """
    tokens, _ = _shape(step, -1)
    free, slots = iter(trial.rng.permutation(_table_rows(step))), np.full((tokens, 2), _CONTINUE)
    for kind, run in enumerate(np.array_split(np.arange(tokens), min(tokens, 3)), trial.number):
        source = _FROM_ZEROS if kind % 3 == 2 else next(free, _FROM_ZEROS)
        if kind % 3 == 0 and len(run) > 1:
            slots[run[len(run) // 2 - 1], 1] = next(free, _NOWHERE)
        slots[run[0], 0] = source
        slots[run[-1], 1] = source if kind % 3 == 0 else next(free, _NOWHERE)
    return slots


def _fractions(position: int, sign: int = 1) -> Maker:
    return lambda trial, step: sign * trial.rng.random(_shape(step, position))


def _unit_keys(trial: Trial, step: Step) -> Array:
    """Longer keys than these, which models never make, would make the update unstable."""
    keys = trial.rng.standard_normal(_shape(step, 2))
    return np.asarray(keys / np.linalg.norm(keys, axis=-1, keepdims=True))


_ROWWISE = Recipe(row_operands=_inputs_with_rows)

_RECIPES: Mapping[ops.Op, Recipe] = {
    **dict.fromkeys((ops.copy, ops.where, ops.reduce, ops.top_k, ops.softmax), _ROWWISE),
    **dict.fromkeys((ops.rms_norm, ops.layer_norm, ops.glu, ops.rope), _ROWWISE),
    ops.unary: Recipe(
        makers=_positive_for(0, "sqrt", "rsqrt", "log"), row_operands=_inputs_with_rows
    ),
    ops.binary: Recipe(makers=_positive_for(1, "div"), row_operands=_inputs_with_rows),
    ops.gather_rows: Recipe(makers=lambda step: {1: _row_ids}, row_operands=lambda step: (1,)),
    ops.scatter_rows: Recipe(
        flavours=lambda step: ("normal",), makers=lambda step: {1: _distinct_row_ids}
    ),
    ops.matmul: Recipe(
        flavours=_matmul_flavours,
        row_operands=lambda step: (0,) if len(_shape(step, 0)) == 2 else (0, 1),
    ),
    ops.matmul_experts: Recipe(
        flavours=_matmul_flavours,
        makers=lambda step: {2: _row_ids},
        row_operands=lambda step: (1, 2),
        row_period=_COSTLY_ROW_PERIOD,
    ),
    ops.attention: Recipe(
        makers=lambda step: {3: _page_table, 4: _spans},
        row_operands=lambda step: (2, 4),
        row_period=_COSTLY_ROW_PERIOD,
        condense=_merge_equal_sequences,
    ),
    ops.causal_conv1d: Recipe(flavours=_recurrence_flavours, makers=lambda step: {3: _slots}),
    ops.gated_delta: Recipe(
        flavours=_recurrence_flavours,
        makers=lambda step: {2: _unit_keys, 4: _fractions(4, -1), 5: _fractions(5), 6: _slots},
    ),
}
