"""`CacheManager`: all of a model's sequence state, within one budget of bytes.

The budget is charged for whole segments, which are what the device allocates, and before it does.
Every plan binds every segment, so the pools change size seldom. They grow together, by leaps, to
the segments that were planned for them, and then stay as they are, whatever pages are in use.
With a fixed budget they have those segments from the start.
"""

from __future__ import annotations

import functools
from collections import abc
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from opdock import Run, Scheduler
from opdock_llm.cache.page_mover import PageMover
from opdock_llm.cache.pools import KeyValuePool, Pool, RecurrentPool, Sequence
from opdock_llm.cache.prefix_tree import PrefixTree
from opdock_llm.planning.budget import LONG_BATCH, CacheBudget

Counts: TypeAlias = dict[Pool, int]

_GROWTH = 4


class CacheManager:
    def __init__(self, budget: CacheBudget, scheduler: Scheduler) -> None:
        self.budget, self._scheduler, self._mover = budget, scheduler, PageMover(scheduler)
        layout = budget.cache
        self.paged = [KeyValuePool(pool) for pool in layout.paged]
        self.recurrent = RecurrentPool(layout.recurrent) if layout.recurrent else None
        self.pools: tuple[Pool, ...] = (*self.paged, *filter(None, [self.recurrent]))
        self.checkpointed = [pool for pool in self.pools if pool.layout in layout.checkpointed]
        full = next((pool for pool in self.pools if pool not in self.checkpointed), None)
        self.prefixes = PrefixTree(full, self.checkpointed, layout.page_size)
        self.pending: list[Run] = []
        """Runs that write state, and whose errors nobody has seen yet."""
        self._planned = {pool: budget.segments[pool.layout] for pool in self.pools}
        if budget.fixed:
            for pool, count in self._planned.items():
                pool.segments = count

    @property
    def segments(self) -> tuple[int, ...]:
        return tuple(pool.segments for pool in self.pools)

    @property
    def can_shift(self) -> bool:
        """Whether state can move to other positions: all of it is full attention, with RoPE."""
        return not self.checkpointed and all(pool.layout.can_shift for pool in self.paged)

    @property
    def allocated_bytes(self) -> int:
        return self.budget.price({pool.layout: pool.segments for pool in self.pools})

    @property
    def used_bytes(self) -> int:
        """The bytes of the pages that a sequence or an idle prefix holds on the devices."""
        return sum(pool.used * self.budget.page_bytes[pool.layout] for pool in self.pools)

    @property
    def spilled_bytes(self) -> int:
        return sum(pool.spilled * pool.layout.page_bytes for pool in self.pools)

    def allows(self, goals: abc.Mapping[Sequence, int]) -> bool:
        """Whether these sequences can all grow to these lengths, if nothing else is kept."""

        def pages(pool: Pool) -> int:
            more = (max(0, pool.layout.peak(n) - len(x.pages[pool])) for x, n in goals.items())
            return len({page for x in goals for page in x.pages[pool]}) + sum(more)

        return self._permits({pool: pages(pool) for pool in self.pools})

    def begin(self) -> Sequence:
        return Sequence([], {pool: [] for pool in self.pools})

    def fork(self, sequence: Sequence) -> Sequence:
        pages = {pool: pool.hold(held) for pool, held in sequence.pages.items()}
        return replace(sequence, tokens=list(sequence.tokens), pages=pages, reserved=0, drafted=0)

    def release(self, sequence: Sequence) -> None:
        """Take back all of its pages, which leaves it empty."""
        for pool, pages in sequence.pages.items():
            pool.drop(pages)
            pages.clear()
        sequence.tokens, sequence.reserved, sequence.drafted = [], 0, 0

    def reserve(
        self, sequence: Sequence, count: int, *, draft: bool = False, alone: bool = False
    ) -> bool:
        """Give it the pages for `count` more tokens, at the cost of idle prefixes, if they fit.

        A `draft` follows the tokens that it has reserved for, in the same step. A sequence that is
        `alone` has no other to wait for, so its pools may borrow from each other.
        """
        length, held = len(sequence.tokens) + sequence.reserved, sequence.pages
        if not self._make_room(lambda pool: pool.lacks(held[pool], length, count, draft), alone):
            return False
        for pool, pages in held.items():
            if copies := pool.extend(pages, length, count, draft):
                self.pending += self._mover.copy(pool, copies)
        sequence.reserved += count
        sequence.drafted = count if draft else 0
        return True

    def fetch(self, sequence: Sequence, *, alone: bool) -> bool:
        """Bring back its spilled pages, if they fit. Each leaves room on the host for another."""
        for pool, pages in sequence.pages.items():
            for page in (page for page in pages if page.spilled is not None):
                if not self._make_room(functools.partial(_one_page_of, pool), alone):
                    return False
                self.pending += self._mover.write(pool, page, pool.readmit(page))
        return True

    def shift(self, source: Sequence, start: int, target: Sequence) -> None:
        """Extend `target` by the tokens of `source` from `start` on, if there is room for them.

        Their state is copied, with the keys turned to their new positions.
        """
        (pool,), tokens, length = self.paged, source.tokens[start:], len(target.tokens)
        if self.reserve(target, len(tokens)):
            target.approximate = True
            sources = pool.cells(source.pages[pool], start, len(tokens))
            targets = pool.cells(target.pages[pool], length, len(tokens))
            self.pending += self._mover.shift(pool, sources, targets, length - start)
            self.commit(target, tokens)

    @contextmanager
    def lookahead(self, sequence: Sequence, count: int) -> abc.Iterator[int]:
        """Lend it full-attention cells after its one reserved token, and say how many.

        That is `count`, or none if they do not fit. They are for a drafting head's own keys and
        values, which the model's step writes again.
        """
        pool = next(pool for pool in self.paged if pool not in self.checkpointed)
        pages, length = sequence.pages[pool], len(sequence.tokens)
        if not self._make_room(lambda x: (x is pool) * pool.lacks(pages, length + 1, count), False):
            count = 0
        pool.extend(pages, length + 1, count)
        yield count
        pool.trim(pages, length, 1, rejected=count)

    def commit(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """Note that the step which it reserved for has been submitted, and has kept `tokens`."""
        for pool, pages in sequence.pages.items():
            pool.trim(pages, len(sequence.tokens), len(tokens), sequence.reserved - len(tokens))
        sequence.tokens += tokens
        sequence.reserved = sequence.drafted = 0

    def settle(self) -> None:
        """Wait for the pending runs, and raise the first one's error."""
        runs, self.pending = self.pending, []
        for run in runs:
            run.result()

    def grow(self, needed: Counts | None = None) -> bool:
        """Take all pools a leap towards their planned sizes, and say whether any has changed.

        A pool that has borrowed gives that back, once its `needed` pages fit without it.
        """

        def target(pool: Pool, planned: int) -> int:
            if pool.segments <= planned:
                return min(planned, _GROWTH * pool.segments)
            pages = needed[pool] if needed else pool.used
            return planned if pool.layout.segments_for(pages) <= planned else pool.segments

        targets = {pool: target(pool, planned) for pool, planned in self._planned.items()}
        if tuple(targets.values()) == self.segments or not self._affords(targets):
            return False
        self._resize(targets)
        return True

    def warm_up(self) -> None:
        """Build the plans that move pages."""
        for pool in self.pools:
            self._mover.prepare(pool, spills=bool(self.budget.host))

    def evict_all(self) -> None:
        """Drop every idle prefix, and give the device back all that is then unused."""
        while self.prefixes.evict():
            pass
        self._resize(_segments_for({pool: pool.used for pool in self.pools}))

    def reset(self) -> None:
        """Void every sequence, since after a failed run or an interrupt no page can be trusted."""
        self.pending = []
        self.prefixes.forget()
        for pool in self.pools:
            pool.forget()
        self._resize(dict.fromkeys(self.pools, 1))

    def _make_room(self, lacking: abc.Callable[[Pool], int], alone: bool) -> bool:
        """Whether each pool has, or can get, free places for the pages that it lacks."""
        while True:
            needed = {pool: pool.used + lacking(pool) for pool in self.pools}
            if not (short := [pool for pool, pages in needed.items() if pages > pool.capacity]):
                return True
            if self.grow(needed):
                continue
            active = {pool: pages - len(pool.idle) for pool, pages in needed.items()}
            if any(active[pool] > pool.capacity for pool in short):  # Its idle pages are too few.
                if not self._permits(active, alone):
                    # Only a lone sequence's last hope is worth the whole cache: with no other
                    # holder, its last page needs no copy.
                    if alone and self.prefixes.evict():
                        continue
                    return False
                if self._affords(_segments_for(needed)):
                    self._resize(self._rebalanced(needed))
                    continue
                short = list(self.pools)
            if not (self._spill(short) or self.prefixes.evict()):
                return False

    def _permits(self, pages: Counts, alone: bool = False) -> bool:
        """Whether the pools may hold these pages of running sequences.

        A pool may borrow beyond its share only for a lone sequence, for a long batch, or to give
        the room that the user asked for.
        """
        segments, budget = _segments_for(pages), self.budget
        within = all(n <= max(x.segments, self._planned[x]) for x, n in segments.items())
        long = any(count * pool.layout.page_size >= LONG_BATCH for pool, count in pages.items())
        tokens = budget.tokens
        promised = tokens and all(n <= budget.pages(x.layout, tokens) for x, n in pages.items())
        return bool(within or alone or long or promised) and self._affords(segments)

    def _rebalanced(self, pages: Counts) -> Counts:
        """Segments that hold these pages, as near the plan as can be. A borrower takes double."""
        least = _segments_for(pages)
        goal = {x: 2 * n if n > self._planned[x] else self._planned[x] for x, n in least.items()}
        while not self._affords(goal):
            goal[max(goal, key=lambda pool: goal[pool] - least[pool])] -= 1
        return goal

    def _spill(self, pools: list[Pool]) -> bool:
        """Move the page that has been idle longest in these pools to the host, if that has room."""
        oldest = [(pool, next(iter(pool.idle))) for pool in pools if pool.idle]
        if not oldest:
            return False
        pool, page = min(oldest, key=lambda each: each[0].idle[each[1]])
        if self.spilled_bytes + pool.layout.page_bytes > self.budget.host:
            return False
        pool.spill(page, self._mover.read(pool, page))
        return True

    def _affords(self, segments: Counts) -> bool:
        return self.budget.affords({pool.layout: count for pool, count in segments.items()})

    def _resize(self, segments: Counts) -> None:
        """Those that shrink go first, so that the budget holds throughout."""
        if self.budget.fixed:
            return
        for pool, count in sorted(segments.items(), key=lambda each: each[1] > each[0].segments):
            if count < pool.segments:
                self.pending += self._mover.copy(pool, pool.compact(count))
                for name in pool.layout.rows:
                    for index in range(count, pool.segments):
                        self._scheduler.release(pool.layout.segment(name, index))
            pool.segments = count


def _segments_for(pages: Counts) -> Counts:
    return {pool: pool.layout.segments_for(count) for pool, count in pages.items()}


def _one_page_of(wanted: Pool, pool: Pool) -> int:
    return int(pool is wanted)
