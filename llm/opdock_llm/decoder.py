"""Runs an architecture over paged sequences, with one cached plan for each shape of batch."""

import contextlib
import threading
from collections import abc

import numpy as np

from opdock import DType, Graph, OutOfMemoryError, Plan, Schedule, Scheduler, ops
from opdock.backend import Array
from opdock_llm.architecture import Architecture
from opdock_llm.batch import Batch, Feed, Shape, pack
from opdock_llm.pages import PAGE_SIZE, PagePool, Sequence

MAX_CHUNK = 512
DECOMPOSED_CHUNK = 64
"""Decomposed attention gains nothing from a longer chunk, and its plans grow with it."""
MAX_WANTED = 64
"""Rows of logits in one step. Each is as long as the vocabulary."""


class Decoder:
    """Making one allocates nothing, but refuses a model that does not fit."""

    def __init__(self, architecture: Architecture, scheduler: Scheduler, kv_type: DType) -> None:
        self.architecture, self.scheduler = architecture, scheduler
        self.lock = threading.RLock()
        """Guards the pool."""
        max_buffer = scheduler.devices[0].info.max_buffer
        self.pool = PagePool(architecture.caches, kv_type, architecture.context_length, max_buffer)
        self._schedules: dict[Shape, Schedule] = {}
        self.chunk = self._largest_chunk()
        """The most tokens in one step."""
        rows = min(self.chunk, MAX_WANTED, max_buffer // (4 * architecture.vocab_size))
        self.max_wanted = 1 << max(rows, 1).bit_length() - 1

    def schedule(self, tokens: int) -> Schedule:
        """The schedule of a first step of `tokens`."""
        shape = self._first_step(tokens)
        if shape not in self._schedules:
            self._schedules[shape] = self.scheduler.schedule(self._graph(shape))
        return self._schedules[shape]

    def load(self) -> None:
        """Load the weights, and take the scratch memory of the largest step."""
        for tokens in self.chunk, 1:
            self._plan(self._first_step(tokens))

    def step(self, feeds: abc.Sequence[Feed]) -> Array:
        """Extend each sequence, or on failure none, and give the wanted logits in order."""
        with self.lock:
            for feed in feeds:
                self.pool.reserve(feed.sequence, len(feed.tokens))
            shape, inputs = pack(feeds, self.pool, self.architecture.rotaries)
            logits = self._plan(shape).run(inputs)["logits"]
            wanted = 0
            for feed in feeds:
                feed.sequence.tokens += feed.tokens
                wanted += feed.wanted
            return logits[:wanted]

    def extend(self, sequence: Sequence, tokens: abc.Sequence[int]) -> Array:
        """Feed at least one token, chunk by chunk, and give the logits after the last."""
        for start in range(0, len(tokens), self.chunk):
            logits = self.step([Feed(sequence, tokens[start : start + self.chunk])])
        row: Array = logits[0]
        return row

    def all_logits(self, tokens: abc.Sequence[int]) -> Array:
        logits = np.empty((len(tokens), self.architecture.vocab_size), np.float32)
        sequence = Sequence()
        try:
            for start in range(0, len(tokens), self.max_wanted):
                chunk = tokens[start : start + self.max_wanted]
                logits[start : start + len(chunk)] = self.step([Feed(sequence, chunk, len(chunk))])
        finally:
            self.release(sequence)
        return logits

    def fork(self, sequence: Sequence, length: int) -> Sequence:
        with self.lock:
            return self.pool.fork(sequence, length)

    def release(self, sequence: Sequence) -> None:
        with self.lock:
            self.pool.release(sequence)

    def _largest_chunk(self) -> int:
        def decomposed(tokens: int) -> bool:
            return any(note.op == ops.attention.name for note in self.schedule(tokens).notes)

        self.schedule(1).check_fits()
        chunk = DECOMPOSED_CHUNK if decomposed(1) else MAX_CHUNK
        while chunk > 1:
            with contextlib.suppress(OutOfMemoryError):
                self.schedule(chunk).check_fits()
                if chunk <= DECOMPOSED_CHUNK or not decomposed(chunk):
                    break
            chunk //= 2
        return chunk

    def _plan(self, shape: Shape) -> Plan:
        return self.scheduler.plan(
            shape, lambda: self._schedules.pop(shape, None) or self._graph(shape)
        )

    def _first_step(self, tokens: int) -> Shape:
        pages = -(-tokens // PAGE_SIZE)
        return Shape.holding(self.pool, tokens, 1, 1, pages, pages - 1)

    def _graph(self, shape: Shape) -> Graph:
        batch = Batch(shape, self.pool, self.architecture.rotaries)
        batch.graph.output("logits", self.architecture(batch))
        return batch.graph
