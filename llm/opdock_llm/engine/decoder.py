"""Runs an architecture over sequences, with one cached plan for each shape of batch."""

import contextlib
import gc
from collections import abc

import numpy as np

from opdock import Graph, OutOfMemoryError, Plan, Schedule, Scheduler, Workload, format_bytes, ops
from opdock.backend import Array, DeviceInfo, Purpose
from opdock.dtypes import i32
from opdock_llm.loading.limits import MAX_CHUNK
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.batch import Batch, Feed, Shape, bucket, pack
from opdock_llm.state.budget import Room
from opdock_llm.state.memory import Memory
from opdock_llm.state.pools import Pool, Sequence

MAX_PLANS = 32
DECOMPOSED_CHUNK = 64
MAX_WANTED, MAX_LOGIT_BYTES = 64, 16 << 20
"""Rows of logits in one step, and their size. Each cached plan has a buffer for its own."""

_LOGITS_SHARE = 1 / 16
_BY_TOKEN = (ops.attention.name, ops.gated_delta.name, ops.matmul_experts.name)
"""Decomposed, these gain nothing from a long chunk, and their plans grow with it."""
_SMALL_BUFFER, _UNTILED_CHUNK = 1 << 20, 8
"""In smaller buffers no tile holds two tokens, so each token adds dozens of calls to each layer."""
_LONG_CONTEXT = 4096
"""Enough positions for attention to take the kernels that it has for long contexts."""


