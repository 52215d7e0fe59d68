"""Runs an architecture over sequences, with one cached plan for each shape of batch."""

import contextlib
import gc
from collections import abc

import numpy as np

from opdock import Graph, OutOfMemoryError, Plan, Schedule, Scheduler, format_bytes, ops
from opdock.backend import Array
from opdock_llm.architecture import Architecture
from opdock_llm.batch import Batch, Feed, Shape, bucket, pack
from opdock_llm.limits import MAX_CHUNK
from opdock_llm.state.memory import Memory
from opdock_llm.state.pools import Sequence

MAX_PLANS = 32
DECOMPOSED_CHUNK = 64
MAX_WANTED, MAX_LOGIT_BYTES = 64, 16 << 20
"""Rows of logits in one step, and their size. Each cached plan has a buffer for its own."""

_BY_TOKEN = (ops.attention.name, ops.gated_delta.name, ops.matmul_experts.name)
"""Decomposed, these gain nothing from a long chunk, and their plans grow with it."""


class Decoder:
    """Making one allocates nothing, but refuses a model that does not fit.

    One thread uses it at a time. After an error from a step, call `memory.reset`.
    """

    def __init__(self, architecture: Architecture, scheduler: Scheduler, memory: Memory) -> None:
        self.architecture, self.scheduler, self.memory = architecture, scheduler, memory
        self._schedules: dict[Shape, Schedule] = {}
        self._shows_hidden = False
        self.chunk = self._largest_chunk()
        """The most tokens in one step."""
        room, row = scheduler.devices[0].info.max_buffer, 4 * architecture.vocab_size
        rows = min(self.chunk, MAX_WANTED, min(MAX_LOGIT_BYTES, room) // row)
        self.max_wanted = 1 << max(rows, 1).bit_length() - 1
        self.parallel = min(memory.limits.parallel, self.max_wanted)
        needs = self.schedule(self.chunk).memory[0]
        self.fixed = {
            "weights": needs["weight"],
            "scratch": needs["scratch"],
            "inputs and logits": MAX_PLANS * (needs["input"] + bucket(self.parallel) * row),
        }
        """The most bytes that it takes on its first device, apart from the state."""
        memory.fit_beside(sum(self.fixed.values()))

    def schedule(self, tokens: int) -> Schedule:
        """The schedule of a first step of `tokens`."""
        shape = self._first_step(tokens)
        if shape not in self._schedules:
            self._schedules[shape] = self.scheduler.schedule(self._graph(shape))
        return self._schedules[shape]

    def show_hidden(self) -> None:
        """Make every step give what its head read, for a drafter. It must come before `load`."""
        self._shows_hidden = True
        self._schedules.clear()

    def load(self) -> None:
        """Load the weights, and take the scratch memory of the largest step."""
        for tokens in self.chunk, 1:
            self._plan(self._first_step(tokens))
        self._schedules.clear()

    def warm_up(self) -> None:
        """Build the plans that decode each number of requests, ahead of the first."""
        self.memory.grow()
        for count in sorted({bucket(count + 1) for count in range(self.parallel)}):
            self._plan(
                Shape.holding(self.memory, count, count, count, [1] * len(self.memory.paged))
            )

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

        self.schedule(1).check_fits()
        chunk = min(self.memory.limits.chunk, DECOMPOSED_CHUNK if decomposed(1) else MAX_CHUNK)
        while chunk > 1:
            with contextlib.suppress(OutOfMemoryError):
                self.schedule(chunk).check_fits()
                if chunk <= DECOMPOSED_CHUNK or not decomposed(chunk):
                    break
            chunk //= 2
        return chunk

    def _plan(self, shape: Shape) -> Plan:
        collecting = gc.isenabled()
        gc.disable()  # Looking for cycles among a new plan's objects would double its cost.
        try:
            return self.scheduler.plan(
                shape, lambda: self._schedules.pop(shape, None) or self._graph(shape)
            )
        finally:
            if collecting:
                gc.enable()

    def _first_step(self, tokens: int) -> Shape:
        pages = (-(-tokens // pool.cells) for pool in self.memory.paged)
        return Shape.holding(self.memory, tokens, 1, 1, pages)

    def _graph(self, shape: Shape) -> Graph:
        batch = Batch(shape, self.memory, self.architecture.rotaries)
        logits = self.architecture(batch)
        if shape.wanted:
            batch.graph.output("logits", logits)
            if self._shows_hidden and batch.hidden:
                batch.graph.output("hidden", batch.hidden)
        return batch.graph
