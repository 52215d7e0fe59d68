"""Sizes one text model's segments, chunk and budget, for one way of sharing the devices."""

import contextlib
import math
from collections import Counter, abc
from dataclasses import dataclass, field, replace

from opdock import OutOfMemoryError, Schedule, Split, ops
from opdock.backend import Device, DeviceInfo
from opdock.dtypes import i32
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.batch import BatchShape, bucket
from opdock_llm.modeling.cache_layout import CacheLayout, PoolLayout
from opdock_llm.planning.budget import SEGMENTS, CacheBudget, FixedBudget
from opdock_llm.planning.drafting import step_rows
from opdock_llm.planning.embedding_steps import HIDDEN_STATES, room_for_pooling
from opdock_llm.planning.fixed_shapes import FixedShapes, batch_sizes, columns_for
from opdock_llm.planning.limits import MAX_CHUNK, Limits
from opdock_llm.planning.memory_plan import TextPlan, TowerPlan
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.placement import is_host
from opdock_llm.planning.rooms import Reserved, Rooms, rooms_of
from opdock_llm.planning.state_homes import StateHome, state_home
from opdock_llm.planning.steps import StepGraphs
from opdock_llm.planning.wide_shapes import WideShapes

MAX_PLANS = 32
"""Memory is reserved for the inputs, logits and programs of this many of the largest plans."""
DECOMPOSED_CHUNK = 64
MAX_LOGIT_ROWS, MAX_LOGIT_BYTES = 64, 16 << 20
"""The most logits from one step. Each cached plan has a buffer for its own."""
PLAN_BUFFERS, PROGRAMS, SCRATCH = "inputs and logits", "programs", "scratch"
PAGE_PLANS = 3
"""Each pool has a plan to copy a page, one to read one and one to write one."""

