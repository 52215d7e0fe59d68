"""Pages of state, shared by reference count. What a page holds for one holder never changes."""

from __future__ import annotations

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from opdock.backend import Array
from opdock.dtypes import Bytes
from opdock_llm.modeling.cache_layout import KeyValueLayout, PoolLayout
from opdock_llm.modeling.images import Spans
from opdock_llm.modeling.lora import Salt

Cells: TypeAlias = dict[str, list[Bytes]]
"""What a page holds in each table, in host memory."""

_CLOCK = itertools.count()


@dataclass(eq=False)
class Page:
    index: int
    """Its place in the pool, which changes if the pool shrinks."""
    holders: int = 1
    filled: int = 0
    """How many of its cells some holder has claimed."""
    idle_holders: int = 0
    """How many of its holders are entries of the prefix tree, and not sequences."""
    spilled: Cells | None = None
    """Its cells, while they are in host memory and it has no place in the pool."""


@dataclass(eq=False)
class Sequence:
    """Tokens, and the pages of each pool that hold their state. It can grow, but never erase."""

    tokens: list[int] = field(default_factory=list)
    pages: dict[Pool, list[Page]] = field(default_factory=dict)
    reserved: int = 0
    """How many tokens its next step has, for which it already has pages."""
    drafted: int = 0
    """How many of those are a draft. After the step, its owner commits the ones that it keeps."""
    salt: Salt = None
    """It shares state only with sequences of the same salt, which has its adapters' scales."""
    images: Spans = field(default_factory=Spans)
    """The images of its prompt, which may lie beyond its tokens so far."""
    approximate: bool = False
    """Whether any of its state was shifted from other positions. Such state is cached apart."""


class Copy(NamedTuple):
    source: int
    target: int
    cells: int


class Pool(ABC):
    """Hands out the pages of the segments that it has so far."""

    def __init__(self, layout: PoolLayout) -> None:
        self.layout, self.segments = layout, 1
        self.forget()

    @abstractmethod
    def lacks(self, pages: list[Page], length: int, count: int, draft: bool = False) -> int:
        """How many new pages a sequence of `length` tokens needs for `count` more.

        A `draft` follows tokens whose pages are reserved, and any number of its tokens may be kept.
        """

    @abstractmethod
    def extend(self, pages: list[Page], length: int, count: int, draft: bool = False) -> list[Copy]:
        """Add those pages, and give the copies that must come before the step."""

    @abstractmethod
    def trim(self, pages: list[Page], length: int, count: int, rejected: int = 0) -> None:
        """Drop the pages that no later step will read, such as those of `rejected` tokens."""

    @property
    def used(self) -> int:
        return len(self._pages)

    @property
    def capacity(self) -> int:
        return self.segments * self.layout.segment_pages

    def forget(self) -> None:
        """Take back every page, whoever holds it."""
        self.spilled = 0
        """How many of its pages are in host memory."""
        self.idle: OrderedDict[Page, int] = OrderedDict()
        """The pages in the pool that no sequence holds, oldest first, and when each was let go."""
        self._pages: dict[int, Page] = {}
        self._free: list[int] = []  # A heap: the lowest go first, so that a shrink moves few.

    def hold(self, pages: Iterable[Page], *, idle: bool = False) -> list[Page]:
        held = list(pages)
        for page in held:
            page.holders += 1
            page.idle_holders += idle
            if not idle:
                self.idle.pop(page, None)
        return held

    def drop(self, pages: list[Page], *, idle: bool = False) -> None:
        for page in reversed(pages):  # A sequence's first pages are the likeliest to be used again.
            page.holders -= 1
            page.idle_holders -= idle
            if page.spilled is not None:
                self.spilled -= not page.holders
            elif not page.holders:
                self._vacate(page)
            elif page.holders == page.idle_holders:
                self.idle.setdefault(page, next(_CLOCK))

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
        copies, stop = [], segments * self.layout.segment_pages
        for page in [page for page in self._pages.values() if page.index >= stop]:
            copies.append(Copy(page.index, heapq.heappop(self._free), page.filled))
            page.index = copies[-1].target
            self._pages[page.index] = self._pages.pop(copies[-1].source)
        self._free = sorted(index for index in self._free if index < stop)
        return copies

    def _take(self, filled: int = 0) -> Page:
        return self._seat(Page(-1, filled=filled))

    def _seat(self, page: Page) -> Page:
        page.index = heapq.heappop(self._free) if self._free else len(self._pages)
        assert page.index < self.capacity, "a page was not charged for"
        self._pages[page.index] = page
        return page

    def _vacate(self, page: Page) -> None:
        self.idle.pop(page, None)
        heapq.heappush(self._free, self._pages.pop(page.index).index)


class KeyValuePool(Pool):
    """A sequence holds only the pages that lie within the pool's window."""

    layout: KeyValueLayout

    def lacks(self, pages: list[Page], length: int, count: int, draft: bool = False) -> int:
        return self._appended(length, count) + self._forks(pages, length)

    def extend(self, pages: list[Page], length: int, count: int, draft: bool = False) -> list[Copy]:
        copies, size = [], self.layout.page_size
        if self._forks(pages, length):
            shared, pages[-1] = pages[-1], self._take()
            copies.append(Copy(shared.index, pages[-1].index, length % size))
            self.drop([shared])
        if length % size:
            pages[-1].filled = size
        pages += (self._take(size) for _ in range(self._appended(length, count)))
        pages[-1].filled = (length + count - 1) % size + 1
        return copies

    def trim(self, pages: list[Page], length: int, count: int, rejected: int = 0) -> None:
        if rejected:  # Nobody has seen their cells, so the claim on them can lapse.
            for _ in range(self._appended(length + count, rejected)):
                self.drop([pages.pop()])
            pages[-1].filled = (length + count - 1) % self.layout.page_size + 1
        if gone := self.layout.first_page(length + count) - self.layout.first_page(length):
            self.drop(pages[:gone])
            del pages[:gone]

    def cells(self, pages: list[Page], start: int, count: int) -> Array:
        """The rows of the pool's tables for so many positions of a sequence's `pages`."""
        numbers, offsets = np.divmod(np.arange(start, start + count), self.layout.page_size)
        cells: Array = np.array([x.index for x in pages])[numbers] * self.layout.page_size + offsets
        return cells

    def _appended(self, length: int, count: int) -> int:
        size = self.layout.page_size
        return (length + count - 1) // size - (length - 1) // size

    def _forks(self, pages: list[Page], length: int) -> bool:
        """Whether another holder has claimed the cells that come next in the last page."""
        filled = length % self.layout.page_size
        return bool(filled) and pages[-1].holders > 1 and pages[-1].filled > filled


class RecurrentPool(Pool):
    """A step reads a sequence's first page and writes its last, which are usually the same.

    So a snapshot is one more holder, which makes the next step write to a new page. A draft
    has a page for the state after each of its tokens, and the sequence goes on with one of them.
    """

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
