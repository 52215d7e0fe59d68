"""Sizes one text model's segments, chunk and budget, for one way of sharing the devices."""

import contextlib
from collections import Counter, abc
from dataclasses import dataclass, replace

from opdock import OutOfMemoryError, Schedule, Split, ops
from opdock.backend import Device, DeviceInfo
from opdock_llm.modeling.architecture import Architecture, DraftHead
from opdock_llm.modeling.batch import bucket
from opdock_llm.modeling.cache_layout import CacheLayout, PoolLayout
from opdock_llm.planning.budget import SEGMENTS, CacheBudget
from opdock_llm.planning.drafting import step_rows
from opdock_llm.planning.limits import MAX_CHUNK, Limits
from opdock_llm.planning.memory_plan import TextPlan, TowerPlan
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.rooms import Reserved, rooms_of
from opdock_llm.planning.steps import StepGraphs

MAX_PLANS = 32
"""Memory is reserved for the inputs and logits of this many of the largest plans."""
DECOMPOSED_CHUNK = 64
MAX_LOGIT_ROWS, MAX_LOGIT_BYTES = 64, 16 << 20
"""The most logits from one step. Each cached plan has a buffer for its own."""
PLAN_BUFFERS = "inputs and logits"

_LOGITS_SHARE = 1 / 16
_BY_TOKEN = (ops.attention.name, ops.gated_delta.name, ops.matmul_experts.name)
"""Decomposed, these gain nothing from a long chunk, and their plans grow with it."""
_SMALL_BUFFER, _UNTILED_CHUNK = 1 << 20, 8
"""In smaller buffers no tile holds two tokens, so each token adds dozens of calls to each layer."""
_COLUMNS, _CPU_COLUMNS = 4, 32
"""Spare columns of a page table cost a GPU's kernels and a decomposition, but `cpu` skips them."""
_SEGMENT_SNAPSHOTS = 256
_SMALL_SEGMENT = 16 << 20
"""A segment need not be larger than one context, unless that is less than this."""


