"""The inputs of a step, packed from the tokens that each sequence is fed."""

import functools
import itertools
import math
from collections import abc
from typing import NamedTuple

import numpy as np

from opdock.backend import Array
from opdock_llm.cache.manager import CacheManager
from opdock_llm.cache.pools import KeyValuePool, RecurrentPool, Sequence
from opdock_llm.modeling.batch import BatchShape, bucket
from opdock_llm.modeling.rotary import Rotary
from opdock_llm.planning.memory_plan import TextPlan

_PADDING = -1
"""It is out of range, so it embeds as zeros, stores nothing and sees nothing."""
_NO_STATE = -2
"""The source of a recurrence that starts from zeros. Padding continues the last."""


class Feed(NamedTuple):
    """New tokens for a sequence, of which the last `logit_rows` need logits."""

    sequence: Sequence
    tokens: abc.Sequence[int]
    logit_rows: int = 1


def shape_for(feeds: abc.Sequence[Feed], plan: TextPlan, cache: CacheManager) -> BatchShape:
    """The shape of the step for `feeds`, whose pages are reserved."""
    tokens, rows = sum(len(x.tokens) for x in feeds), sum(x.logit_rows for x in feeds)
    # Beside a prompt or a draft, a few idle rows cost less than a plan for each count of them.
    sequences = max(len(feeds), plan.parallel) if tokens > len(feeds) > 1 else len(feeds)
    # A whole chunk that needs no logits gets none, so that nobody has to wait for it.
    if rows < tokens and (rows or bucket(tokens) < bucket(plan.chunk)):
        tokens, rows = max(tokens, sequences), max(rows, sequences)
    pages = (max(len(feed.sequence.pages[pool]) for feed in feeds) for pool in cache.paged)
    return plan.graphs.shape(tokens, rows, sequences, pages, cache.segments)


def pack(
    feeds: abc.Sequence[Feed],
    shape: BatchShape,
    cache: CacheManager,
    rotaries: abc.Sequence[Rotary],
    *,
    peek: bool = False,
) -> dict[str, Array]:
    """The inputs of the `Batch` of that shape.

    Tokens that `peek` are not stored, and see all the earlier positions that their sequence keeps.
    """
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    cells: dict[int, tuple[int, int]] = {}
    for sequence, new, rows in feeds:
        done = len(sequence.tokens)
        if sequence.images:
            ids, places, offsets = sequence.images.fed(done, new)
            cells.update(enumerate(offsets, len(tokens)))
        else:
            ids, places = new, range(done, done + len(new))
        positions += places
        tokens += ids
        logit_rows += range(len(tokens) - rows, len(tokens))

    parts = [[tokens], [logit_rows], [_slots(feeds, cache.recurrent)] if cache.recurrent else []]
    for pool in cache.paged:
        parts += _paging(feeds, pool, peek)
    indices, start = np.full(sum(_sizes(shape)), _PADDING, np.int32), 0
    for lines, size, part in zip(parts, _sizes(shape), shape.index_shapes, strict=True):
        for at, line in zip(itertools.count(start, part[-1]), lines):
            indices[at : at + len(line)] = line
        start += size
    inputs: dict[str, Array] = {"indices": indices}
    positions += [_PADDING] * (shape.tokens - len(positions))
    for at, rotary in enumerate(rotaries):
        inputs[f"angles {at}"] = rotary.angles(positions, cells)
    return inputs


@functools.lru_cache
def _sizes(shape: BatchShape) -> list[int]:
    return list(map(math.prod, shape.index_shapes))


def _slots(feeds: abc.Sequence[Feed], pool: RecurrentPool) -> list[int]:
    """Each token's (source, target). The last one and each drafted one store their state."""
    slots = []
    for sequence, tokens, _ in feeds:
        pages, drafted = sequence.pages[pool], sequence.drafted
        source = pages[0].index if sequence.tokens else _NO_STATE
        slots += [source, *[-1] * (2 * (len(tokens) - drafted) - 2), pages[-1 - drafted].index]
        for page in pages[len(pages) - drafted :]:
            slots += -1, page.index
    return slots


def _paging(feeds: abc.Sequence[Feed], pool: KeyValuePool, peek: bool) -> list[list[list[int]]]:
    """Each token's (cell, sequence, start, stop) in one line, and a line of pages for each feed.

    Positions count from a sequence's first live page, so that a window's table stays short.
    """
    rows: list[int] = []
    table: list[list[int]] = []
    layout, size = pool.layout, pool.layout.page_size
    reach = layout.kept if peek else layout.window and layout.window - 1
    for index, (sequence, tokens, _) in enumerate(feeds):
        pages, done = [page.index for page in sequence.pages[pool]], len(sequence.tokens)
        start = done - layout.first_page(done) * size
        stop, ahead, behind = start + len(tokens), False, False
        if sequence.images:
            ahead, behind = sequence.images.sight(done, sliding=bool(layout.window))
        for at in range(start, stop):
            oldest = 0 if reach is None else max(0, at - reach)
            oldest = min(oldest, start) if behind else oldest
            beyond = stop if ahead else at + (not peek)
            rows += pages[at // size] * size + at % size, index, oldest, beyond
        table.append(pages)
    return [[rows], table]
