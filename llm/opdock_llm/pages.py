"""The paged cache of keys and values. A sequence can grow, or fork at a prefix. It cannot erase."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from opdock import DType, Graph, State, Tensor
from opdock_llm.architecture import KeyValues

PAGE_SIZE = 64

_SEGMENTS_PER_CONTEXT = 16
_SEGMENT_PAGES = range(16, 257)


@dataclass(eq=False)
class Sequence:
    """The tokens whose keys and values are in `pages`."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


class PagePool:
    """Pages are shared by reference count. A page has the same number in every layer.

    Each layer's pages lie in equal segments, which get memory when a plan first needs them.
    """

    def __init__(
        self, caches: Mapping[int, KeyValues], dtype: DType, context: int, max_buffer: int
    ) -> None:
        self._caches, self._dtype = caches, dtype
        widths = [c.heads * size for c in caches.values() for size in (c.key_size, c.value_size)]
        self.token_bytes = dtype.nbytes(sum(widths))
        wanted = context // PAGE_SIZE // _SEGMENTS_PER_CONTEXT
        wanted = min(max(wanted, _SEGMENT_PAGES[0]), _SEGMENT_PAGES[-1])
        self.segment_pages = max(
            1, min(wanted, max_buffer // dtype.nbytes(PAGE_SIZE * max(widths)))
        )
        self._states: dict[tuple[int, str, int], State] = {}
        self._holders: Counter[int] = Counter()
        self._free: list[int] = []  # A heap: the lowest pages go first, which keeps segments few.

    def reserve(self, sequence: Sequence, count: int) -> None:
        """Give `sequence` the pages for `count` more tokens."""
        while len(sequence.pages) * PAGE_SIZE < len(sequence.tokens) + count:
            page = heapq.heappop(self._free) if self._free else len(self._holders)
            self._holders[page] = 1
            sequence.pages.append(page)

    def fork(self, sequence: Sequence, length: int) -> Sequence:
        """A sequence that shares the full pages within the first `length` tokens of this one."""
        full = min(length, len(sequence.tokens)) // PAGE_SIZE
        self._holders.update(sequence.pages[:full])
        return Sequence(sequence.tokens[: full * PAGE_SIZE], sequence.pages[:full])

    def release(self, sequence: Sequence) -> None:
        """Take all of the pages of `sequence` back, which leaves it empty."""
        for page in sequence.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                heapq.heappush(self._free, page)
        sequence.tokens, sequence.pages = [], []

    def tables(self, graph: Graph, layer: int, segments: int) -> tuple[list[Tensor], list[Tensor]]:
        """A layer's first `segments` of keys and of values, as `[cells, heads, size]`."""
        cache = self._caches[layer]

        def segment(part: str, size: int, index: int) -> Tensor:
            key = layer, part, index
            if key not in self._states:
                # Heads come first in memory, so that one head's page is one run of bytes.
                shape = cache.heads, self.segment_pages * PAGE_SIZE, size
                self._states[key] = State(f"the {part} of layer {layer}", self._dtype, shape)
            return graph.tensor(self._states[key]).transpose(1, 0, 2)

        return (
            [segment("keys", cache.key_size, index) for index in range(segments)],
            [segment("values", cache.value_size, index) for index in range(segments)],
        )
