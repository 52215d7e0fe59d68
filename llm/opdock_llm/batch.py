"""One step over a ragged batch: its static shape, its side of the graph, and the data for a run."""

from __future__ import annotations

from collections import abc
from typing import NamedTuple

import numpy as np

from opdock import Graph, Tensor, ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_llm.pages import PAGE_SIZE, PagePool, Sequence
from opdock_llm.rotary import Rotary

_FEWEST_PAGES = 4
_COLUMNS = 6
"""For each token: its position, id and cell, then its span as (sequence, start, stop)."""


class Feed(NamedTuple):
    """New tokens for a sequence, of which the last `wanted` need logits."""

    sequence: Sequence
    tokens: abc.Sequence[int]
    wanted: int = 1


def bucket(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., so that few shapes serve every count."""
    power = _power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class Shape(NamedTuple):
    """All that a step's graph depends on."""

    tokens: int
    wanted: int = 1
    sequences: int = 1
    pages: int = _FEWEST_PAGES
    segments: int = 1

    @property
    def indices(self) -> int:
        """The length of the one i32 input: the tokens' rows, the wanted ones, the page table."""
        return self.tokens * _COLUMNS + self.wanted + self.sequences * self.pages

    @classmethod
    def holding(
        cls, pool: PagePool, tokens: int, wanted: int, sequences: int, pages: int, last_page: int
    ) -> Shape:
        columns = max(_FEWEST_PAGES, _power_of_two(pages))
        segments = last_page // pool.segment_pages + 1
        return cls(bucket(tokens), bucket(wanted), bucket(sequences), columns, segments)


class Batch:
    """What a forward pass sees of the batch. It hides padding, positions and pages."""

    def __init__(self, shape: Shape, pool: PagePool, rotaries: abc.Sequence[Rotary]) -> None:
        self.graph = graph = Graph()
        self._pool, self._segments = pool, shape.segments
        indices, split = graph.input("indices", i32, (shape.indices,)), shape.tokens * _COLUMNS
        rows = indices[:split].reshape(shape.tokens, _COLUMNS)
        self.tokens, self._cells, self._spans = rows[:, 1], rows[:, 2], rows[:, 3:]
        self._wanted = indices[split : split + shape.wanted]
        self._pages = indices[split + shape.wanted :].reshape(shape.sequences, shape.pages)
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
        keys, values = self._pool.tables(self.graph, layer, self._segments)
        ops.scatter_rows(keys, self._cells, k)
        ops.scatter_rows(values, self._cells, v)

    def attend(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        """Causal attention over the cache of `layer`, which must hold this batch already."""
        keys, values = self._pool.tables(self.graph, layer, self._segments)
        return ops.attention(
            keys, values, q, self._pages, self._spans, page_size=PAGE_SIZE, scale=scale
        )

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that need logits."""
        return ops.gather_rows(x, self._wanted)


def pack(
    feeds: abc.Sequence[Feed], pool: PagePool, rotaries: abc.Sequence[Rotary]
) -> tuple[Shape, dict[str, Array]]:
    """The shape and inputs of the `Batch` for `feeds`, whose pages are reserved."""
    rows: list[int] = []
    wanted: list[int] = []
    count = most = last = 0
    for index, (sequence, tokens, logits) in enumerate(feeds):
        for position, token in enumerate(tokens, len(sequence.tokens)):
            cell = sequence.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            rows += position, token, cell, index, 0, position + 1
        count += len(tokens)
        wanted += range(count - logits, count)
        most, last = max(most, len(sequence.pages)), max(last, *sequence.pages)
    shape = Shape.holding(pool, count, len(wanted), len(feeds), most, last)

    # Padding is out of range, so it embeds as zeros, stores nothing and sees nothing.
    indices = _padded(rows, shape.tokens * _COLUMNS) + _padded(wanted, shape.wanted)
    for feed in feeds:
        indices += _padded(feed.sequence.pages, shape.pages)
    inputs = {"indices": np.array(_padded(indices, shape.indices), np.int32)}
    positions = inputs["indices"][: shape.tokens * _COLUMNS : _COLUMNS]
    for at, rotary in enumerate(rotaries):
        inputs[f"angles {at}"] = rotary.angles(positions, shape.pages * PAGE_SIZE)
    return shape, inputs


def _padded(values: list[int], length: int) -> list[int]:
    return values + [-1] * (length - len(values))
