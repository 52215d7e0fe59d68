"""One step over a ragged batch: its static shape, and what a forward pass sees of it."""

from __future__ import annotations

import functools
import math
from collections import abc
from typing import NamedTuple

from opdock import Graph, State, Tensor, Weight, ops
from opdock.dtypes import f32, i32
from opdock_llm.modeling.cache_layout import CacheLayout, PoolLayout, table_names
from opdock_llm.modeling.images import FIRST_ROW
from opdock_llm.modeling.lora import AdaptedGraph, Adapters
from opdock_llm.modeling.rotary import Rotary


@functools.lru_cache
def bucket(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., so that few shapes serve every count."""
    power = power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class BatchShape(NamedTuple):
    """All that a step's graph depends on."""

    tokens: int
    logit_rows: int
    sequences: int
    columns: tuple[int, ...]
    """How many columns the page table of each paged pool has."""
    segments: tuple[int, ...]
    """How many segments each pool has."""
    embeds: bool = False
    """Whether its rows are hidden states for pooling, in the place of logits."""

    @property
    def index_shapes(self) -> list[tuple[int, ...]]:
        """The parts of the one i32 input, in order. They are joined so that a run takes one upload.

        They are the tokens, the rows that need logits, and each token's recurrent (source, target).
        Then each paged pool has each token's (cell, sequence, start, stop), and a page table.
        """
        shapes: list[tuple[int, ...]] = [(self.tokens,), (self.logit_rows,), (self.tokens, 2)]
        for columns in self.columns:
            shapes += (self.tokens, 4), (self.sequences, columns)
        return shapes


class Batch:
    """What a forward pass sees of the batch. It hides padding, positions, pages and snapshots."""

    def __init__(
        self,
        shape: BatchShape,
        cache: CacheLayout,
        rotaries: abc.Sequence[Rotary],
        image_embeddings: abc.Sequence[State] = (),
        *,
        all_hidden: bool = False,
        adapters: Adapters | None = None,
    ) -> None:
        self.graph = graph = AdaptedGraph(adapters, shape.tokens) if adapters else Graph()
        self.shape, self._cache, self._image_embeddings = shape, cache, image_embeddings
        self.takes_images = bool(image_embeddings)
        self._segments = dict(zip(cache.pools, shape.segments, strict=True))
        rest = graph.input("indices", i32, (sum(map(math.prod, shape.index_shapes)),))
        parts = []
        for part in shape.index_shapes:
            parts.append(rest[: math.prod(part)].reshape(*part))
            rest = rest[math.prod(part) :]
        self.tokens, self._logit_rows, self._slots, *paging = parts
        self._rows = dict(zip(cache.paged, paging[::2], strict=True))
        self._page_tables = dict(zip(cache.paged, paging[1::2], strict=True))
        self.hidden: Tensor | None = None
        """The last norm's output, which the forward pass sets. A drafter may start from it."""
        self.all_hidden = all_hidden
        """Whether that has a row for each token, and not just for those that need logits."""
        self._angles = {
            rotary: graph.input(f"angles {at}", f32, (shape.tokens, 2, len(rotary.frequencies)))
            for at, rotary in enumerate(rotaries)
        }

    def with_images(self, x: Tensor) -> Tensor:
        """Add the embeddings of any image tokens to those of the text, where they are zeros."""
        if not self.takes_images:
            return x
        table = [*map(self.graph.tensor, self._image_embeddings)]
        return x + ops.gather_rows(table, FIRST_ROW - self.tokens)

    def rotate(self, rotary: Rotary, x: Tensor) -> Tensor:
        """Apply RoPE to `[tokens, heads, size]`, by the tokens' positions."""
        angles = self._angles[rotary]
        return ops.rope(x, angles[:, 0], angles[:, 1], pairs=rotary.pairs)

    def positions(self, layer: int) -> Tensor:
        """Each token's position, from the spans of a layer that has no window."""
        return self._rows[self._cache.pool_of(layer)][:, 3] - 1

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Put the tokens' keys and values into the cache of `layer`."""
        pool = self._cache.pool_of(layer)
        for name, rows in zip(table_names(layer), (k, v), strict=True):
            ops.scatter_rows(self._table(pool, name), self._rows[pool][:, 0], rows)

    def attend(self, layer: int, q: Tensor, *, scale: float, sinks: Weight | None = None) -> Tensor:
        """Causal attention over the cache of `layer`, which must hold this batch already."""
        pool = self._cache.pool_of(layer)
        keys, values = (self._table(pool, name) for name in table_names(layer))
        pages, spans = self._page_tables[pool], self._rows[pool][:, 1:]
        given = self.graph.tensor(sinks) if sinks else None
        return ops.attention(
            keys, values, q, pages, spans, sinks=given, page_size=pool.page_size, scale=scale
        )

    def convolve(self, name: str, x: Tensor, weight: Tensor) -> Tensor:
        """`ops.causal_conv1d`, on the recurrence `name`."""
        return ops.causal_conv1d(self._recurrence(name), x, weight, self._slots)

    def gated_delta(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, *, heads: str
    ) -> Tensor:
        """`ops.gated_delta`, on the recurrence `name`."""
        states = self._recurrence(name)
        return ops.gated_delta(states, q, k, v, decay, beta, self._slots, heads=heads)

    def logit_rows(self, x: Tensor) -> Tensor:
        """The rows of `x` that need logits. There may be none."""
        rows = ops.gather_rows(x, self._logit_rows)
        if isinstance(self.graph, AdaptedGraph):
            self.graph.narrow(rows, self._logit_rows)
        return rows

    def _table(self, pool: PoolLayout, name: str) -> list[Tensor]:
        return pool.table(self.graph, name, self._segments[pool])

    def _recurrence(self, name: str) -> list[Tensor]:
        assert self._cache.recurrent, "the architecture declares no recurrences"
        return self._table(self._cache.recurrent, name)