_LOGITS_SHARE = 1 / 16
_SPARE_SCRATCH, _SPARE_SCRATCH_SHARE = 64 << 20, 1 / 64
"""A GPU splits the calls of a smaller step further, and the parts may take more workspace than a
whole chunk's. Scheduling every shape would take seconds, so it gets the lesser of these too."""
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
    moves_state: bool = True
    """Whether state may lie on another device than its layers, if that one cannot use it."""
    _homes: dict[int, list[StateHome]] = field(default_factory=dict, init=False)

    @property
    def architecture(self) -> Architecture:
        return self.parts.architecture

    def graphs(self, shares: abc.Mapping[int, float]) -> StepGraphs:
        """The model's graphs, with no split yet, in segments that suit these shares of it."""
        tower, first = self.tower and self.tower.tower, 0 if 0 in shares else next(iter(shares))
        cache = self._cache().with_devices(home.device for home in self.homes(first))
        on_cpu = all(self.infos[at].name == "cpu" for at in self._keepers(shares))
        return StepGraphs(
            self.architecture,
            self._segmented(cache, shares),
            self.devices,
            Split(),
            _CPU_COLUMNS if on_cpu else _COLUMNS,
            tower.embeddings if tower else (),
            head=self.parts.head,
            fixed=self._fixed_shapes(cache, shares),
            fixed_pools=self._has_fixed_pools(shares),
            adapters=self.parts.adapters,
            texts=min(self.limits.parallel, MAX_LOGIT_ROWS),
            wide=self._wide_shapes(cache, shares),
            gives_candidates=self.infos[list(shares)[-1]].fast_top_k,
        )

    def homes(self, owner: int) -> list[StateHome]:
        """For each pool, the device that keeps the state of the layers that `owner` has."""
        if owner not in self._homes:
            cache, info = self._cache(), self.infos[owner]
            self._homes[owner] = [StateHome(owner)] * len(cache.pools)
            if self.moves_state and not is_host(info):
                # Any device but an accelerator has the primitives, whatever their shapes.
                sizes = info.batch_sizes or (1, DECOMPOSED_CHUNK)
                steps = StepGraphs(
                    self.architecture, cache, self.devices, Split(), _COLUMNS, head=self.parts.head
                )
                shape = steps.prefill_shape(1, 1)
                context = self.architecture.context_length
                longest = shape._replace(
                    tokens=min(sizes),
                    columns=columns_for(cache, min(context, self.limits.context or context), 1),
                    segments=(1 if info.batch_sizes else 2,) * len(shape.segments),
                )
                shapes = [*(shape._replace(tokens=n) for n in sizes), longest]
                graphs = [steps.graph(each) for each in (shapes if info.accelerator else [shape])]
                self._homes[owner] = [
                    state_home(self.devices, owner, graphs, pool.rows) for pool in cache.pools
                ]
        return self._homes[owner]

    def plan(self, graphs: StepGraphs) -> TextPlan:
        """The largest chunk that fits, and the budget beside it, or an `OutOfMemoryError`."""
        notes = self._schedule(graphs, 1).notes if graphs.wide else ()
        if any(note.op == ops.attention.name for note in notes):
            graphs = replace(graphs, wide=None)  # Its parts cost as much as the table is wide.
        chunk = self._largest_chunk(graphs)
        rows = self._logit_rows(graphs, chunk)
        (budget := self._budget(graphs, self._reserved(graphs, chunk))).check()
        return TextPlan(graphs, budget, chunk, rows, min(self.limits.parallel, rows))

    def beside(self, plan: TextPlan, more: Reserved) -> TextPlan:
        """The same plan with `more` reserved on each device, which the budget makes room for."""
        pairs = zip(plan.budget.rooms.devices, more, strict=True)
        reserved = [Counter(room.reserved) + Counter(extra) for room, extra in pairs]
        (budget := self._budget(plan.graphs, reserved)).check()
        return replace(plan, budget=budget)

    def fix(self, plan: TextPlan, split_for: abc.Callable[[StepGraphs], Split]) -> TextPlan:
        """A plan of fixed pools with its last extents, which its budget has now decided.

        Its pools will never change size, so each is joined into as few segments as its buffers
        allow. Those are new tables, and so need a new split.
        """
        graphs, planned = plan.graphs, plan.budget
        rooms = zip(self.infos, planned.rooms.devices, strict=True)
        keepers = (info for info, room in rooms if any(room.page_bytes.values()))
        largest = min((info.max_buffer for info in keepers), default=0)

        def segment_pages(pool: PoolLayout) -> int:
            count, each = planned.segments[pool], pool.segment_pages
            most = max(1, largest // max(1, *pool.table_page_bytes) // each)
            return each * max(n for n in range(1, min(count, most) + 1) if count % n == 0)

        cache = graphs.cache.with_segments(segment_pages)
        pools = zip(planned.segments.items(), cache.pools, strict=True)
        fixed = graphs.fixed and replace(
            graphs.fixed,
            sizes=tuple(size for size in graphs.fixed.sizes if size <= plan.chunk),
            columns=columns_for(cache, planned.longest, plan.chunk),
            segments=tuple(new.segments_for(n * old.segment_pages) for (old, n), new in pools),
        )
        graphs = replace(graphs, cache=cache, fixed=fixed)
        graphs = replace(graphs, split=split_for(graphs))
        pairs = zip(planned.rooms.devices, self._reserved(graphs, plan.chunk), strict=True)
        reserved = [{**room.reserved, **own} for room, own in pairs]
        (budget := FixedBudget(planned, cache, self._rooms(graphs, reserved))).check()
        return replace(plan, graphs=graphs, budget=budget)

    def logit_rows(self, chunk: int, max_buffer: int | None = None) -> int:
        """The most rows of logits that one step may give, which is a power of two."""
        size = min(MAX_LOGIT_BYTES, max_buffer or self._largest_buffer)
        rows = min(chunk, MAX_LOGIT_ROWS, size // (4 * self.architecture.vocab_size))
        return 1 << max(rows, 1).bit_length() - 1

    def estimate(self, cache: CacheLayout, shares: abc.Mapping[int, float]) -> CacheBudget:
        """The budget if the devices held nothing else, and just their shares of each page."""
        page_bytes = {pool: [0] * len(self.infos) for pool in cache.pools}
        for at, share in shares.items():
            for pool, home in zip(cache.pools, self.homes(at), strict=True):
                page_bytes[pool][home.device] += round(pool.page_bytes * share)
        rooms = rooms_of(self.infos, [{} for _ in self.infos], page_bytes)
        fixed = self._has_fixed_pools(shares)
        return CacheBudget(cache, self.architecture.context_length, self.limits, rooms, fixed=fixed)

    @property
    def _largest_step(self) -> int:
        return self.tower.tower.largest_step if self.tower else 1

    @property
    def _least_chunk(self) -> int:
        """An image that no step can divide, beside a token of each other request."""
        if not self.architecture.causal:  # Nor can a step divide an encoder's text.
            return min(context := self.architecture.context_length, self.limits.context or context)
        least = self._largest_step
        return least + min(self.limits.parallel, MAX_LOGIT_ROWS) - 1 if least > 1 else 1

    @property
    def _largest_buffer(self) -> int:
        return min(info.max_buffer for info in self.infos)

    @property
    def _drafted(self) -> int:
        """The most tokens of drafts in one step."""
        drafting = self.parts.drafting
        drafts = drafting.ngram or drafting.mtp or drafting.model is not None
        return step_rows(drafting, self.limits.parallel) if drafts else 0

    def _cache(self) -> CacheLayout:
        keepers = [self.architecture, *filter(None, [self.parts.head])]
        return CacheLayout.of(
            {layer: cache for each in keepers for layer, cache in each.caches.items()},
            {name: shape for each in keepers for name, shape in each.recurrences.items()},
            self.parts.kv_type,
            self.parts.page_size,
            context=self.architecture.context_length,
            largest_step=self._largest_step,
            # A drafting head sees a whole window before the last token in the cache, and that too.
            beyond_window=2 * bool(self.parts.head),
        )

    def _keepers(self, shares: abc.Mapping[int, float]) -> dict[int, float]:
        """The devices that keep state, each with the share of the layers whose state it keeps."""
        keepers: dict[int, float] = {}
        for owner, share in shares.items():
            for at in {home.device for home in self.homes(owner)} or {owner}:
                keepers[at] = keepers.get(at, 0) + share
        return keepers

    def _has_fixed_pools(self, shares: abc.Mapping[int, float]) -> bool:
        has_fixed_shapes = any(self.infos[at].batch_sizes for at in shares)
        return has_fixed_shapes or any(self.infos[at].fixed_pools for at in self._keepers(shares))

    def _segmented(self, cache: CacheLayout, shares: abc.Mapping[int, float]) -> CacheLayout:
        budget, keepers = self.estimate(cache, shares), self._keepers(shares)
        fitting = (int(self.infos[at].free_memory / share) for at, share in keepers.items())
        room = min(budget.amounts()[0], *fitting)
        largest = min(self.infos[at].max_buffer for at in keepers)

        def segment_pages(pool: PoolLayout) -> int:
            most = max(-(-budget.max_length // cache.page_size), _SMALL_SEGMENT // pool.page_bytes)
            most = _SEGMENT_SNAPSHOTS if pool is cache.recurrent else most
            fair, widest = room // SEGMENTS // pool.page_bytes, max(1, *pool.table_page_bytes)
            return max(1, min(most, fair, largest // widest))

        return cache.with_segments(segment_pages)

    def _fixed_shapes(
        self, cache: CacheLayout, shares: abc.Mapping[int, float]
    ) -> FixedShapes | None:
        """The shapes that these devices ask for, with extents that stand in until `fix`."""
        if not (sizes := batch_sizes(self.infos[at] for at in shares)):
            return None
        least = self._least_chunk
        if sizes[-1] < least:
            sizes.append(least)
        fitting = [size for size in sizes if size <= min(self.limits.chunk, MAX_CHUNK)]
        chunk = max([*fitting, min(size for size in sizes if size >= least)])
        sizes = [size for size in sizes if size <= chunk]
        # Logits may pass their usual limit, where the size below it would starve the requests.
        usual, row = self.logit_rows(chunk), 4 * self.architecture.vocab_size
        needed = min(usual, max(self.limits.parallel, self._drafted))
        options = [size for size in sizes if size * row <= self._largest_buffer] or sizes[:1]
        enough = min((size for size in options if size >= needed), default=options[-1])
        rows = max([enough, *(size for size in options if size <= usual)])
        columns = columns_for(cache, self.estimate(cache, shares).longest, chunk)
        parallel = min(self.limits.parallel, rows)
        return FixedShapes(tuple(sizes), rows, parallel, columns, (1,) * len(cache.pools))

    def _wide_shapes(
        self, cache: CacheLayout, shares: abc.Mapping[int, float]
    ) -> WideShapes | None:
        """They need a device that asks for them, and no other but `cpu`."""
        infos = [self.infos[at] for at in shares if self.infos[at].name != "cpu"]
        if not infos or not all(x.attention_follows_spans and not x.batch_sizes for x in infos):
            return None
        if not self.architecture.causal:
            return None
        context = self.architecture.context_length
        chunk = max(min(self.limits.chunk, MAX_CHUNK), self._least_chunk)
        widest = columns_for(cache, min(context, self.limits.context or context), chunk)
        return WideShapes(min(self.limits.parallel, self.logit_rows(chunk)), widest)

    def _largest_chunk(self, graphs: StepGraphs) -> int:
        def decomposed(tokens: int) -> bool:
            notes = self._schedule(graphs, tokens).notes
            return any(note.kind == "decomposed" and note.op in _BY_TOKEN for note in notes)

        def fits(chunk: int) -> bool:
            # What a longer chunk takes, it must also leave for the state.
            pairs = zip(self._reserved(graphs, chunk), self._reserved(graphs, least), strict=True)
            twice = [{x: 2 * more[x] - less.get(x, 0) for x in more} for more, less in pairs]
            budget = self._budget(graphs, twice)
            return not budget.overfull(budget.needs(chunk))

        least, fixed = self._least_chunk, graphs.fixed
        if fixed:
            least = min(size for size in fixed.sizes if size >= least)
        self._schedule(graphs, least).check_fits()
        roomy = self._largest_buffer >= _SMALL_BUFFER
        short, long = (DECOMPOSED_CHUNK, MAX_CHUNK) if roomy else (_UNTILED_CHUNK, DECOMPOSED_CHUNK)
        most = min(self.limits.chunk, short if decomposed(1) else long)
        halved = (most >> halvings for halvings in range(most.bit_length()))
        for chunk in reversed(fixed.sizes) if fixed else halved:
            if least < chunk <= most:
                with contextlib.suppress(OutOfMemoryError):
                    if fits(chunk) and (chunk <= DECOMPOSED_CHUNK or not decomposed(chunk)):
                        return chunk
        return least

    def _logit_rows(self, graphs: StepGraphs, chunk: int) -> int:
        return min(chunk, graphs.fixed.max_logit_rows) if graphs.fixed else self.logit_rows(chunk)

    def _schedule(self, graphs: StepGraphs, tokens: int) -> Schedule:
        rows = self._logit_rows(graphs, tokens)
        return graphs.sizing_schedule(graphs.prefill_shape(tokens, rows))

    def _reserved(self, graphs: StepGraphs, chunk: int) -> list[dict[str, int]]:
        largest, rows = self._schedule(graphs, chunk), self._logit_rows(graphs, chunk)
        if graphs.fixed:
            shapes = (shape for shape in graphs.fixed.shapes if shape.tokens <= chunk)
            schedules = [graphs.sizing_schedule(shape) for shape in shapes]
        else:
            schedules = [largest, self._schedule(graphs, 1)]
        warmed = []
        if wide := graphs.wide:  # A wider table may take a larger workspace.
            warmed = wide.every(chunk, min(self._drafted, rows), wide.widest, ())
            for tokens in chunk, (count := min(chunk, wide.parallel)):
                shape = graphs.shape(tokens, 1, count, wide.widest)
                schedules.append(graphs.sizing_schedule(shape))
        # A device may take a weight at one size of step, and repack it or leave it at another.
        beside = [each.memory_beside(largest, *schedules[:at]) for at, each in enumerate(schedules)]
        programs, reserved = self._programs(graphs, chunk, schedules, len(warmed)), []
        pooling = room_for_pooling(graphs, self.parts.pooling, chunk, self.infos, MAX_PLANS)
        for at, needs in enumerate(largest.memory):
            every = [memory[at] for memory in beside]
            if graphs.fixed:
                buffers = sum(x["input"] + x["output"] for x in every)
            else:
                row, free = needs["output"] // rows, self.infos[at].free_memory
                logits = room_for_logits(row, rows, self.limits.parallel, free)
                logits *= self.architecture.causal
                buffers = MAX_PLANS * needs["input"] + logits
                buffers += _room_for_shapes(warmed, needs["input"] / chunk, row, free)
            weights = needs["weight"] + sum(x["weight"] for x in every)
            scratch = max(x["scratch"] for x in every)
            if wide and scratch and (info := self.infos[at]).attention_follows_spans:
                scratch += min(_SPARE_SCRATCH, int(_SPARE_SCRATCH_SHARE * info.total_memory))
            reserved.append({"weights": weights, SCRATCH: scratch, PLAN_BUFFERS: buffers})
            if pooling[at]:
                reserved[at][HIDDEN_STATES] = pooling[at]
            if programs[at]:
                reserved[at][PROGRAMS] = programs[at]
            if self.tower and self.tower.memory[at]:
                reserved[at]["vision tower"] = self.tower.memory[at]
        return reserved

    def _programs(
        self, graphs: StepGraphs, chunk: int, steps: abc.Sequence[Schedule], warmed: int
    ) -> list[int]:
        """By device, what the programs of all cached plans may hold, given those of `steps`.

        So many `warmed` plans are kept beside the usual ones.
        """

        def sizes(schedules: abc.Iterable[Schedule]) -> list[tuple[int, ...]]:
            return [*zip(*([x["program"] for x in s.memory] for s in schedules), strict=True)]

        if not any(map(any, sizes(steps))):
            return [0] * len(self.infos)
        if graphs.fixed:
            copies = [graphs.schedule(graphs.page_copy(pool)) for pool in graphs.cache.pools]
            return [sum(each) for each in sizes([*steps, *copies * PAGE_PLANS])]
        # A program may grow with the segments that it binds, up to those of an empty device.
        segments = tuple(self._budget(graphs, [{} for _ in self.infos]).segments.values())
        shape = graphs.prefill_shape(chunk, self.logit_rows(chunk))._replace(segments=segments)
        largest = map(max, sizes([*steps, graphs.sizing_schedule(shape)]))
        return [(MAX_PLANS + warmed) * size for size in largest]

    def _rooms(self, graphs: StepGraphs, reserved: Reserved) -> Rooms:
        """With the pools as the split lays them out, which it knows once a step is scheduled."""
        page_bytes = {pool: [0] * len(self.infos) for pool in graphs.cache.pools}
        for pool, sizes in page_bytes.items():
            for name in pool.rows:
                for device, size in graphs.split.memory(pool.segment(name, 0)).items():
                    sizes[device] += size // pool.segment_pages
        return rooms_of(self.infos, reserved, page_bytes)

    def _budget(self, graphs: StepGraphs, reserved: Reserved) -> CacheBudget:
        rooms, context = self._rooms(graphs, reserved), self.architecture.context_length
        fixed = graphs.fixed_pools
        return CacheBudget(graphs.cache, context, self.limits, rooms, self._drafted, fixed=fixed)


def _room_for_shapes(
    shapes: abc.Sequence[BatchShape], token_bytes: float, row_bytes: int, free: int
) -> int:
    """The bytes to keep for the inputs and outputs of a plan of each shape."""
    indices = sum(i32.nbytes(math.prod(part)) for x in shapes for part in x.index_shapes)
    inputs = math.ceil(token_bytes * sum(x.tokens for x in shapes)) + indices * bool(token_bytes)
    return min(inputs + row_bytes * sum(x.logit_rows for x in shapes), int(_LOGITS_SHARE * free))


def room_for_logits(row_bytes: int, most_rows: int, usual_rows: int, free: int) -> int:
    """The bytes to keep for the outputs of cached plans.

    They make way for a plan that does not fit, so a small device keeps room for fewer of them.
    """
    cached = MAX_PLANS * bucket(min(usual_rows, most_rows)) * row_bytes
    return max(most_rows * row_bytes, min(cached, int(_LOGITS_SHARE * free)))
