"""All of a model's sequence state, within one budget of bytes.

The budget is charged for whole segments, which are what the device allocates, and before it does.
"""

from __future__ import annotations

import bisect
import math
from collections import abc

import numpy as np

from opdock import DType, Graph, InputError, OutOfMemoryError, Run, Scheduler, format_bytes, ops
from opdock.dtypes import f32, i32
from opdock_llm.architecture import Architecture
from opdock_llm.state.pools import Copy, KeyValuePool, Pool, RecurrentPool, Sequence
from opdock_llm.state.prefixes import Prefixes

PAGE_SIZE = 64
ALL_FREE = -1

_SAFE_SHARE = 0.8
"""Of the memory that is free beside the model."""
_DEFAULT_CONTEXTS, _DEFAULT_BYTES = 8, 1 << 30
_SEGMENTS = 32
"""About how many make up the budget. Each new one costs new plans."""
_SEGMENT_SNAPSHOTS = 256


def table_names(layer: int) -> tuple[str, str]:
    return f"the keys of layer {layer}", f"the values of layer {layer}"


class Memory:
    """The default `budget` holds one full context, or up to 8 within 1 GiB, if that is free."""

    def __init__(
        self,
        architecture: Architecture,
        scheduler: Scheduler,
        kv_type: DType,
        budget: int | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        if budget is not None and (type(budget) is not int or budget < ALL_FREE):
            raise InputError(
                f"the state budget must be a whole number of bytes, or -1, not {budget!r}"
            )
        self._scheduler, self._info = scheduler, scheduler.devices[0].info
        self._context, self._insisted = architecture.context_length, budget not in (None, ALL_FREE)
        self.paged, self.pool_of = _paged_pools(architecture, kv_type, page_size)
        rows = architecture.recurrences
        self.recurrent = RecurrentPool(rows, f32) if rows else None
        self.pools: tuple[Pool, ...] = (*self.paged, *filter(None, [self.recurrent]))
        full = next((pool for pool in self.paged if not pool.window), None)
        self.checkpointed = [pool for pool in self.pools if pool is not full]
        self.prefixes = Prefixes(full, self.checkpointed, page_size)
        self.pending: list[Run] = []
        """Runs that write state, and whose errors nobody has seen yet."""

        if budget is None:
            several = min(self.enough(self._context, _DEFAULT_CONTEXTS), _DEFAULT_BYTES)
            budget = max(several, self.enough(self._context))
        safe = int(_SAFE_SHARE * self._info.free_memory)
        self.budget = (
            budget if self._insisted else safe if budget == ALL_FREE else min(budget, safe)
        )
        for pool in self.pools:
            most = _SEGMENT_SNAPSHOTS if pool is self.recurrent else -(-self._context // page_size)
            fair = self.budget // _SEGMENTS // pool.page_bytes
            pool.segment_pages = max(1, min(most, fair, self._info.max_buffer // pool.widest))

    def fit_beside(self, model_bytes: int) -> None:
        """Settle the budget, now that the rest of the memory is planned."""
        spare = self._info.free_memory - model_bytes
        if not self._insisted:
            self.budget = max(min(self.budget, int(_SAFE_SHARE * spare)), self.footprint(1))
        if self.budget > spare:
            raise OutOfMemoryError(
                f"a state budget of {format_bytes(self.budget)} does not fit: beside the model, "
                f"{format_bytes(max(spare, 0))} is free on {self._info.name}"
            )
        if self.budget < self.footprint(1):
            raise OutOfMemoryError(
                f"a state budget of {format_bytes(self.budget)} holds no sequence: "
                f"the shortest takes {format_bytes(self.footprint(1))}"
            )

    @property
    def charged(self) -> int:
        return sum(pool.segments * pool.segment_bytes for pool in self.pools)

    @property
    def held(self) -> int:
        """The bytes of the pages that a sequence or an idle prefix holds."""
        return sum(pool.used * pool.page_bytes for pool in self.pools)

    def footprint(self, length: int, sequences: int = 1) -> int:
        """The least budget in which `sequences` that share nothing all reach `length`."""
        return self._cost({pool: sequences * pool.peak(length) for pool in self.pools})

    def enough(self, length: int, sequences: int = 1) -> int:
        """A budget that covers such a footprint, whatever the size of its own segments."""
        pages = sum(sequences * pool.peak(length) * pool.page_bytes for pool in self.pools)
        return -(-pages * _SEGMENTS // max(1, _SEGMENTS - len(self.pools)))

    def longest(self) -> int:
        """The longest sequence that the model and the budget allow."""
        lengths = range(1, self._context + 1)
        return bisect.bisect_right(lengths, self.budget, key=self.footprint)

    def allows(self, goals: abc.Mapping[Sequence, int]) -> bool:
        """Whether these sequences can all grow to these lengths, if nothing else is kept."""

        def pages(pool: Pool) -> int:
            more = (max(0, pool.peak(n) - len(x.pages[pool])) for x, n in goals.items())
            return len({page for x in goals for page in x.pages[pool]}) + sum(more)

        return self._cost({pool: pages(pool) for pool in self.pools}) <= self.budget

    def begin(self) -> Sequence:
        return Sequence([], {pool: [] for pool in self.pools})

    def fork(self, sequence: Sequence) -> Sequence:
        pages = {pool: pool.hold(held) for pool, held in sequence.pages.items()}
        return Sequence(list(sequence.tokens), pages)

    def release(self, sequence: Sequence) -> None:
        """Take back all of its pages, which leaves it empty."""
        for pool, pages in sequence.pages.items():
            pool.drop(pages)
            pages.clear()
        sequence.tokens, sequence.reserved = [], 0

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Give it the pages for `count` more tokens, at the cost of idle prefixes, if they fit."""
        length, held = len(sequence.tokens), sequence.pages.items()
        while True:
            wanted = {pool: pool.used + pool.lacks(pages, length, count) for pool, pages in held}
            if all(n <= pool.segments * pool.segment_pages for pool, n in wanted.items()):
                break
            # Each pool keeps a spare segment while it can, lest two trade one back and forth.
            least = {pool: pool.segments_for(n) for pool, n in wanted.items()}
            easy = {pool: n + (n < pool.segments) for pool, n in least.items()}
            if self._price(easy) <= self.budget:
                self._resize(easy)
            elif not self.prefixes.evict():
                if self._price(least) > self.budget:
                    return False
                self._resize(least)
        for pool, pages in held:
            self._copy(pool, pool.extend(pages, length, count))
        sequence.reserved = count
        return True

    def commit(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """The step that it reserved for has been submitted."""
        for pool, pages in sequence.pages.items():
            pool.trim(pages, len(sequence.tokens), len(tokens))
        sequence.tokens += tokens
        sequence.reserved = 0

    def settle(self) -> None:
        """Wait for the pending runs, and raise the first one's error."""
        runs, self.pending = self.pending, []
        for run in runs:
            run.result()

    def evict_all(self) -> None:
        """Drop every idle prefix, and give the device back all that is then unused."""
        while self.prefixes.evict():
            pass
        for pool in self.pools:
            self._shrink(pool, pool.segments_for(pool.used))

    def reset(self) -> None:
        """After a failed run no page can be trusted. Every sequence so far is void."""
        self.pending = []
        self.prefixes.forget()
        for pool in self.pools:
            pool.forget()
            self._shrink(pool, 1)

    def _cost(self, pages: abc.Mapping[Pool, int]) -> int:
        return self._price({pool: pool.segments_for(n) for pool, n in pages.items()})

    def _price(self, segments: abc.Mapping[Pool, int]) -> int:
        return sum(n * pool.segment_bytes for pool, n in segments.items())

    def _resize(self, least: abc.Mapping[Pool, int]) -> None:
        """Grow each pool to at least these segments, after shrinking others to pay for it."""
        growth = sum(max(0, n - pool.segments) * pool.segment_bytes for pool, n in least.items())
        for pool, segments in least.items():
            excess = self.charged + growth - self.budget
            if excess > 0 and pool.segments > segments:
                given = math.ceil(excess / pool.segment_bytes)
                self._shrink(pool, max(segments, pool.segments - given))
        for pool, segments in least.items():
            pool.segments = max(pool.segments, segments)

    def _shrink(self, pool: Pool, segments: int) -> None:
        self._copy(pool, pool.compact(segments))
        for state in pool.shrink(segments):
            self._scheduler.release(state)

    def _copy(self, pool: Pool, copies: abc.Sequence[Copy]) -> None:
        if not copies:
            return
        widest = max(1, *(f32.nbytes(a * b) for a, b in pool.rows.values()))
        cells = max(1, min(pool.cells, self._info.max_buffer // widest))

        def build() -> Graph:
            graph = Graph()
            ids = graph.input("ids", i32, (2, cells))
            for name in pool.rows:
                table = pool.table(graph, name, pool.segments)
                ops.scatter_rows(table, ids[1], ops.gather_rows(table, ids[0]))
            return graph

        plan = self._scheduler.plan((pool, pool.segments), build)
        for source, target, count in copies:
            for start in range(0, count, cells):
                within = np.arange(start, start + cells)
                ids = np.array([[source], [target]]) * pool.cells + within
                self.pending.append(plan.submit({"ids": np.where(within < count, ids, -1)}))


def _paged_pools(
    architecture: Architecture, dtype: DType, page_size: int
) -> tuple[tuple[KeyValuePool, ...], dict[int, KeyValuePool]]:
    """A pool for each size of window, and each layer's."""
    windows: dict[int, int | None] = {}
    rows: dict[int | None, dict[str, tuple[int, int]]] = {}
    for layer, cache in architecture.caches.items():
        if cache.key_size % dtype.block or cache.value_size % dtype.block:
            raise InputError(
                f"a {dtype} KV cache needs heads in multiples of {dtype.block}, "
                f"and this model's are of {cache.key_size}"
            )
        # A window that the context cannot pass is full attention, which needs no checkpoints.
        slides = cache.window and cache.window < architecture.context_length
        windows[layer] = cache.window if slides else None
        shapes = (cache.heads, cache.key_size), (cache.heads, cache.value_size)
        rows.setdefault(windows[layer], {}).update(zip(table_names(layer), shapes, strict=True))
    pools = {window: KeyValuePool(x, dtype, page_size, window) for window, x in rows.items()}
    return tuple(pools.values()), {layer: pools[window] for layer, window in windows.items()}