@dataclass(frozen=True)
class TextSizer:
    parts: ModelParts
    devices: abc.Sequence[Device]
    infos: abc.Sequence[DeviceInfo]
    """The devices' descriptions, taken once so that all candidates see the same free memory."""
    limits: Limits
    tower: TowerPlan | None = None

    @property
    def architecture(self) -> Architecture:
        return self.parts.architecture

    def graphs(self, shares: abc.Mapping[int, float]) -> StepGraphs:
        """The model's graphs, with no split yet, in segments that suit these shares of it."""
        parts, tower = self.parts, self.tower and self.tower.tower
        has_head = isinstance(parts.drafter, DraftHead)
        cache = CacheLayout.of(
            parts.architecture.caches,
            parts.architecture.recurrences,
            parts.kv_type,
            parts.page_size,
            context=parts.architecture.context_length,
            largest_step=self._largest_step,
            # A drafting head sees a whole window before the last token in the cache, and that too.
            beyond_window=2 * has_head,
        )
        on_cpu = all(self.infos[at].name == "cpu" for at in shares)
        return StepGraphs(
            parts.architecture,
            self._segmented(cache, shares),
            self.devices,
            Split(),
            _CPU_COLUMNS if on_cpu else _COLUMNS,
            tower.embeddings if tower else (),
            outputs_hidden=has_head,
        )

    def plan(self, graphs: StepGraphs) -> TextPlan:
        """The largest chunk that fits, and the budget beside it, or an `OutOfMemoryError`."""
        chunk = self._largest_chunk(graphs)
        rows, budget = self.logit_rows(chunk), self._budget(graphs, self._reserved(graphs, chunk))
        budget.check()
        return TextPlan(graphs, budget, chunk, rows, min(self.limits.parallel, rows))

    def beside(self, plan: TextPlan, more: Reserved) -> TextPlan:
        """The same plan with `more` reserved on each device, which the budget makes room for."""
        pairs = zip(plan.budget.rooms.devices, more, strict=True)
        reserved = [Counter(room.reserved) + Counter(extra) for room, extra in pairs]
        (budget := self._budget(plan.graphs, reserved)).check()
        return replace(plan, budget=budget)

    def logit_rows(self, chunk: int, max_buffer: int | None = None) -> int:
        """The most rows of logits that one step may give, which is a power of two."""
        size = min(MAX_LOGIT_BYTES, max_buffer or self._largest_buffer)
        rows = min(chunk, MAX_LOGIT_ROWS, size // (4 * self.architecture.vocab_size))
        return 1 << max(rows, 1).bit_length() - 1

    def estimate(self, cache: CacheLayout, shares: abc.Mapping[int, float]) -> CacheBudget:
        """The budget if the devices held nothing else, and just their shares of each page."""
        devices = range(len(self.infos))
        page_bytes = {
            pool: [round(pool.page_bytes * shares.get(at, 0)) for at in devices]
            for pool in cache.pools
        }
        rooms = rooms_of(self.infos, [{} for _ in devices], page_bytes)
        return CacheBudget(cache, self.architecture.context_length, self.limits, rooms)

    @property
    def _largest_step(self) -> int:
        return self.tower.tower.largest_step if self.tower else 1

    @property
    def _largest_buffer(self) -> int:
        return min(info.max_buffer for info in self.infos)

    def _segmented(self, cache: CacheLayout, shares: abc.Mapping[int, float]) -> CacheLayout:
        budget = self.estimate(cache, shares)
        fitting = (int(self.infos[at].free_memory / share) for at, share in shares.items())
        room = min(budget.amounts()[0], *fitting)
        largest = min(self.infos[at].max_buffer for at in shares)

        def segment_pages(pool: PoolLayout) -> int:
            most = max(-(-budget.max_length // cache.page_size), _SMALL_SEGMENT // pool.page_bytes)
            most = _SEGMENT_SNAPSHOTS if pool is cache.recurrent else most
            fair, widest = room // SEGMENTS // pool.page_bytes, max(1, *pool.table_page_bytes)
            return max(1, min(most, fair, largest // widest))

        return cache.with_segments(segment_pages)

    def _largest_chunk(self, graphs: StepGraphs) -> int:
        def decomposed(tokens: int) -> bool:
            notes = self._schedule(graphs, tokens).notes
            return any(note.kind == "decomposed" and note.op in _BY_TOKEN for note in notes)

        def fits(chunk: int) -> bool:
            # What a longer chunk takes, it must also leave for the state.
            pairs = zip(self._reserved(graphs, chunk), self._reserved(graphs, least), strict=True)
            twice = [{x: 2 * more[x] - less[x] for x in more} for more, less in pairs]
            budget = self._budget(graphs, twice)
            return not budget.overfull(budget.needs(chunk))

        least = self._largest_step
        if least > 1:  # An image that no step can divide, beside a token of each other request.
            least += min(self.limits.parallel, MAX_LOGIT_ROWS) - 1
        self._schedule(graphs, least).check_fits()
        roomy = self._largest_buffer >= _SMALL_BUFFER
        short, long = (DECOMPOSED_CHUNK, MAX_CHUNK) if roomy else (_UNTILED_CHUNK, DECOMPOSED_CHUNK)
        chunk = min(self.limits.chunk, short if decomposed(1) else long)
        while chunk > least:
            with contextlib.suppress(OutOfMemoryError):
                if fits(chunk) and (chunk <= DECOMPOSED_CHUNK or not decomposed(chunk)):
                    break
            chunk //= 2
        return max(chunk, least)

    def _schedule(self, graphs: StepGraphs, tokens: int) -> Schedule:
        return graphs.sizing_schedule(graphs.prefill_shape(tokens, self.logit_rows(tokens)))

    def _reserved(self, graphs: StepGraphs, chunk: int) -> list[dict[str, int]]:
        rows, reserved = self.logit_rows(chunk), []
        for at, needs in enumerate(self._schedule(graphs, chunk).memory):
            row, free = needs["output"] // rows, self.infos[at].free_memory
            logits = room_for_logits(row, rows, self.limits.parallel, free)
            reserved.append({"weights": needs["weight"], "scratch": needs["scratch"]})
            reserved[at][PLAN_BUFFERS] = MAX_PLANS * needs["input"] + logits
            if self.tower and self.tower.memory[at]:
                reserved[at]["vision tower"] = self.tower.memory[at]
        return reserved

    def _budget(self, graphs: StepGraphs, reserved: Reserved) -> CacheBudget:
        """With the pools as the split lays them out, which it knows once a step is scheduled."""
        page_bytes = {pool: [0] * len(self.infos) for pool in graphs.cache.pools}
        for pool, sizes in page_bytes.items():
            for name in pool.rows:
                for device, size in graphs.split.memory(pool.segment(name, 0)).items():
                    sizes[device] += size // pool.segment_pages
        rooms = rooms_of(self.infos, reserved, page_bytes)
        drafting, context = self.parts.drafting, self.architecture.context_length
        drafts = drafting.ngram or drafting.model is not None
        drafted = step_rows(drafting, self.limits.parallel) if drafts else 0
        return CacheBudget(graphs.cache, context, self.limits, rooms, drafted)


def room_for_logits(row_bytes: int, most_rows: int, usual_rows: int, free: int) -> int:
    """The bytes to keep for the outputs of cached plans.

    They make way for a plan that does not fit, so a small device keeps room for fewer of them.
    """
    cached = MAX_PLANS * bucket(min(usual_rows, most_rows)) * row_bytes
    return max(most_rows * row_bytes, min(cached, int(_LOGITS_SHARE * free)))
