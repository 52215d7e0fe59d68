"""Continuous batching: every step serves all running requests, within the state budget."""

import os
import time
import traceback
from collections import abc, deque
from contextlib import contextmanager

from opdock import DeviceLostError, OpdockError, OutOfMemoryError, format_bytes
from opdock_llm.cache.pools import Sequence
from opdock_llm.cache.shifting import Shifts
from opdock_llm.engine.drafting.speculator import Speculator
from opdock_llm.engine.embedding import EmbeddingSteps
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.job import Ending, Job
from opdock_llm.engine.logits import StepOutputs
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.engine.request import Request
from opdock_llm.engine.tower_runner import TowerRunner

_HEADROOM = 64
"""Tokens that each running request must have room to add, before another joins them."""


class Batcher:
    """Decides what each step runs. Only the thread that holds the step lock may call it.

    An error, an interrupt or a fork can stop a change at any line, so none relies on a handler.
    Each sets a flag first and clears it last. Whoever finds the flag set trusts only `jobs`: they
    all go back to the queue, and the cache is dropped.
    """

    def __init__(
        self, runner: ModelRunner, speculator: Speculator | None, tower: TowerRunner | None
    ) -> None:
        self._runner, self._cache, self._speculator = runner, runner.cache, speculator
        self._tower, self._embedding = tower, EmbeddingSteps(runner, self.reserve)
        self.failed_steps = 0
        self.lost = False
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """The jobs in the batch, oldest first."""
        self.jobs: dict[Request, Job] = {}
        """Every job until it has finished and its listener has heard, oldest first."""
        self._torn = False
        """Whether a change is under way, or was cut short."""
        self._cache_is_void = False
        self._process = os.getpid()

    def enqueue(self, job: Job) -> None:
        with self._changing():
            if job.request not in self.jobs:
                self.jobs[job.request] = job
                self.waiting.append(job)

    def end(self, request: Request, ending: Ending) -> None:
        """Finish a request, unless it has finished already."""
        with self._changing():
            if job := self.jobs.get(request):
                self._finish(job, ending)

    def step(self) -> None:
        if self._process != os.getpid():
            self._disown()
        batch = list(self.jobs.values())[:1]  # If the cache cannot be reset, it gets the error.

        def admit_and_run() -> None:
            while self.waiting and len(self.running) < self._runner.plan.parallel:
                batch[:] = [self.waiting[0]]  # Admitting it may move pages, and so fail.
                if not self._admit(batch[0]):
                    break
            suspects = [job for job in self.running if job.suspect]
            batch[:] = suspects[:1] or self._embedding.in_turn(self.running)
            if self._tower:
                self._tower.serve(job.sequence for job in batch)
            if batch and batch[0].pooler:
                for job in self._embedding.run(batch, self.running):
                    self._finish(job, Ending("stop"))
            elif feeds := self._feeds(batch):
                self._run(feeds, alone=batch[0].suspect)

        try:
            self.use_devices(admit_and_run)
        except Exception as error:
            self.failed_steps += 1
            for job in batch:
                if job.suspect:
                    self.end(job.request, Ending("failed", error))
                job.suspect, job.drafts = True, False

    def use_devices(self, work: abc.Callable[[], object]) -> None:
        """If `work` does not return, the running requests start again from their tokens."""
        try:
            with self._changing():
                self._reset_cache()
                work()
        except BaseException as error:
            # The next change would recover too, but this frees the memory at once.
            self.lost |= isinstance(error, DeviceLostError)
            _let_go(error)
            with self._changing():
                self._reset_cache()
            raise

    def reserve(self, sequence: Sequence, most: int, owner: Job | None = None) -> int:
        """Reserve pages for up to `most` tokens, pre-empting the newest jobs, and say how many.

        It gives 0 if `owner` was pre-empted, or if the sequence must wait for an image.
        """
        least, most = self._tower.allows(sequence, most) if self._tower else (1, most)
        if most < least:
            return 0
        while True:
            for count in (most >> halvings for halvings in range((most // least).bit_length())):
                if self._cache.reserve(sequence, count):
                    return count
            if all(job is owner for job in self.running):  # Nobody is left to pre-empt.
                if self._cache.reserve(sequence, least, alone=True):
                    return least
                budget = format_bytes(self._cache.budget.total)
                raise OutOfMemoryError(f"the state budget of {budget} is full")
            newest = self.running.pop()
            self._park(newest)
            self.waiting.appendleft(newest)
            if newest is owner:
                return 0

    @contextmanager
    def _changing(self) -> abc.Iterator[None]:
        if self._torn:
            self._requeue()
        self._torn = True
        yield
        self._torn = False

    def _requeue(self) -> None:
        """Put every job back in the queue, and finish what the last change owed to any of them."""
        self._cache_is_void = True
        self.running, self.waiting = [], deque(self.jobs.values())
        for job in list(self.waiting):
            job.rewind()
            if job.request.finish_reason:
                self._dismiss(job)
            elif ending := job.check():
                self._finish(job, ending)

    def _reset_cache(self) -> None:
        if self._cache_is_void:
            self._cache.reset()
            if self._tower:
                self._tower.forget()
            if self._speculator:
                self._speculator.reset()
            self._cache_is_void = False

    def _disown(self) -> None:
        """In a forked child, fail the requests that the parent is still serving."""
        for job in list(self.jobs.values()):
            if job.process != os.getpid():
                error = OpdockError("this request belongs to the process that forked this one")
                self.end(job.request, Ending("failed", error))
        self._process = os.getpid()

    def _finish(self, job: Job, ending: Ending) -> None:
        job.end(ending)
        self._dismiss(job)

    def _dismiss(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self._park(job)
        else:
            self.waiting.remove(job)
        job.request.error = job.tell() or job.request.error
        del self.jobs[job.request]

    def _admit(self, job: Job) -> bool:
        """Start the first in the queue, if there is room for it."""
        known, inexact = job.restorable, job.cache_reuse > 0
        job.sequence, seen = self._cache.prefixes.restore(known, job.salt, approximate=inexact)
        job.sequence.images = job.images
        together = (*self.running, job)
        goals = {x.sequence: min(len(x.tokens) + _HEADROOM, x.longest - 1) for x in together}
        if self.running and not self._cache.allows(goals):
            self._cache.release(job.sequence)
            return False
        if not self._cache.fetch(job.sequence, alone=not self.running):
            self._cache.release(job.sequence)
        job.plan_checkpoints(self._cache, seen)
        if job.cache_reuse:
            job.shifts = Shifts(self._cache, job.sequence, known, job.cache_reuse)
        job.preempted = job.request.started is not None
        if not job.preempted:
            job.request.cached_tokens = len(job.sequence.tokens)
            job.request.started = time.monotonic()
        self.running.append(self.waiting.popleft())
        return True

    def _feeds(self, batch: list[Job]) -> dict[Job, Feed]:
        """Give each job a token, and the oldest prompts the rest of the chunk."""
        feeds, spare = {}, self._runner.plan.chunk - len(batch)
        spare_rows = self._runner.plan.max_logit_rows - len(batch)
        for job in batch:
            if job not in self.running:
                break  # It has just been pre-empted, like all that are newer.
            if job.shifts and (taken := job.shifts.take()) and not job.preempted:
                job.request.cached_tokens += taken
            done, (until, scored) = len(job.sequence.tokens), job.stretch()
            most = min(until - done, 1 + (min(spare, spare_rows) if scored else spare))
            if count := self.reserve(job.sequence, most, job):
                rows = count if scored else done + count == len(job.tokens)
                feeds[job] = Feed(job.sequence, job.tokens[done : done + count], rows)
                spare, spare_rows = spare - (count - 1), spare_rows - max(rows - 1, 0)
        return feeds

    def _run(self, feeds: dict[Job, Feed], *, alone: bool) -> None:
        speculator = self._speculator
        outputs = speculator.run(feeds) if speculator else self._runner.run(list(feeds.values()))
        if alone:
            self._cache.settle()  # Its error must not surface in another's step.
        row = 0
        for job, feed in feeds.items():
            if job.checkpoints[-1:] == [len(job.sequence.tokens)]:
                self._cache.prefixes.store(job.sequence)
                job.checkpoints.pop()
            if feed.logit_rows and not job.is_scoring:
                self._advance(job, feed, outputs, row)
            elif feed.logit_rows and (
                ending := job.score(outputs.logits(row, row + feed.logit_rows))
            ):
                self._finish(job, ending)
            row += feed.logit_rows

    def _advance(self, job: Job, feed: Feed, outputs: StepOutputs, row: int) -> None:
        """Give it its next tokens, from the outputs that start at `row`."""
        draft = feed.tokens[len(feed.tokens) - job.sequence.drafted :]
        kept, ending = job.verify([*map(outputs.row, range(row, row + feed.logit_rows))], draft)
        if draft:
            self._cache.commit(job.sequence, feed.tokens[: 1 + kept])
            job.request.drafted += len(draft)
            job.request.accepted += kept
        if self._speculator:
            hidden = None if outputs.hidden is None else outputs.hidden[row + kept]
            self._speculator.observe(job, len(draft), kept, hidden)
        if ending:
            self._finish(job, ending)

    def _park(self, job: Job) -> None:
        """Leave its state in the cache, for as long as that has room."""
        if job.cached:
            self._cache.prefixes.store(job.sequence)
        self._cache.release(job.sequence)
        if self._speculator:
            self._speculator.leave(job)


def _let_go(error: BaseException | None) -> None:
    """An error outlives its step, but its frames must not keep a plan, and so old state, alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
