"""`Engine`: requests in tokens, from any number of threads."""

from __future__ import annotations

import functools
from collections import abc
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from opdock import DeviceError, InputError, OutOfMemoryError, format_bytes
from opdock.backend import Array
from opdock_llm.engine.batcher import Batcher
from opdock_llm.engine.drafting.speculator import Speculator
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.job import INTS, Ending, Job
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.engine.request import Request
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_llm.engine.step_lock import StepLock
from opdock_llm.engine.step_thread import StepThread
from opdock_llm.engine.tower_runner import TowerRunner
from opdock_llm.modeling.architecture import check_generates
from opdock_llm.modeling.images import Prompt, Spans
from opdock_llm.modeling.lora import Choice, Salt, Scales, salted
from opdock_llm.modeling.pooling import Pooler


class Engine:
    """Get one from `Model.engine`. Any thread may call it, and all their requests share steps.

    Whoever waits for a token runs the steps, and so does the thread that `threaded` starts.
    """

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None = None,
        tower: TowerRunner | None = None,
    ) -> None:
        self._runner, self._cache = runner, runner.cache
        self._speculator, self._tower = speculator, tower
        drafters = speculator.drafters if speculator else ()
        self._caches = [runner.cache, *filter(None, (each.cache for each in drafters))]
        self.parallel: int = runner.plan.parallel
        """The most requests that run at once."""
        self.drafts: bool = speculator is not None
        """Whether it has a drafter."""
        self.context_length: int = runner.plan.budget.longest
        """The longest sequence that the model and the budget allow."""
        self.can_shift: bool = runner.cache.can_shift and not runner.plan.graphs.fixed
        """Whether `cache_reuse` has any effect."""
        self._batcher, self._lock = Batcher(runner, speculator, tower), StepLock()
        self._threads: list[StepThread] = []
        self._adapters = runner.plan.graphs.adapters
        self._lora = self._adapters.scales

    @property
    def lora(self) -> Scales:
        """Each adapter's scale for a request that gives none. Setting it affects later requests."""
        return self._lora

    @lora.setter
    def lora(self, choice: Choice) -> None:
        self._lora = self._adapters.chosen(choice)

    @property
    def lost(self) -> bool:
        """Whether a device is gone for good, so that the model must be loaded again."""
        return self._batcher.lost

    @property
    def failed_steps(self) -> int:
        return self._batcher.failed_steps

    @property
    def drafted(self) -> int:
        """How many tokens have been drafted, over all requests."""
        return self._speculator.drafted if self._speculator else 0

    @property
    def accepted(self) -> int:
        """How many of the drafted tokens were kept."""
        return self._speculator.accepted if self._speculator else 0

    @property
    def state_budget(self) -> int:
        return sum(cache.budget.total for cache in self._caches)

    @property
    def state_allocated(self) -> int:
        """The bytes of state that are allocated. They never pass `state_budget`."""
        return sum(cache.allocated_bytes for cache in self._caches)

    @property
    def state_used(self) -> int:
        """The bytes of state that requests and idle prefixes hold."""
        return sum(cache.used_bytes for cache in self._caches)

    @property
    def cache_ram(self) -> int:
        return self._cache.budget.host

    @property
    def cache_ram_used(self) -> int:
        """The bytes of idle prefixes in host memory. They never pass `cache_ram`."""
        return self._cache.spilled_bytes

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
        cache_reuse: int = 0,
        scorer: abc.Callable[[int, Array], None] | None = None,
        lora: Choice | None = None,
    ) -> Request:
        """Queue a request. `sampler` turns each row of logits into a token, within the step.

        `listener` is called there too, after each token and when the request finishes. So is
        `scorer`, with a position and the rows of logits from there on, for the prompt's tokens but
        its last. With `cache_reuse`, cached runs of that many tokens are shifted, which is inexact.
        """
        if not isinstance(cache_reuse, INTS) or cache_reuse < 0:
            raise InputError(f"cache_reuse must be a whole number, 0 or more, not {cache_reuse!r}")
        check_generates(self._runner.architecture)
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
        if scorer and images:
            raise InputError("a prompt with an image cannot be scored")
        longest, request = self.context_length + 1, Request(self)  # The last token is never fed.
        longest = longest if max_tokens is None else min(longest, len(tokens) + max_tokens)
        job = Job(
            request,
            tokens,
            longest,
            sampler,
            frozenset(ends),
            listener,
            cache,
            self._salt(cache_salt, lora),
            images,
            cache_reuse=cache_reuse if self.can_shift else 0,
            scorer=scorer,
        )
        if max_tokens == 0 and not job.is_scoring:
            job.end(Ending("length"))
            job.tell()
            return request
        return self._queued(job)

    def pool(
        self,
        prompt: Prompt,
        pooler: Pooler,
        token_types: abc.Sequence[int] = (),
        listener: abc.Callable[[Request], None] | None = None,
        lora: Choice | None = None,
    ) -> Request:
        """Queue a request that gives its hidden states to `pooler`, and has no reply."""
        (tokens, images), request = self._checked(prompt), Request(self)
        salt = self._salt(None, lora)
        job = Job(request, tokens, len(tokens) + 1, _never_asked, (), listener, False, salt, images)
        job.pooler, job.token_types = pooler, token_types
        return self._queued(job)

    def step(self) -> bool:
        """Run one batch, and say whether any request is still unfinished."""
        self._lock.run(self._batcher.step)
        return self._has_work()

    @contextmanager
    def threaded(self) -> abc.Iterator[None]:
        """Within this block a thread runs the steps, so requests advance with nobody waiting."""
        thread = StepThread(self._serve, self._watch)
        try:
            self._threads.append(thread)
            thread.wake()
            yield
        finally:
            thread.stop()
            with suppress(ValueError):
                self._threads.remove(thread)
            self._lock.run(lambda: None)  # Within a step this raises, where joining would hang.
            thread.join()

    def logits(self, tokens: Prompt, *, lora: Choice | None = None) -> NDArray[np.float32]:
        """The logits after each token or image. It neither reads the cache nor adds to it."""
        check_generates(self._runner.architecture)
        (ids, images), salt = self._checked(tokens), self._salt(None, lora)
        rows = len(ids) - images.tokens + len(images)
        logits = np.empty((rows, self._runner.architecture.vocab_size), np.float32)

        def compute() -> None:
            with suppress(DeviceError):  # That error belongs to an earlier step.
                self._batcher.use_devices(self._cache.settle)
            self._batcher.use_devices(lambda: self._fill(logits, ids, images, salt))

        self._lock.run(compute)
        return logits

    def evict(self) -> None:
        """Drop every idle prefix, and free its memory."""

        def evict_all() -> None:
            for cache in self._caches:
                cache.evict_all()

        self._lock.run(lambda: self._batcher.use_devices(evict_all))

    def warm_up(self) -> None:
        """Build the plans that a server's first requests would wait for."""
        build_plans = (self._speculator or self._runner).warm_up
        self._lock.run(lambda: self._batcher.use_devices(build_plans))

    def close(self) -> None:
        """Wait for the devices, and free the weights and the state."""
        self._runner.scheduler.close()

    def _salt(self, cache_salt: str | None, lora: Choice | None) -> Salt:
        return salted(cache_salt, self._lora if lora is None else self._adapters.chosen(lora))

    def _queued(self, job: Job) -> Request:
        try:
            self._lock.post(lambda: self._batcher.enqueue(job))
            for thread in self._threads.copy():
                thread.wake()
        except BaseException:
            job.request.cancel()  # The caller will never have it to cancel.
            raise
        return job.request

    def _fill(self, logits: NDArray[np.float32], ids: list[int], images: Spans, salt: Salt) -> None:
        runner = self._runner
        sequence = self._cache.begin()
        sequence.images, sequence.salt = images, salt
        while (done := len(sequence.tokens)) < len(ids):
            most, span = min(runner.plan.max_logit_rows, len(ids) - done), images.at(done)
            if span and self._tower:
                most = runner.plan.chunk
                self._tower.serve([sequence])
            if count := self._batcher.reserve(sequence, most):
                wanted = int(done + count == span.stop) if span else count
                feed = Feed(sequence, ids[done : done + count], wanted)
                logits[:wanted], logits = runner.step([feed]), logits[wanted:]
        self._cache.release(sequence)

    def _has_work(self) -> bool:
        # In this order, because a callback leaves the queue only after it has added its job.
        return self._lock.has_callbacks or bool(self._batcher.jobs)

    def _serve(self, stopped: abc.Callable[[], bool]) -> None:
        """Run steps for as long as there are requests, on behalf of callers that only listen."""

        def fail_all(error: BaseException) -> None:
            for request in list(self._batcher.jobs):
                self._batcher.end(request, Ending("failed", error))

        try:
            self._run_until(lambda: stopped() or not self._has_work())
        except BaseException as error:  # Nobody else would hear of it.
            self._lock.run(functools.partial(fail_all, error))

    def _watch(self) -> None:
        """A device on another machine can die while idle, and says so when it is next asked."""
        if not self.lost:
            devices = self._runner.scheduler.devices
            with suppress(Exception):
                self._lock.run(lambda: self._batcher.use_devices(lambda: [x.info for x in devices]))

    def _run_until(self, ready: abc.Callable[[], bool]) -> None:
        while not ready():
            self._lock.run(self._batcher.step, unless=ready)

    def _cancel(self, request: Request) -> None:
        self._lock.post(lambda: self._batcher.end(request, Ending("cancelled")))

    def _checked(self, prompt: Prompt) -> tuple[list[int], Spans]:
        architecture, (tokens, images) = self._runner.architecture, Spans.split(prompt)
        style = self._tower and self._tower.style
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
        if length > (asked := self._cache.budget.limits.context or context):
            raise InputError(f"{length} tokens exceed the context of {asked} that was asked for")
        if length > self.context_length:
            raise OutOfMemoryError(
                f"{length} tokens need {format_bytes(self._cache.budget.footprint(length))} "
                f"of state, but the state budget is {format_bytes(self._cache.budget.total)}"
            )
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {vocabulary}")
        return images.merged(ids.tolist()), images


def _never_asked(logits: Array) -> int:
    raise AssertionError("a request that pools has no logits to sample from")
