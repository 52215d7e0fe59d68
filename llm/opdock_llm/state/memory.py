"""All of a model's sequence state, within one budget of bytes.

The budget is charged for whole segments, which are what the device allocates, and before it does.
"""

from __future__ import annotations

import bisect
import functools
import operator
from collections import abc
from dataclasses import replace
from types import MappingProxyType

from opdock import DType, Graph, InputError, OutOfMemoryError, Run, Scheduler, State, format_bytes
from opdock.dtypes import f32
from opdock_llm.loading.limits import ALL_FREE, Limits
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.state.budget import SEGMENTS, Budget
from opdock_llm.state.moves import Mover
from opdock_llm.state.pools import KeyValuePool, Pool, RecurrentPool, Sequence
from opdock_llm.state.prefixes import Prefixes

PAGE_SIZE = 64

_COLUMNS, _CPU_COLUMNS = 4, 32
"""Spare columns of a page table cost a GPU's kernels and a decomposition, but `cpu` skips them."""
_GROWTH = 4
_SEGMENT_SNAPSHOTS = 256
_SMALL_SEGMENT = 16 << 20
"""A segment need not be larger than one context, unless that is less than this."""


def table_names(layer: int) -> tuple[str, str]:
    return f"the keys of layer {layer}", f"the values of layer {layer}"


