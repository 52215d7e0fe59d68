"""`Engine`: requests in tokens, from any number of threads."""

from __future__ import annotations

import threading
from collections import abc
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from opdock import DeviceError, InputError, OutOfMemoryError, format_bytes
from opdock.backend import Array
from opdock_llm.drafting.speculator import Speculator
from opdock_llm.engine.batcher import Batcher
from opdock_llm.engine.decoder import Decoder
from opdock_llm.engine.job import INTS, Ending, Job
from opdock_llm.engine.request import Request
from opdock_llm.engine.sampling import Sampler, Sampling
from opdock_llm.engine.turns import Turns
from opdock_llm.modeling.batch import Feed
from opdock_llm.vision.spans import Prompt, Spans

_WATCH_SECONDS = 2.0
"""How often the thread of an idle engine looks for a lost device."""


class Engine:
    """Get one from `Model.engine`. Any thread may call it, and all their requests share steps.

    Whoever waits for a token runs the steps, and so does the thread that `threaded` starts.
    """

    def __init__(self, decoder: Decoder, speculator: Speculator | None = None) -> None:
        self._decoder, self._memory, self._speculator = decoder, decoder.memory, speculator
        drafters = speculator.drafters if speculator else ()
        self._memories = [decoder.memory, *filter(None, (each.memory for each in drafters))]
        self.parallel: int = decoder.parallel
        """The most requests that run at once."""
        self.context_length: int = self._memory.longest()
        """The longest sequence that the model and the budget allow."""
        self._batcher, self._turns = Batcher(decoder, speculator), Turns()

    @property
    def _lost(self) -> bool:
        """Whether a device is gone for good, so that the model must be loaded again."""
        return self._batcher.lost

    @property
    def failed_steps(self) -> int:
        return self._batcher.failed_steps

    @property
    def drafted(self) -> int:
        """The tokens that were drafted for all requests so far."""
        return self._speculator.drafted if self._speculator else 0

    @property
    def accepted(self) -> int:
        """Those of them that were kept."""
        return self._speculator.accepted if self._speculator else 0

    @property
    def state_budget(self) -> int:
        return sum(memory.budget for memory in self._memories)

    @property
    def state_allocated(self) -> int:
        """The bytes of state that are allocated. They never pass `state_budget`."""
        return sum(memory.charged for memory in self._memories)

    @property
    def state_used(self) -> int:
        """Those of them that requests and idle prefixes use."""
        return sum(memory.held for memory in self._memories)

    @property
    def cache_ram(self) -> int:
        return self._memory.host_budget

    @property
    def cache_ram_used(self) -> int:
        """The bytes of idle prefixes in host memory. They never pass `cache_ram`."""
        return self._memory.spilled

    @property
    def running(self) -> int:
        return len(self._batcher.running)

    @property
    def waiting(self) -> int:
        return len(self._batcher.waiting)

    def submit(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        sampler: abc.Callable[[Array], int] | None = None,
        stop_ids: abc.Iterable[int] = (),
        listener: abc.Callable[[Request], None] | None = None,
        cache: bool = True,
        cache_salt: str | None = None,
    ) -> Request:
        """Queue a request. `sampler` turns each row of logits into a token, within the step.

        `listener` is called there too, after each token and when the request finishes.
        """
        if not isinstance(cache_salt, str | None):
            raise InputError(f"a cache salt is text, not {cache_salt!r:.40}")
        if max_tokens is not None and (not isinstance(max_tokens, INTS) or max_tokens < 0):
            raise InputError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
        ends = list(stop_ids) if isinstance(stop_ids, abc.Iterable) else [stop_ids, None]
        if not all(isinstance(token, INTS) for token in ends):
            raise InputError(f"stop_ids must be a collection of token ids, not {stop_ids!r:.40}")
        sampler = Sampler(Sampling(temperature=0)) if sampler is None else sampler
        if not callable(sampler):
            raise InputError(f"a sampler is a function of the logits, not {sampler!r:.40}")
        tokens, images = self._checked(prompt)
        if not tokens:
            raise InputError("the prompt is empty")
        longest, request = self.context_length + 1, Request(self)  # The last token is never fed.
        longest = longest if max_tokens is None else min(longest, len(tokens) + max_tokens)
        job = Job(
            request, tokens, longest, sampler, frozenset(ends), listener, cache, cache_salt, images
        )
        if max_tokens == 0:
            request.finish_reason = "length"
            job.tell()
        else:
            self._turns.post(lambda: self._batcher.enqueue(job))
        return request

    def step(self) -> bool:
        """Run one batch, and say whether any request is still unfinished."""
        with self._turns.take():
            self._batcher.step()
        return bool(self._batcher.jobs) or self._turns.has_errands

    @contextmanager
    def threaded(self) -> abc.Iterator[None]:
        """Within this block a thread runs the steps, so requests advance with nobody waiting."""
        over = threading.Event()

        def wanted() -> bool:
            return over.is_set() or bool(self._batcher.jobs)

        def work() -> None:
            while not over.is_set():
                while not self._turns.wait_for(wanted, _WATCH_SECONDS):
                    self._watch()
                try:
                    self._run_until(lambda: over.is_set() or not self._batcher.jobs)
                except BaseException as error:  # Nobody else would hear of it.
                    with self._turns.take():
                        for job in list(self._batcher.jobs.values()):
                            self._batcher.finish(job, Ending("failed", error))

        thread = threading.Thread(target=work, name="opdock engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._turns.post(over.set)
            thread.join()

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """The logits after each token or image. It neither reads the cache nor adds to it."""
        (ids, images), decoder = self._checked(tokens), self._decoder
        rows = len(ids) - images.tokens + len(images)
        unfilled = logits = np.empty((rows, decoder.architecture.vocab_size), np.float32)
        with self._turns.take():
            with suppress(DeviceError), self._batcher.recovering():  # Such an error is another's.
                self._memory.settle()
            with self._batcher.recovering():
                sequence = decoder.begin()
                sequence.images = images
                while (done := len(sequence.tokens)) < len(ids):
                    most, span = min(decoder.max_wanted, len(ids) - done), images.at(done)
                    if span and decoder.architecture.tower:
                        most = decoder.chunk
                        decoder.architecture.tower.serve([sequence])
                    if count := self._batcher.reserve(sequence, most):
                        wanted = int(done + count == span.stop) if span else count
                        feed = Feed(sequence, ids[done : done + count], wanted)
                        unfilled[:wanted], unfilled = decoder.step([feed]), unfilled[wanted:]
                self._memory.release(sequence)
        return logits

    def evict(self) -> None:
        """Drop every idle prefix, and free its memory."""
        with self._turns.take(), self._batcher.recovering():
            for memory in self._memories:
                memory.evict_all()

    def _watch(self) -> None:
        """A device on another machine can die while idle, and says so when it is next asked."""
        if not self._lost:
            with self._turns.take(), suppress(Exception), self._batcher.recovering():
                _ = self._decoder.devices

    def _run_until(self, ready: abc.Callable[[], bool]) -> None:
        while not ready():
            with self._turns.take(unless=ready) as mine:
                if mine:
                    self._batcher.step()

    def _cancel(self, request: Request) -> None:
        def cancel() -> None:
            if job := self._batcher.jobs.get(request):
                self._batcher.finish(job, Ending("cancelled"))

        self._turns.post(cancel)

    def _checked(self, prompt: Prompt) -> tuple[list[int], Spans]:
        architecture, (tokens, images) = self._decoder.architecture, Spans.split(prompt)
        style = architecture.tower and architecture.tower.encoder.style
        if any(span.image._style is not style for span in images):
            raise InputError("an image must come from the `image` method of the model that sees it")
        vocabulary, context = architecture.vocab_size, architecture.context_length
        try:
            ids = np.asarray(tokens)
        except ValueError:
            raise InputError("tokens must be one flat list of ints") from None
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"tokens must be a flat list of ints, not {tokens!r:.40}")
        if (length := len(ids) + images.tokens) > context:
            raise InputError(f"{length} tokens exceed the model's context of {context}")
        if length > (asked := self._memory.limits.context or context):
            raise InputError(f"{length} tokens exceed the context of {asked} that was asked for")
        if length > self.context_length:
            raise OutOfMemoryError(
                f"{length} tokens need {format_bytes(self._memory.footprint(length))} "
                f"of state, but the state budget is {format_bytes(self._memory.budget)}"
            )
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {vocabulary}")
        return images.merged(ids.tolist()), images
