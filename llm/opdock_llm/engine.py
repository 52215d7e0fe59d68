"""Continuous batching: every step serves all running requests, within the state budget."""

from __future__ import annotations

import threading
from collections import abc, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opdock import InputError, OpdockError, OutOfMemoryError, format_bytes
from opdock.backend import Array
from opdock_llm.batch import Feed
from opdock_llm.decoder import Decoder
from opdock_llm.request import Finish, Request
from opdock_llm.state.pools import Sequence

CHECKPOINT_SPACING = 2048
TEMPLATE_TAIL = 8
"""The next turn of a chat may rewrite a prompt's last tokens, so one checkpoint comes before."""

_WORTH_A_CHECKPOINT = 64
_HEADROOM = 64
"""Tokens that each running request must have room to add, before another joins them."""


def _likeliest(logits: Array) -> int:
    return int(logits.argmax())


@dataclass(eq=False)
class _Job:
    request: Request
    tokens: list[int]
    """The prompt, and then the reply so far."""
    longest: int
    sampler: abc.Callable[[Array], int]
    stop: abc.Container[int]
    sequence: Sequence = field(default_factory=Sequence)
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which to store its state, the last first."""
    started: bool = False
    suspect: bool = False
    """It was in a step that failed, so it runs alone until it has its next token."""


class Engine:
    """Get one from `Model.engine`. It has no thread: whoever waits for a token runs the steps.

    Any thread may call it, and requests from all of them share steps.
    """

    def __init__(self, decoder: Decoder, parallel: int) -> None:
        self._decoder, self._memory = decoder, decoder.memory
        self._parallel = min(parallel, decoder.max_wanted)
        self.context_length = self._memory.longest()
        """The longest sequence that the model and the budget allow."""
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        """Oldest first."""
        self._submitted: list[_Job] = []
        self._changed, self._busy = threading.Condition(), False

    @property
    def budget(self) -> int:
        return self._memory.budget

    @property
    def charged(self) -> int:
        """The bytes of state that are allocated. They never pass `budget`."""
        return self._memory.charged

    @property
    def held(self) -> int:
        """Those of them that requests and idle prefixes use."""
        return self._memory.held

    def submit(
        self,
        prompt: ArrayLike,
        *,
        max_tokens: int | None = None,
        sampler: abc.Callable[[Array], int] = _likeliest,
        stop: abc.Container[int] = (),
    ) -> Request:
        """Queue a request. `sampler` turns each row of logits into a token, within the step."""
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 0):
            raise InputError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
        if not (tokens := self._checked(prompt)):
            raise InputError("the prompt is empty")
        longest, request = self.context_length + 1, Request(self)  # The last token is never fed.
        if max_tokens == 0:
            request.finish = "length"
            return request
        longest = longest if max_tokens is None else min(longest, len(tokens) + max_tokens)
        with self._changed:
            self._submitted.append(_Job(request, tokens, longest, sampler, stop))
        return request

    def step(self) -> bool:
        """Run one batch, and say whether any request is still unfinished."""
        with self._turn():
            self._step()
        return bool(self._submitted or self._waiting or self._running)

    def logits(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """The logits after each of `tokens`. It neither reads the cache nor adds to it."""
        ids, decoder = self._checked(tokens), self._decoder
        logits = np.empty((len(ids), decoder.architecture.vocab_size), np.float32)
        with self._turn(), self._recovering():
            sequence = decoder.begin()
            while (done := len(sequence.tokens)) < len(ids):
                count = self._reserve(sequence, min(decoder.max_wanted, len(ids) - done))
                rows = slice(done, done + count)
                logits[rows] = decoder.step([Feed(sequence, ids[rows], count)])
            self._memory.release(sequence)
        return logits

    def evict(self) -> None:
        """Drop every idle prefix, and free its memory."""
        with self._turn(), self._recovering():
            self._memory.evict_all()

    def _run_until(self, ready: abc.Callable[[], bool]) -> None:
        while not ready():
            with self._turn(unless=ready) as mine:
                if mine:
                    self._step()

    def _reap_if_idle(self) -> None:
        with self._changed:
            if not self._busy:
                self._reap()

    @contextmanager
    def _turn(self, unless: abc.Callable[[], bool] = lambda: False) -> abc.Iterator[bool]:
        """The sole use of the decoder. Unlike a lock, it lets a thread go once its token is in."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy or unless())
            if mine := not self._busy and not unless():
                self._reap()
                self._busy = True
        try:
            yield mine
        finally:
            if mine:
                with self._changed:
                    self._busy = False
                    self._reap()

    def _reap(self) -> None:
        """Take in the new requests, and end the cancelled ones."""
        self._busy = True  # A finalizer may cancel at any moment.
        self._waiting += self._submitted
        self._submitted.clear()
        for job in [x for x in (*self._running, *self._waiting) if x.request._cancelled]:
            self._finish(job, "cancelled")
        self._busy = False
        self._changed.notify_all()

    @contextmanager
    def _recovering(self) -> abc.Iterator[None]:
        """After an error, the running requests start again from their tokens."""
        try:
            yield
        except BaseException:
            self._waiting.extendleft(reversed(self._running))
            self._running = []
            self._memory.reset()
            raise

    def _step(self) -> None:
        batch: list[_Job] = []
        try:
            with self._recovering():
                self._admit()
                batch += self._running
                if feeds := self._feeds():
                    rows = iter(self._decoder.step(list(feeds.values())))
                    for job, feed in feeds.items():
                        self._advance(job, next(rows) if feed.wanted else None)
        except Exception as error:
            if not batch:
                raise
            for job in (job for job in batch if not job.request.finish):
                if job.suspect and len(batch) == 1:
                    self._finish(job, "failed", error)
                job.suspect = True

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._parallel:
            job = self._waiting[0]
            if self._running and (job.suspect or self._running[0].suspect):
                return
            job.sequence, seen = self._memory.prefixes.restore(job.tokens[:-1])
            together = (*self._running, job)
            goals = {x.sequence: min(len(x.tokens) + _HEADROOM, x.longest - 1) for x in together}
            if self._running and not self._memory.allows(goals):
                self._memory.release(job.sequence)
                return
            done, end = len(job.sequence.tokens), len(job.tokens)
            points = {end}
            if self._memory.checkpointed:
                # A repeat of this prompt needs logits, so it can resume only before the last token.
                points = {*range(0, end, CHECKPOINT_SPACING), end - 1 - TEMPLATE_TAIL, end - 1}
                if seen - done >= _WORTH_A_CHECKPOINT:
                    points.add(seen)  # Where two prompts part, as after a system prompt.
            job.checkpoints = sorted((point for point in points if point > done), reverse=True)
            if not job.started:
                job.started, job.request.reused = True, done
            self._running.append(self._waiting.popleft())

    def _feeds(self) -> dict[_Job, Feed]:
        """A token for each request, and the rest of the chunk for the oldest prompts."""
        feeds: dict[_Job, Feed] = {}
        spare = self._decoder.chunk - len(self._running)
        while len(feeds) < len(self._running):
            job = self._running[len(feeds)]
            done, until = len(job.sequence.tokens), (job.checkpoints or [len(job.tokens)])[-1]
            if count := self._reserve(job.sequence, min(until - done, 1 + spare), job):
                tokens = job.tokens[done : done + count]
                feeds[job] = Feed(job.sequence, tokens, done + count == len(job.tokens))
                spare -= count - 1
        return feeds

    def _reserve(self, sequence: Sequence, most: int, owner: _Job | None = None) -> int:
        """Room for some tokens, at the cost of the newest requests. It is 0 if `owner` was one."""
        while True:
            for count in (most >> halvings for halvings in range(most.bit_length())):
                if self._memory.reserve(sequence, count):
                    return count
            if self._running in ([], [owner]):
                raise OutOfMemoryError(f"the state budget of {format_bytes(self.budget)} is full")
            newest = self._running.pop()
            self._park(newest)
            self._waiting.appendleft(newest)
            if newest is owner:
                return 0

    def _advance(self, job: _Job, logits: Array | None) -> None:
        if job.checkpoints[-1:] == [len(job.sequence.tokens)]:
            self._memory.prefixes.store(job.sequence)
            job.checkpoints.pop()
        if logits is None:
            return
        job.suspect = False
        try:
            token = job.sampler(logits)
            if not isinstance(token, int | np.integer) or not 0 <= token < len(logits):
                raise OpdockError(f"the sampler gave {token!r:.40}, which is not a token")
            stopped = token in job.stop
        except Exception as error:
            self._finish(job, "failed", error)
            return
        if not stopped:
            job.tokens.append(int(token))
            job.request.tokens.append(int(token))
        if stopped or len(job.tokens) == job.longest:
            self._finish(job, "stop" if stopped else "length")

    def _finish(self, job: _Job, finish: Finish, error: Exception | None = None) -> None:
        if job in self._running:
            self._running.remove(job)
            self._park(job)
        else:
            self._waiting.remove(job)
        job.request.error, job.request.finish = error, finish

    def _park(self, job: _Job) -> None:
        """Leave its state in the cache, for as long as that has room."""
        self._memory.prefixes.store(job.sequence)
        self._memory.release(job.sequence)

    def _checked(self, tokens: ArrayLike) -> list[int]:
        architecture = self._decoder.architecture
        vocabulary, context = architecture.vocab_size, architecture.context_length
        try:
            ids = np.asarray(tokens)
        except ValueError:
            raise InputError("tokens must be one flat list of ints") from None
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"tokens must be a list of ints, not {ids.dtype}{list(ids.shape)}")
        if len(ids) > context:
            raise InputError(f"{len(ids)} tokens exceed the model's context of {context}")
        if len(ids) > self.context_length:
            raise OutOfMemoryError(
                f"{len(ids)} tokens need {format_bytes(self._memory.footprint(len(ids)))} "
                f"of state, but the state budget is {format_bytes(self.budget)}"
            )
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {vocabulary}")
        checked: list[int] = ids.tolist()
        return checked
