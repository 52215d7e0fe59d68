"""One step over a ragged batch: its static shape, its side of the graph, and the data for a run."""

from __future__ import annotations

import functools
import math
from collections import abc
from typing import NamedTuple

import numpy as np

from opdock import Graph, Tensor, ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_llm.modeling.rotary import Rotary
from opdock_llm.state.memory import Memory, table_names
from opdock_llm.state.pools import KeyValuePool, RecurrentPool, Sequence

_NO_STATE = -2
"""As a recurrence's source. Padding is -1, which continues from the token before."""


class Feed(NamedTuple):
    """New tokens for a sequence, of which the last `wanted` need logits."""

    sequence: Sequence
    tokens: abc.Sequence[int]
    wanted: int = 1


@functools.lru_cache
def bucket(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., so that few shapes serve every count."""
    power = _power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class Shape(NamedTuple):
    """All that a step's graph depends on."""

    tokens: int
    wanted: int
    sequences: int
    pages: tuple[int, ...]
    """The columns of each paged pool's page table."""
    segments: tuple[int, ...]
    """Of each pool."""

    @classmethod
    def holding(
        cls, memory: Memory, tokens: int, wanted: int, sequences: int, pages: abc.Iterable[int]
    ) -> Shape:
        columns = tuple(max(memory.fewest_columns, _power_of_two(count)) for count in pages)
        segments = tuple(pool.segments for pool in memory.pools)
        return cls(bucket(tokens), bucket(wanted), bucket(sequences), columns, segments)

    @classmethod
    def decoding(cls, memory: Memory, rows: int, sequences: int) -> Shape:
        """That of short sequences which want the logits of every token."""
        return cls.holding(memory, rows, rows, sequences, [1] * len(memory.paged))

    @property
    def parts(self) -> list[tuple[int, ...]]:
        """What the one i32 input holds, in order, so that a run takes one upload.

        The tokens, the wanted rows, and each token's recurrent (source, target). Then, for each
        paged pool, each token's (cell, sequence, start, stop), and the page table.
        """
        parts: list[tuple[int, ...]] = [(self.tokens,), (self.wanted,), (self.tokens, 2)]
        for columns in self.pages:
            parts += (self.tokens, 4), (self.sequences, columns)
        return parts


@functools.lru_cache
def _sizes(shape: Shape) -> list[int]:
    return list(map(math.prod, shape.parts))


class Batch:
    """What a forward pass sees of the batch. It hides padding, positions, pages and snapshots."""

    def __init__(self, shape: Shape, memory: Memory, rotaries: abc.Sequence[Rotary]) -> None:
        self.graph = graph = Graph()
        self._memory, self._segments = memory, dict(zip(memory.pools, shape.segments, strict=True))
        rest, parts = graph.input("indices", i32, (sum(_sizes(shape)),)), []
        for part in shape.parts:
            parts.append(rest[: math.prod(part)].reshape(*part))
            rest = rest[math.prod(part) :]
        self.tokens, self._wanted, self._slots, *paging = parts
        self._rows = dict(zip(memory.paged, paging[::2], strict=True))
        self._pages = dict(zip(memory.paged, paging[1::2], strict=True))
        self.hidden: Tensor | None = None
        """What the head read, once the forward pass has said. A drafter may start from it."""
        self._angles = {
            rotary: graph.input(f"angles {at}", f32, (shape.tokens, 2, len(rotary.frequencies)))
            for at, rotary in enumerate(rotaries)
        }

    def rotate(self, rotary: Rotary, x: Tensor) -> Tensor:
        """Turn `[tokens, heads, size]` by the tokens' positions."""
        angles = self._angles[rotary]
        return ops.rope(x, angles[:, 0], angles[:, 1], pairs=rotary.pairs)

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Put the tokens' keys and values into the cache of `layer`."""
        cells = self._rows[self._memory.pool_of[layer]][:, 0]
        for table, rows in zip(self._cache(layer), (k, v), strict=True):
            ops.scatter_rows(table, cells, rows)

    def attend(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        """Causal attention over the cache of `layer`, which must hold this batch already."""
        pool, (keys, values) = self._memory.pool_of[layer], self._cache(layer)
        pages, spans = self._pages[pool], self._rows[pool][:, 1:]
        return ops.attention(keys, values, q, pages, spans, page_size=pool.cells, scale=scale)

    def convolve(self, name: str, x: Tensor, weight: Tensor) -> Tensor:
        """`ops.causal_conv1d`, on the recurrence `name`."""
        return ops.causal_conv1d(self._recurrence(name), x, weight, self._slots)

    def gated_delta(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, *, heads: str
    ) -> Tensor:
        """`ops.gated_delta`, on the recurrence `name`."""
        states = self._recurrence(name)
        return ops.gated_delta(states, q, k, v, decay, beta, self._slots, heads=heads)

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that need logits. There may be none."""
        return ops.gather_rows(x, self._wanted)

    def _cache(self, layer: int) -> list[list[Tensor]]:
        pool = self._memory.pool_of[layer]
        return [pool.table(self.graph, name, self._segments[pool]) for name in table_names(layer)]

    def _recurrence(self, name: str) -> list[Tensor]:
        pool = self._memory.recurrent
        assert pool, "the architecture declares no recurrences"
        return pool.table(self.graph, name, self._segments[pool])


def pack(
    feeds: abc.Sequence[Feed],
    memory: Memory,
    rotaries: abc.Sequence[Rotary],
    parallel: int,
    *,
    peek: bool = False,
) -> tuple[Shape, dict[str, Array]]:
    """The shape and inputs of the `Batch` for `feeds`, whose pages are reserved.

    Tokens that `peek` are not stored, and see the earlier positions that their sequence keeps.
    """
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    cells: dict[int, tuple[int, int]] = {}
    for sequence, new, logits in feeds:
        done = len(sequence.tokens)
        if sequence.images:
            ids, places, offsets = sequence.images.fed(done, new)
            cells.update(enumerate(offsets, len(tokens)))
        else:
            ids, places = new, range(done, done + len(new))
        positions += places
        tokens += ids
        wanted += range(len(tokens) - logits, len(tokens))
    most = (max(len(feed.sequence.pages[pool]) for feed in feeds) for pool in memory.paged)
    rows, sequences = len(wanted), len(feeds)
    if rows and len(tokens) > sequences > 1:
        # Beside a prompt, a few idle rows cost less than a plan for each count of them.
        sequences = max(sequences, parallel)
        rows = rows if rows == len(tokens) else max(rows, sequences)
    shape = Shape.holding(memory, len(tokens), rows, sequences, most)

    parts = [tokens, wanted, _slots(feeds, memory.recurrent) if memory.recurrent else []]
    for pool, columns in zip(memory.paged, shape.pages, strict=True):
        parts += _paging(feeds, pool, columns, peek)
    indices: list[int] = []
    for values, size in zip(parts, _sizes(shape), strict=True):
        indices += _padded(values, size)
    inputs: dict[str, Array] = {"indices": np.array(indices, np.int32)}
    for at, rotary in enumerate(rotaries):
        inputs[f"angles {at}"] = rotary.angles(_padded(positions, shape.tokens), cells)
    return shape, inputs


def _slots(feeds: abc.Sequence[Feed], pool: RecurrentPool) -> list[int]:
    slots = []
    for sequence, tokens, _ in feeds:
        pages, drafted = sequence.pages[pool], sequence.drafted
        source = pages[0].index if sequence.tokens else _NO_STATE
        slots += [source, *[-1] * (2 * (len(tokens) - drafted) - 2), pages[-1 - drafted].index]
        for page in pages[len(pages) - drafted :]:
            slots += -1, page.index
    return slots


def _paging(
    feeds: abc.Sequence[Feed], pool: KeyValuePool, columns: int, peek: bool
) -> list[list[int]]:
    """Positions count from a sequence's first live page, so a window's table stays short."""
    rows: list[int] = []
    table: list[int] = []
    size, reach = pool.cells, pool.reach if peek else pool.window and pool.window - 1
    for index, (sequence, tokens, _) in enumerate(feeds):
        pages = [page.index for page in sequence.pages[pool]]
        start = len(sequence.tokens) - pool.first(len(sequence.tokens)) * size
        stop, ahead, behind = start + len(tokens), False, False
        if sequence.images:
            ahead, behind = sequence.images.sight(len(sequence.tokens), sliding=bool(pool.window))
        for at in range(start, stop):
            oldest = 0 if reach is None else max(0, at - reach)
            oldest = min(oldest, start) if behind else oldest
            beyond = stop if ahead else at + (not peek)
            rows += pages[at // size] * size + at % size, index, oldest, beyond
        table += _padded(pages, columns)
    return [rows, table]


def _padded(values: list[int], length: int) -> list[int]:
    """Padding is out of range, so it embeds as zeros, stores nothing and sees nothing."""
    return values + [-1] * (length - len(values))