class Decoder:
    """Making one allocates nothing, but refuses a model that does not fit.

    One thread uses it at a time. After an error from a step, call `memory.reset`.
    """

    def __init__(self, architecture: Architecture, scheduler: Scheduler, memory: Memory) -> None:
        self.architecture, self.scheduler, self.memory = architecture, scheduler, memory
        self._schedules: dict[Shape, Schedule] = {}
        self._shows_hidden = False
        self._largest_buffer = min(device.info.max_buffer for device in scheduler.devices)
        self.chunk = self._largest_chunk()
        """The most tokens in one step."""
        self.max_wanted = self._most_wanted(self.chunk)
        self.parallel = min(memory.limits.parallel, self.max_wanted)
        self.fixed = self._fixed(self.chunk)
        """For each device, the most bytes that it takes there, apart from the state."""
        memory.fit_beside(self.fixed)
        self.companions: list[abc.Callable[[], Workload]] = []
        """The workloads of its drafters."""

    @property
    def devices(self) -> list[DeviceInfo]:
        """Those that hold the model, in the order of its layers."""
        return [self.scheduler.devices[at].info for at in self.memory.shares]

    def set_aside(self, name: str, needs: Graph | abc.Sequence[int]) -> None:
        """Keep room for a companion: bytes by device, or its largest graph. Call it before `load`.

        Of a graph, only what the model does not hold already counts.
        """
        if isinstance(needs, Graph):
            memory = self.scheduler.schedule(needs).memory_beside(self.schedule(self.chunk))
            needs = [sum(each.values()) for each in memory]
        _set_aside(self.fixed, name, needs)
        self.memory.fit_beside(self.fixed)

    def plan(self, key: abc.Hashable, build: abc.Callable[[], Graph | Schedule]) -> Plan:
        """The cached plan of any graph, split as the model is. Keys are this decoder's own."""
        collecting = gc.isenabled()
        gc.disable()  # Looking for cycles among a new plan's objects would double its cost.
        try:
            return self.scheduler.plan((self.memory, key), build)
        finally:
            if collecting:
                gc.enable()

    def schedule(self, tokens: int) -> Schedule:
        """The schedule of a first step of `tokens`, with as many rows of logits as it may give."""
        shape = self._largest_step(tokens)
        if shape not in self._schedules:
            self._schedules[shape] = self.scheduler.schedule(self._graph(shape))
        return self._schedules[shape]

    def workload(self, name: str) -> Workload:
        """Its steps for each kind of batch, and those that move its pages."""
        memory, shapes = self.memory, self.shapes()

        def others() -> abc.Iterator[Schedule]:
            for shape in shapes:
                with contextlib.suppress(OutOfMemoryError):  # Then no plan of that shape can run.
                    yield self.scheduler.schedule(self._graph(shape))
            yield from (self.scheduler.schedule(_page_copy(pool)) for pool in memory.pools)

        return Workload(name, [self.schedule(self.chunk), self.schedule(1)], others, repr(shapes))

    def shapes(self) -> list[Shape]:
        """One for each padded number of tokens, of rows of logits and of sequences.

        A few more have a long context in two segments, as all of these can pick a kernel.
        """
        memory, counts = self.memory, sorted({bucket(n + 1) for n in range(self.chunk)})
        prompts = [self._largest_step(tokens) for tokens in counts]
        decodes = [Shape.decoding(memory, n, n) for n in counts if n <= bucket(self.parallel)]
        mixed = prompts[-1]._replace(sequences=bucket(self.parallel))
        length = min(_LONG_CONTEXT, self.architecture.context_length)
        long = _first_step(memory, length, 1)._replace(segments=(2,) * len(memory.pools))
        longs = [
            shape._replace(pages=long.pages, segments=long.segments)
            for shape in (decodes[0], decodes[-1], prompts[-1], mixed)
        ]
        return list(dict.fromkeys([*prompts, *decodes, mixed, *longs]))

    def show_hidden(self) -> None:
        """Make every step give what its head read, for a drafter. It must come before `load`."""
        self._shows_hidden = True
        self._schedules.clear()

    def load(self) -> None:
        """Load the weights, and take the scratch memory of the largest step."""
        for tokens in self.chunk, 1:
            self._plan(self._largest_step(tokens))
        self._schedules.clear()
        if self.architecture.tower:
            self.architecture.tower.load()

    def warm_up(self) -> None:
        """Build the plans that decode each number of requests, ahead of the first."""
        self.memory.grow()
        for count in sorted({bucket(count + 1) for count in range(self.parallel)}):
            self.prepare(count, count)

    def prepare(self, rows: int, sequences: int) -> None:
        """Build the plan of such a step of decoding, ahead of the first."""
        self._plan(Shape.decoding(self.memory, rows, sequences))

    def begin(self) -> Sequence:
        return self.memory.begin()

    def step(self, feeds: abc.Sequence[Feed]) -> Array:
        """Extend each sequence, and give the wanted logits in order. With none it only submits."""
        return self.run(feeds)["logits"]

    def run(self, feeds: abc.Sequence[Feed]) -> dict[str, Array]:
        """A step's `logits`, and after `show_hidden` the `hidden` rows that gave them."""
        memory = self.memory
        for sequence, tokens, _ in feeds:
            if not sequence.reserved and not memory.reserve(sequence, len(tokens)):
                raise OutOfMemoryError(
                    f"{len(sequence.tokens) + len(tokens)} tokens do not fit the state budget of "
                    f"{format_bytes(memory.budget)}, of which {format_bytes(memory.held)} is held"
                )
        shape, inputs = pack(feeds, memory, self.architecture.rotaries, self.parallel)
        run = self._plan(shape).submit(inputs)
        for feed in feeds:
            if not feed.sequence.drafted:
                memory.commit(feed.sequence, feed.tokens)
        if not shape.wanted:
            memory.pending.append(run)
            return {"logits": np.empty((0, self.architecture.vocab_size), np.float32)}
        memory.settle()
        wanted = sum(feed.wanted for feed in feeds)
        return {name: rows[:wanted] for name, rows in run.result().items()}

    def extend(self, sequence: Sequence, tokens: abc.Sequence[int]) -> Array:
        """Feed at least one token, chunk by chunk, and give the logits after the last."""
        for start in range(0, len(tokens), self.chunk):
            stop = start + self.chunk
            logits = self.step([Feed(sequence, tokens[start:stop], stop >= len(tokens))])
        row: Array = logits[0]
        return row

    def _largest_chunk(self) -> int:
        def decomposed(tokens: int) -> bool:
            notes = self.schedule(tokens).notes
            return any(note.kind == "decomposed" and note.op in _BY_TOKEN for note in notes)

        least = self.architecture.largest_step
        if least > 1:  # An image that no step can divide, beside a token of each other request.
            least += min(self.memory.limits.parallel, MAX_WANTED) - 1
        self.schedule(least).check_fits()
        roomy = self._largest_buffer >= _SMALL_BUFFER
        short, long = (DECOMPOSED_CHUNK, MAX_CHUNK) if roomy else (_UNTILED_CHUNK, DECOMPOSED_CHUNK)
        chunk = min(self.memory.limits.chunk, short if decomposed(1) else long)
        while chunk > least:
            with contextlib.suppress(OutOfMemoryError):
                # What a longer chunk takes, it must also leave for the state.
                pairs = zip(self._fixed(chunk), self._fixed(least), strict=True)
                twice = [{x: 2 * more[x] - less[x] for x in more} for more, less in pairs]
                fits = self.memory.has_room(chunk, twice)
                if fits and (chunk <= DECOMPOSED_CHUNK or not decomposed(chunk)):
                    break
            chunk //= 2
        return max(chunk, least)

    def _most_wanted(self, chunk: int) -> int:
        return most_wanted(self.architecture.vocab_size, chunk, self._largest_buffer)

    def _largest_step(self, tokens: int) -> Shape:
        return _first_step(self.memory, tokens, self._most_wanted(tokens))

    def _fixed(self, chunk: int) -> tuple[dict[str, int], ...]:
        most, parallel = self._most_wanted(chunk), self.memory.limits.parallel

        def parts(needs: abc.Mapping[Purpose, int], room: Room) -> dict[str, int]:
            logits = room_for_logits(needs["output"] // most, most, parallel, room.free)
            return {
                "weights": needs["weight"],
                "scratch": needs["scratch"],
                "inputs and logits": MAX_PLANS * needs["input"] + logits,
            }

        fixed = tuple(map(parts, self.schedule(chunk).memory, self.memory.sizing.devices))
        if tower := self.architecture.tower:
            _set_aside(fixed, "vision tower", tower.memory)
        return fixed

    def _plan(self, shape: Shape) -> Plan:
        return self.plan(shape, lambda: self._schedules.pop(shape, None) or self._graph(shape))

    def _graph(self, shape: Shape) -> Graph:
        return _graph(self.architecture, self.memory, shape, hidden=self._shows_hidden)


def most_wanted(vocab_size: int, chunk: int, max_buffer: int) -> int:
    """The rows of logits that one step may give."""
    rows = min(chunk, MAX_WANTED, min(MAX_LOGIT_BYTES, max_buffer) // (4 * vocab_size))
    return 1 << max(rows, 1).bit_length() - 1


def room_for_logits(row: int, most: int, parallel: int, free: int) -> int:
    """The bytes to keep for the outputs of cached plans, of which the largest has `most` rows.

    They make way for a plan that does not fit, so a small device keeps room for fewer of them.
    """
    cached = MAX_PLANS * bucket(min(parallel, most)) * row
    return max(most * row, min(cached, int(_LOGITS_SHARE * free)))


def first_graph(architecture: Architecture, memory: Memory) -> Graph:
    """That of a step of one token, which uses every weight and table."""
    return _graph(architecture, memory, _first_step(memory, 1, 1), hidden=False)


def _first_step(memory: Memory, tokens: int, wanted: int) -> Shape:
    pages = (-(-tokens // pool.cells) for pool in memory.paged)
    return Shape.holding(memory, tokens, wanted, 1, pages)


def _graph(architecture: Architecture, memory: Memory, shape: Shape, *, hidden: bool) -> Graph:
    batch = Batch(shape, memory, architecture.rotaries)
    logits = architecture(batch)
    if shape.wanted:
        batch.graph.output("logits", logits)
        if hidden and batch.hidden:
            batch.graph.output("hidden", batch.hidden)
    return batch.graph


def _page_copy(pool: Pool) -> Graph:
    graph = Graph()
    ids = graph.input("ids", i32, (2, 1))
    for name in pool.rows:
        table = pool.table(graph, name, 1)
        ops.scatter_rows(table, ids[1], ops.gather_rows(table, ids[0]))
    return graph


def _set_aside(fixed: abc.Sequence[dict[str, int]], name: str, sizes: abc.Sequence[int]) -> None:
    for parts, size in zip(fixed, sizes, strict=True):
        if size:
            parts[name] = parts.get(name, 0) + size
