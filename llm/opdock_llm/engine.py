"""Continuous batching: every step serves all running requests, within the state budget."""

from __future__ import annotations

import threading
import time
import traceback
from collections import abc, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opdock import DeviceError, InputError, OpdockError, OutOfMemoryError, format_bytes
from opdock.backend import Array
from opdock_llm.batch import Feed
from opdock_llm.decoder import Decoder
from opdock_llm.request import Finish, Request
from opdock_llm.sampling import Sampler, Sampling
from opdock_llm.state.pools import Sequence
from opdock_llm.turns import Turns

CHECKPOINT_SPACING = 2048
TEMPLATE_TAIL = 8
"""The next turn of a chat may rewrite a prompt's last tokens, so one checkpoint comes before."""

_INTS = (int, np.integer)
_WORTH_A_CHECKPOINT = 64
_HEADROOM = 64
"""Tokens that each running request must have room to add, before another joins them."""


@dataclass(eq=False)
class _Job:
    request: Request
    tokens: list[int]
    """The prompt, and then the reply so far."""
    longest: int
    sampler: abc.Callable[[Array], int]
    stop: abc.Container[int]
    listener: abc.Callable[[Request], None] | None
    cached: bool
    salt: str | None
    sequence: Sequence = field(default_factory=Sequence)
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which to store its state, the last first."""
    suspect: bool = False
    """It was in a step that failed, so it has steps to itself until it has its next token."""


class Engine:
    """Get one from `Model.engine`. Any thread may call it, and all their requests share steps.

    Whoever waits for a token runs the steps, and so does the thread that `threaded` starts.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._memory = decoder, decoder.memory
        self.parallel = decoder.parallel
        """The most requests that run at once."""
        self.failed_steps = 0
        self.context_length = self._memory.longest()
        """The longest sequence that the model and the budget allow."""
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        """Oldest first."""
        self._jobs: dict[Request, _Job] = {}
        self._turns = Turns()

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

    @property
    def spill_budget(self) -> int:
        return self._memory.host_budget

    @property
    def spilled(self) -> int:
        """The bytes of idle prefixes in host memory. They never pass `spill_budget`."""
        return self._memory.spilled

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(
        self,
        prompt: ArrayLike,
        *,
        max_tokens: int | None = None,
        sampler: abc.Callable[[Array], int] | None = None,
        stop: abc.Iterable[int] = (),
        listener: abc.Callable[[Request], None] | None = None,
        cache: bool = True,
        cache_salt: str | None = None,
    ) -> Request:
        """Queue a request. `sampler` turns each row of logits into a token, within the step.

        `listener` is called there too, after each token and when the request finishes.
        """
        if not isinstance(cache_salt, str | None):
            raise InputError(f"a cache salt is text, not {cache_salt!r:.40}")
        if max_tokens is not None and (not isinstance(max_tokens, _INTS) or max_tokens < 0):
            raise InputError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
        ends = list(stop) if isinstance(stop, abc.Iterable) else [stop, None]
        if not all(isinstance(token, _INTS) for token in ends):
            raise InputError(f"stop must be a collection of token ids, not {stop!r:.40}")
        sampler = Sampler(Sampling(temperature=0)) if sampler is None else sampler
        if not callable(sampler):
            raise InputError(f"a sampler is a function of the logits, not {sampler!r:.40}")
        if not (tokens := self._checked(prompt)):
            raise InputError("the prompt is empty")
        longest, request = self.context_length + 1, Request(self)  # The last token is never fed.
        longest = longest if max_tokens is None else min(longest, len(tokens) + max_tokens)
        job = _Job(request, tokens, longest, sampler, frozenset(ends), listener, cache, cache_salt)
        if max_tokens == 0:
            request.finish = "length"
            _tell(job)
        else:
            self._turns.post(lambda: self._enqueue(job))
        return request

    def step(self) -> bool:
        """Run one batch, and say whether any request is still unfinished."""
        with self._turns.take():
            self._step()
        return bool(self._jobs) or self._turns.has_errands

    @contextmanager
    def threaded(self) -> abc.Iterator[None]:
        """Within this block a thread runs the steps, so requests advance with nobody waiting."""
        over = threading.Event()

        def work() -> None:
            while not over.is_set():
                self._turns.wait_for(lambda: over.is_set() or bool(self._jobs))
                try:
                    self._run_until(lambda: over.is_set() or not self._jobs)
                except BaseException as error:  # Nobody else would hear of it.
                    with self._turns.take():
                        for job in list(self._jobs.values()):
                            self._finish(job, "failed", error)

        thread = threading.Thread(target=work, name="opdock engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._turns.post(over.set)
            thread.join()

    def logits(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """The logits after each of `tokens`. It neither reads the cache nor adds to it."""
        ids, decoder = self._checked(tokens), self._decoder
        logits = np.empty((len(ids), decoder.architecture.vocab_size), np.float32)
        with self._turns.take():
            with suppress(DeviceError), self._recovering():  # Such an error is another's.
                self._memory.settle()
            with self._recovering():
                sequence = decoder.begin()
                while (done := len(sequence.tokens)) < len(ids):
                    count = self._reserve(sequence, min(decoder.max_wanted, len(ids) - done))
                    rows = slice(done, done + count)
                    logits[rows] = decoder.step([Feed(sequence, ids[rows], count)])
                self._memory.release(sequence)
        return logits

    def evict(self) -> None:
        """Drop every idle prefix, and free its memory."""
        with self._turns.take(), self._recovering():
            self._memory.evict_all()

    def _run_until(self, ready: abc.Callable[[], bool]) -> None:
        while not ready():
            with self._turns.take(unless=ready) as mine:
                if mine:
                    self._step()

    def _enqueue(self, job: _Job) -> None:
        self._waiting.append(job)
        self._jobs[job.request] = job

    def _cancel(self, request: Request) -> None:
        def cancel() -> None:
            if job := self._jobs.get(request):
                self._finish(job, "cancelled")

        self._turns.post(cancel)

    @contextmanager
    def _recovering(self) -> abc.Iterator[None]:
        """After an error, the running requests start again from their tokens."""
        try:
            yield
        except BaseException as error:
            self._waiting.extendleft(reversed(self._running))
            self._running = []
            _let_go(error)
            self._memory.reset()
            raise

    def _step(self) -> None:
        batch: list[_Job] = []
        try:
            with self._recovering():
                while self._waiting and len(self._running) < self.parallel:
                    batch = [self._waiting[0]]  # Admitting it may move pages, and so fail.
                    if not self._admit(batch[0]):
                        break
                batch = [job for job in self._running if job.suspect][:1] or self._running[:]
                if feeds := self._feeds(batch):
                    rows = iter(self._decoder.step(list(feeds.values())))
                    if batch[0].suspect:
                        self._memory.settle()  # Its error must not surface in another's step.
                    for job, feed in feeds.items():
                        self._advance(job, next(rows) if feed.wanted else None)
        except Exception as error:
            self.failed_steps += 1
            for job in (job for job in batch if not job.request.finish):
                if job.suspect:
                    self._finish(job, "failed", error)
                job.suspect = True

    def _admit(self, job: _Job) -> bool:
        """Start the first in the queue, if there is room for it."""
        known = job.tokens[:-1] if job.cached else []
        job.sequence, seen = self._memory.prefixes.restore(known, job.salt)
        together = (*self._running, job)
        goals = {x.sequence: min(len(x.tokens) + _HEADROOM, x.longest - 1) for x in together}
        if self._running and not self._memory.allows(goals):
            self._memory.release(job.sequence)
            return False
        if not self._memory.fetch(job.sequence):
            self._memory.release(job.sequence)
        job.checkpoints = self._checkpoints(job, seen)
        if job.request.started is None:
            job.request.started, job.request.reused = time.monotonic(), len(job.sequence.tokens)
        self._running.append(self._waiting.popleft())
        return True

    def _checkpoints(self, job: _Job, seen: int) -> list[int]:
        done, end = len(job.sequence.tokens), len(job.tokens)
        if not job.cached:
            return []
        if not self._memory.checkpointed:
            return [end]
        # The most useful first. A repeat needs logits, so it can resume only before the last token.
        points = [end - 1 - TEMPLATE_TAIL, end - 1]
        if seen - done >= _WORTH_A_CHECKPOINT:
            points.append(seen)  # Where two prompts part, as after a system prompt.
        points += reversed(range(0, end, CHECKPOINT_SPACING))
        ahead = [point for point in dict.fromkeys(points) if point > done]
        return sorted(ahead[: self._memory.limits.checkpoints], reverse=True)

    def _feeds(self, batch: list[_Job]) -> dict[_Job, Feed]:
        """A token for each request, and the rest of the chunk for the oldest prompts."""
        feeds, spare = {}, self._decoder.chunk - len(batch)
        for job in batch:
            if job not in self._running:
                break  # It has just been pre-empted, like all that are newer.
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
            if not isinstance(token, _INTS) or not 0 <= token < len(logits):
                raise OpdockError(f"the sampler gave {token!r:.40}, which is not a token")
            stopped = token in job.stop
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A library's panic is no `Exception`.
            self._finish(job, "failed", error)
            return
        if not stopped:
            job.tokens.append(int(token))
            job.request.tokens.append(int(token))
        if stopped or len(job.tokens) == job.longest:
            self._finish(job, "stop" if stopped else "length")
        elif failure := _tell(job):
            self._finish(job, "failed", failure)

    def _finish(self, job: _Job, finish: Finish, error: BaseException | None = None) -> None:
        job.request.error, job.request.finish = error, finish
        del self._jobs[job.request]
        if job in self._running:
            self._running.remove(job)
            self._park(job)
        else:
            self._waiting.remove(job)
        job.request.error = _tell(job) or error

    def _park(self, job: _Job) -> None:
        """Leave its state in the cache, for as long as that has room."""
        if job.cached:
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
            raise InputError(f"tokens must be a flat list of ints, not {tokens!r:.40}")
        if len(ids) > context:
            raise InputError(f"{len(ids)} tokens exceed the model's context of {context}")
        if len(ids) > (asked := self._memory.limits.context or context):
            raise InputError(f"{len(ids)} tokens exceed the context of {asked} that was asked for")
        if len(ids) > self.context_length:
            raise OutOfMemoryError(
                f"{len(ids)} tokens need {format_bytes(self._memory.footprint(len(ids)))} "
                f"of state, but the state budget is {format_bytes(self.budget)}"
            )
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {vocabulary}")
        checked: list[int] = ids.tolist()
        return checked


def _tell(job: _Job) -> Exception | None:
    """Call its listener, whose error is the request's alone."""
    try:
        if job.listener:
            job.listener(job.request)
    except Exception as error:
        return error
    return None


def _let_go(error: BaseException | None) -> None:
    """An error outlives its step, but its frames must not keep a plan, and so old state, alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