class Memory:
    """`budget` bounds the pools on the devices, and `host_budget` the pages that left them.

    No device is given more of the pools than it has room for. `shares` says about how much of them
    each will hold, which sets the size of their segments.
    """

    def __init__(
        self,
        architecture: Architecture,
        scheduler: Scheduler,
        kv_type: DType,
        limits: Limits,
        page_size: int = PAGE_SIZE,
        shares: abc.Mapping[int, float] = MappingProxyType({0: 1.0}),
    ) -> None:
        self._scheduler, self._mover, self.limits = scheduler, Mover(scheduler), limits
        self.kv_type, self.shares = kv_type, shares
        self._context = min(architecture.context_length, limits.context or 1 << 62)
        self.paged, self.pool_of = _paged_pools(architecture, kv_type, page_size)
        rows = architecture.recurrences
        self.recurrent = RecurrentPool(rows, f32) if rows else None
        self.pools: tuple[Pool, ...] = (*self.paged, *filter(None, [self.recurrent]))
        full = next((pool for pool in self.paged if not pool.window), None)
        self.checkpointed = [pool for pool in self.pools if pool is not full]
        self.prefixes = Prefixes(full, self.checkpointed, page_size)
        self.pending: list[Run] = []
        """Runs that write state, and whose errors nobody has seen yet."""

        self._infos = infos = [device.info for device in scheduler.devices]
        on_cpu = all(infos[at].name == "cpu" for at in shares)
        self.fewest_columns = _CPU_COLUMNS if on_cpu else _COLUMNS
        """Of a page table. Each doubling beyond that makes all plans anew."""
        self._full_context = architecture.context_length
        expected = {
            x: [round(x.page_bytes * shares.get(at, 0)) for at in range(len(infos))]
            for x in self.pools
        }
        self.sizing = Budget(expected, self._full_context, limits, infos, [{}] * len(infos))
        self.budget, self.host_budget = self.sizing.amounts()
        room = min(self.budget, *(int(infos[at].free_memory / x) for at, x in shares.items()))
        largest = min(infos[at].max_buffer for at in shares)
        for pool in self.pools:
            most = max(-(-self._context // page_size), _SMALL_SEGMENT // pool.page_bytes)
            most = _SEGMENT_SNAPSHOTS if pool is self.recurrent else most
            fair = room // SEGMENTS // pool.page_bytes
            pool.segment_pages = max(1, min(most, fair, largest // pool.widest))

    def fit_beside(self, fixed: abc.Sequence[abc.Mapping[str, int]]) -> None:
        """Settle the budgets, now that the rest of each device's memory is planned."""
        self.sizing, insisted = (
            self._sized(fixed),
            self.sizing.tokens and self.limits.state_budget is None,
        )
        self.budget, self.host_budget = self.sizing.amounts(self.footprint(1))
        if insisted:
            self.budget = max(self.budget, self.footprint(self._context))
        self.sizing.check(
            self.budget, self._pages(self._segments(self._context if insisted else 1))
        )
        if self.budget < self.footprint(1):
            raise OutOfMemoryError(
                f"a state budget of {format_bytes(self.budget)} holds no sequence: "
                f"the shortest takes {format_bytes(self.footprint(1))}"
            )

    def cede(self, size: int) -> None:
        """Take `size` from a budget that the user stated, for another model. Then fit it again."""
        if (stated := self.limits.state_budget) is not None and stated != ALL_FREE:
            self.limits = replace(self.limits, state_budget=max(0, stated - size))

    def has_room(self, length: int, fixed: abc.Sequence[abc.Mapping[str, int]]) -> bool:
        """Whether a sequence of `length` would fit beside that much on each device."""
        return not self._sized(fixed).overfull(self._pages(self._segments(length)))

    def table_bytes(self, length: int) -> dict[State, int]:
        """By first segment, each table's size for the context asked for, or else for `length`."""
        asked = self.sizing.tokens
        pages = {x: self.sizing.pages(x, asked) if asked else x.peak(length) for x in self.pools}
        return {
            state: state.nbytes // pool.segment_pages * count
            for pool, count in pages.items()
            for state in _first_segments(pool)
        }

    @property
    def charged(self) -> int:
        return self._price({pool: pool.segments for pool in self.pools})

    @property
    def held(self) -> int:
        """The bytes of the pages that a sequence or an idle prefix holds."""
        return sum(pool.used * self.sizing.page_bytes[pool] for pool in self.pools)

    @property
    def spilled(self) -> int:
        return sum(pool.spilled * pool.page_bytes for pool in self.pools)

    def footprint(self, length: int, sequences: int = 1) -> int:
        """The least budget in which `sequences` that share nothing all reach `length`."""
        return self._price(self._segments(length, sequences))

    def longest(self) -> int:
        """The longest sequence that the model and the budget allow."""
        lengths = range(1, self._context + 1)
        return bisect.bisect_left(lengths, True, key=lambda n: not self._affords(self._segments(n)))

    def allows(self, goals: abc.Mapping[Sequence, int]) -> bool:
        """Whether these sequences can all grow to these lengths, if nothing else is kept."""

        def pages(pool: Pool) -> int:
            more = (max(0, pool.peak(n) - len(x.pages[pool])) for x, n in goals.items())
            return len({page for x in goals for page in x.pages[pool]}) + sum(more)

        return self._affords({pool: pool.segments_for(pages(pool)) for pool in self.pools})

    def begin(self) -> Sequence:
        return Sequence([], {pool: [] for pool in self.pools})

    def fork(self, sequence: Sequence) -> Sequence:
        pages = {pool: pool.hold(held) for pool, held in sequence.pages.items()}
        return Sequence(list(sequence.tokens), pages, salt=sequence.salt, images=sequence.images)

    def release(self, sequence: Sequence) -> None:
        """Take back all of its pages, which leaves it empty."""
        for pool, pages in sequence.pages.items():
            pool.drop(pages)
            pages.clear()
        sequence.tokens, sequence.reserved, sequence.drafted = [], 0, 0

    def reserve(self, sequence: Sequence, count: int, *, draft: bool = False) -> bool:
        """Give it the pages for `count` more tokens, at the cost of idle prefixes, if they fit.

        A `draft` follows the tokens that it has reserved for, in the same step.
        """
        length, held = len(sequence.tokens) + sequence.reserved, sequence.pages
        if not self._make_room(lambda pool: pool.lacks(held[pool], length, count, draft)):
            return False
        for pool, pages in held.items():
            if copies := pool.extend(pages, length, count, draft):
                self.pending += self._mover.copy(pool, copies)
        sequence.reserved += count
        sequence.drafted = count if draft else 0
        return True

    def fetch(self, sequence: Sequence) -> bool:
        """Bring back its spilled pages, if they fit. Each leaves room on the host for another."""
        for pool, pages in sequence.pages.items():
            for page in (page for page in pages if page.spilled is not None):
                if not self._make_room(functools.partial(operator.is_, pool)):
                    return False
                self.pending += self._mover.write(pool, page, pool.readmit(page))
        return True

    def commit(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """The step that it reserved for has been submitted. `tokens` lack a rejected draft."""
        for pool, pages in sequence.pages.items():
            pool.trim(pages, len(sequence.tokens), len(tokens), sequence.reserved - len(tokens))
        sequence.tokens += tokens
        sequence.reserved = sequence.drafted = 0

    def settle(self) -> None:
        """Wait for the pending runs, and raise the first one's error."""
        runs, self.pending = self.pending, []
        for run in runs:
            run.result()

    def grow(self) -> None:
        """Take the first step of growth now, so that it does not undo the first plans."""
        self._resize(self._ahead({pool: pool.segments for pool in self.pools}, self.pools))

    def evict_all(self) -> None:
        """Drop every idle prefix, and give the device back all that is then unused."""
        while self.prefixes.evict():
            pass
        for pool in self.pools:
            self._shrink(pool, pool.segments_for(pool.used))

    def reset(self) -> None:
        """After a failed run or an interrupt no page can be trusted, so every sequence is void."""
        self.pending = []
        self.prefixes.forget()
        for pool in self.pools:
            pool.forget()
            self._shrink(pool, 1)

    def _make_room(self, lacking: abc.Callable[[Pool], int]) -> bool:
        """Whether each pool has, or can get, free places for the pages that it lacks."""
        while True:
            wanted = {pool: pool.used + lacking(pool) for pool in self.pools}
            if all(n <= pool.segments * pool.segment_pages for pool, n in wanted.items()):
                return True
            # Each pool keeps a spare segment while it can, lest two trade one back and forth.
            least = {pool: pool.segments_for(n) for pool, n in wanted.items()}
            easy = {pool: n + (n < pool.segments) for pool, n in least.items()}
            if self._affords(easy):
                self._resize(self._ahead(easy, [x for x in self.pools if easy[x] > x.segments]))
            elif not (self._spill() or self.prefixes.evict()):
                if not self._affords(least):
                    return False
                self._resize(least)

    def _ahead(self, least: dict[Pool, int], growing: abc.Iterable[Pool]) -> dict[Pool, int]:
        """Any growth makes all plans anew, so within its share a pool grows by leaps."""
        leap = {pool: max(segments, pool.segments) for pool, segments in least.items()}
        for pool in growing:
            share = self.budget // len(self.pools) // self._price({pool: 1})
            leap[pool] = max(leap[pool], min(_GROWTH * pool.segments, share))
        return leap if self._affords(leap) else least

    def _spill(self) -> bool:
        """Move the idle page that was used longest ago to the host, if that has room."""
        if self.spilled >= self.host_budget:
            return False
        idle = [(pool, page) for pool in self.pools for page in pool.idle_pages()]
        if not idle:
            return False
        pool, page = min(idle, key=lambda each: each[1].last_used)
        if self.spilled + pool.page_bytes > self.host_budget:
            return False
        pool.spill(page, self._mover.read(pool, page))
        return True

    def _sized(self, fixed: abc.Sequence[abc.Mapping[str, int]]) -> Budget:
        """With the pools as the scheduler's split has laid them."""
        page_bytes = {pool: [0] * len(self._infos) for pool in self.pools}
        for pool, sizes in page_bytes.items():
            for state in _first_segments(pool):
                for device, size in self._scheduler.split.memory(state).items():
                    sizes[device] += size // pool.segment_pages
        return Budget(page_bytes, self._full_context, self.limits, self._infos, fixed)

    def _segments(self, length: int, sequences: int = 1) -> dict[Pool, int]:
        return {pool: pool.segments_for(sequences * pool.peak(length)) for pool in self.pools}

    def _pages(self, segments: abc.Mapping[Pool, int]) -> dict[Pool, int]:
        return {pool: count * pool.segment_pages for pool, count in segments.items()}

    def _price(self, segments: abc.Mapping[Pool, int]) -> int:
        return sum(n * max(1, self.sizing.page_bytes[x]) for x, n in self._pages(segments).items())

    def _affords(self, segments: abc.Mapping[Pool, int]) -> bool:
        """Whether these are within the budget, and each device's part of them within its room."""
        if self._price(segments) > self.budget:
            return False
        least = all(count == 1 for count in segments.values())  # `fit_beside` has seen to those.
        return least or not self.sizing.crowded(self._pages(segments))

    def _resize(self, least: abc.Mapping[Pool, int]) -> None:
        """Grow each pool to at least these segments, after shrinking others to pay for it."""
        planned = {pool: max(pool.segments, segments) for pool, segments in least.items()}
        for pool, segments in least.items():
            while planned[pool] > segments and not self._affords(planned):
                planned[pool] -= 1
            if planned[pool] < pool.segments:
                self._shrink(pool, planned[pool])
        for pool, segments in planned.items():
            pool.segments = segments

    def _shrink(self, pool: Pool, segments: int) -> None:
        self.pending += self._mover.copy(pool, pool.compact(segments))
        # The plans go first. One that an interrupt left cached would bind a forgotten segment.
        for state in pool.states_beyond(segments):
            self._scheduler.release(state)
        pool.shrink(segments)


def _first_segments(pool: Pool) -> list[State]:
    firsts = (pool.table(Graph(), name, 1)[0].storage for name in pool.rows)
    return [state for state in firsts if isinstance(state, State)]


def _paged_pools(
    architecture: Architecture, dtype: DType, page_size: int
) -> tuple[tuple[KeyValuePool, ...], dict[int, KeyValuePool]]:
    """A pool for each size of window, and each layer's."""
    step = architecture.largest_step
    windows: dict[int, int | None] = {}
    rows: dict[int | None, dict[str, tuple[int, int]]] = {}
    for layer, cache in architecture.caches.items():
        if cache.key_size % dtype.block or cache.value_size % dtype.block:
            raise InputError(
                f"a {dtype} KV cache needs heads in multiples of {dtype.block} values, "
                f"and this model's are of {cache.key_size}; an f16 cache takes any size"
            )
        # A window that the context cannot pass is full attention, which needs no checkpoints.
        # But an image's tokens may see each other in the sliding layers alone.
        slides = cache.window and (cache.window < architecture.context_length or step > 1)
        windows[layer] = cache.window if slides else None
        shapes = (cache.heads, cache.key_size), (cache.heads, cache.value_size)
        rows.setdefault(windows[layer], {}).update(zip(table_names(layer), shapes, strict=True))
    pools = {window: KeyValuePool(x, dtype, page_size, window, step) for window, x in rows.items()}
    return tuple(pools.values()), {layer: pools[window] for layer, window in windows.items()}
