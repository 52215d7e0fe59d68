"""Pages of state, shared by reference count. What a page holds for one holder never changes."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from opdock import DType, Graph, State, Tensor
from opdock.dtypes import Bytes
from opdock_llm.vision.spans import Spans

Cells: TypeAlias = dict[str, list[Bytes]]
"""What a page holds in each table, in host memory."""


@dataclass(eq=False)
class Page:
    index: int
    """Its place in the pool, which changes if the pool shrinks."""
    holders: int = 1
    filled: int = 0
    """The cells that some holder has claimed."""
    idle_holders: int = 0
    """Those of its holders that are entries of the prefix tree, and not sequences."""
    last_used: int = 0
    spilled: Cells | None = None
    """While it has this, it has no place in the pool."""


@dataclass(eq=False)
class Sequence:
    """Tokens, and the pages of each pool that hold their state. It can grow, but never erase."""

    tokens: list[int] = field(default_factory=list)
    pages: dict[Pool, list[Page]] = field(default_factory=dict)
    reserved: int = 0
    """The tokens of its next step, for which it already has pages."""
    drafted: int = 0
    """The last of them that are a draft. After the step, its owner commits those that it keeps."""
    salt: str | None = None
    """It shares state only with sequences of the same salt."""
    images: Spans = field(default_factory=Spans)
    """Those of its prompt, which may lie beyond its tokens so far."""


class Copy(NamedTuple):
    source: int
    target: int
    cells: int


class Pool(ABC):
    """A page has the same place in each of the pool's tables, which lie in equal segments."""

    def __init__(self, rows: Mapping[str, tuple[int, int]], dtype: DType, cells: int) -> None:
        self.rows, self.dtype, self.cells = rows, dtype, cells
        """The shape of a cell in each table, its type, and the cells in a page."""
        sizes = [dtype.nbytes(cells * a * b) for a, b in rows.values()]
        self.page_bytes, self.widest = max(1, sum(sizes)), max(1, *sizes)
        self.segment_pages, self.segments = 1, 1
        self.spilled = 0
        """How many of its pages are in host memory."""
        self._states: dict[tuple[str, int], State] = {}
        self._pages: dict[int, Page] = {}
        self._free: list[int] = []  # A heap: the lowest go first, so that a shrink moves few.

    @abstractmethod
    def lacks(self, pages: list[Page], length: int, count: int, draft: bool = False) -> int:
        """The new pages that a sequence of `length` tokens needs for `count` more.

        Of a `draft`, any number may be kept. It follows tokens whose pages are reserved.
        """

    @abstractmethod
    def extend(self, pages: list[Page], length: int, count: int, draft: bool = False) -> list[Copy]:
        """Add those pages, and give the copies that must come before the step."""

    @abstractmethod
    def trim(self, pages: list[Page], length: int, count: int, rejected: int = 0) -> None:
        """Drop the pages that no later step will read, as those of `rejected` further tokens."""

    @abstractmethod
    def peak(self, length: int) -> int:
        """The most pages that one sequence holds on its way to `length`, in its shortest steps."""

    @abstractmethod
    def table(self, graph: Graph, name: str, segments: int) -> list[Tensor]:
        """As `[cells, *row]`."""

    @property
    def used(self) -> int:
        return len(self._pages)

    def segments_for(self, pages: int) -> int:
        return max(1, -(-pages // self.segment_pages))

    def hold(self, pages: Iterable[Page], *, idle: bool = False) -> list[Page]:
        held = list(pages)
        for page in held:
            page.holders += 1
            page.idle_holders += idle
        return held

    def drop(self, pages: Iterable[Page], *, idle: bool = False) -> None:
        for page in pages:
            page.holders -= 1
            page.idle_holders -= idle
            if page.holders:
                continue
            if page.spilled is None:
                self._vacate(page)
            else:
                page.spilled, self.spilled = None, self.spilled - 1

    def idle_pages(self) -> Iterator[Page]:
        """Those in the pool that no sequence holds."""
        return (page for page in self._pages.values() if page.holders == page.idle_holders)

    def spill(self, page: Page, cells: Cells) -> None:
        """Give up the place of an idle page, whose `cells` are now in host memory."""
        self._vacate(page)
        page.spilled, self.spilled = cells, self.spilled + 1

    def readmit(self, page: Page) -> Cells:
        """Give a spilled page a place again, and hand over the cells to write there."""
        cells, page.spilled, self.spilled = page.spilled, None, self.spilled - 1
        assert cells is not None
        self._seat(page)
        return cells

    def compact(self, segments: int) -> list[Copy]:
        """Move every page into the first `segments`, and give the copies that this takes."""
        copies, stop = [], segments * self.segment_pages
        for page in [page for page in self._pages.values() if page.index >= stop]:
            copies.append(Copy(page.index, heapq.heappop(self._free), page.filled))
            page.index = copies[-1].target
            self._pages[page.index] = self._pages.pop(copies[-1].source)
        self._free = sorted(index for index in self._free if index < stop)
        return copies

    def states_beyond(self, segments: int) -> list[State]:
        return [state for (_, at), state in self._states.items() if at >= segments]

    def shrink(self, segments: int) -> None:
        """Give up the segments after these, which must be empty."""
        self.segments = segments
        self._states = {key: state for key, state in self._states.items() if key[1] < segments}

    def forget(self) -> None:
        """Take back every page, whoever holds it."""
        self._pages, self._free, self.spilled = {}, [], 0

    def _take(self, filled: int = 0) -> Page:
        return self._seat(Page(-1, filled=filled))

    def _seat(self, page: Page) -> Page:
        page.index = heapq.heappop(self._free) if self._free else len(self._pages)
        assert page.index < self.segments * self.segment_pages, "a page was not charged for"
        self._pages[page.index] = page
        return page

    def _vacate(self, page: Page) -> None:
        heapq.heappush(self._free, self._pages.pop(page.index).index)

    def _segments(self, graph: Graph, name: str, count: int, *shape: int) -> list[Tensor]:
        for at in range(count):
            if (name, at) not in self._states:
                self._states[name, at] = State(name, self.dtype, shape)
        return [graph.tensor(self._states[name, at]) for at in range(count)]


class KeyValuePool(Pool):
    """The layers that share one `window`. A sequence holds only the pages within it."""

    def __init__(
        self,
        rows: Mapping[str, tuple[int, int]],
        dtype: DType,
        cells: int,
        window: int | None,
        step: int = 1,
    ) -> None:
        """`step` is the most tokens that a sequence may have to add at once."""
        super().__init__(rows, dtype, cells)
        self.window, self._step = window, step
        self.reach = window and window - 1
        """The earlier positions that a sequence keeps. A drafter may need more than the window."""

    def first(self, length: int) -> int:
        """The number of the first page that a sequence of `length` tokens keeps."""
        return 0 if self.reach is None else max(0, length - self.reach) // self.cells

    def lacks(self, pages: list[Page], length: int, count: int, draft: bool = False) -> int:
        return self._appended(length, count) + self._forks(pages, length)

    def extend(self, pages: list[Page], length: int, count: int, draft: bool = False) -> list[Copy]:
        copies = []
        if self._forks(pages, length):
            shared, pages[-1] = pages[-1], self._take()
            copies.append(Copy(shared.index, pages[-1].index, length % self.cells))
            self.drop([shared])
        if length % self.cells:
            pages[-1].filled = self.cells
        pages += (self._take(self.cells) for _ in range(self._appended(length, count)))
        pages[-1].filled = (length + count - 1) % self.cells + 1
        return copies

    def trim(self, pages: list[Page], length: int, count: int, rejected: int = 0) -> None:
        if rejected:  # Nobody has seen their cells, so the claim on them can lapse.
            for _ in range(self._appended(length + count, rejected)):
                self.drop([pages.pop()])
            pages[-1].filled = (length + count - 1) % self.cells + 1
        if gone := self.first(length + count) - self.first(length):
            self.drop(pages[:gone])
            del pages[:gone]

    def peak(self, length: int) -> int:
        whole = -(-length // self.cells)
        if self.reach is None:
            return whole
        return min(whole, -(-(self.reach + self._step - 1) // self.cells) + 1)

    def table(self, graph: Graph, name: str, segments: int) -> list[Tensor]:
        # Heads come first in memory, so that one head's page is one run of bytes.
        (heads, size), cells = self.rows[name], self.segment_pages * self.cells
        stored = self._segments(graph, name, segments, heads, cells, size)
        return [segment.transpose(1, 0, 2) for segment in stored]

    def _appended(self, length: int, count: int) -> int:
        return (length + count - 1) // self.cells - (length - 1) // self.cells

    def _forks(self, pages: list[Page], length: int) -> bool:
        """Whether another holder has claimed the cells that come next in the last page."""
        filled = length % self.cells
        return bool(filled) and pages[-1].holders > 1 and pages[-1].filled > filled


class RecurrentPool(Pool):
    """A page is all of a sequence's recurrent state. A step reads its first and writes its last.

    So a snapshot is one more holder, which makes the next step write to a new page. A draft
    has a page for the state after each of its tokens, and the sequence goes on with one of them.
    """

    def __init__(self, rows: Mapping[str, tuple[int, int]], dtype: DType) -> None:
        super().__init__(rows, dtype, cells=1)

    def lacks(self, pages: list[Page], length: int, count: int, draft: bool = False) -> int:
        return count if draft else not pages or pages[0].holders > 1

    def extend(self, pages: list[Page], length: int, count: int, draft: bool = False) -> list[Copy]:
        for _ in range(self.lacks(pages, length, count, draft)):
            pages.append(self._take(1))
        return []

    def trim(self, pages: list[Page], length: int, count: int, rejected: int = 0) -> None:
        if len(pages) > 1:
            chosen = pages.pop(-1 - rejected)
            self.drop(pages)
            pages[:] = [chosen]

    def peak(self, length: int) -> int:
        return 1

    def table(self, graph: Graph, name: str, segments: int) -> list[Tensor]:
        return self._segments(graph, name, segments, self.segment_pages, *self.rows[name])
