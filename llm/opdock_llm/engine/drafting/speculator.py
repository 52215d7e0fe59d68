"""Adds drafts to the steps in which every request is decoding."""

import time
from collections import abc

from opdock.backend import Array
from opdock_llm.engine.drafting.drafter import Drafter
from opdock_llm.engine.drafting.pace import Pace
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.job import Job
from opdock_llm.engine.logits import StepOutputs
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.modeling.batch import bucket
from opdock_llm.planning.drafting import Drafting

_FIRST_ROWS = 4
"""The rows of the first drafts: most of what a CPU can gain, and cheap if they are wrong."""


class Speculator:
    """Runs steps with drafts, each from the drafter that promises most, or else the first."""

    def __init__(
        self, target: ModelRunner, drafters: abc.Sequence[Drafter], settings: Drafting, rows: int
    ) -> None:
        """A step that checks drafts has at most so many `rows`."""
        self._target, self.drafters, self._settings = target, drafters, settings
        self.drafted = self.accepted = 0
        self._decoding: set[Job] = set()
        """The jobs that have had a token since they last started to run."""
        self._author: Drafter | None = None
        """The drafter of this step's drafts."""
        self._rows, each = rows, 1 + settings.max_tokens
        first = max(_FIRST_ROWS, 1 + settings.min_tokens) if settings.adaptive else each
        self._first = bucket(min(first, each, self._rows))
        self._pace = Pace(self._first)

    def load(self) -> None:
        for drafter in self.drafters:
            drafter.load()
        self._target.prepare(self._first, 1)  # That may take as long as dozens of steps.

    def warm_up(self) -> None:
        """Build the plans of the model, those that check drafts too, and of its drafters."""
        self._target.warm_up(self._rows)
        self._target.prepare(self._first, 1)
        for drafter in self.drafters:
            drafter.warm_up()

    def run(self, feeds: dict[Job, Feed]) -> StepOutputs:
        """`ModelRunner.run`, after it has lengthened `feeds` by any drafts."""
        self._author = None
        if not self._decoding.issuperset(feeds):  # Beside a prompt, a row is never cheap.
            return self._target.run(list(feeds.values()))
        for job, draft in self._drafts(list(feeds)).items():
            if draft := self._reserved(job, draft):
                feeds[job] = Feed(job.sequence, [job.tokens[-1], *draft], 1 + len(draft))
        began = time.perf_counter()
        outputs = self._target.run(list(feeds.values()))
        seconds = time.perf_counter() - began
        self._pace.stepped(len(feeds), outputs.count, seconds, self._author)
        return outputs

    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        """The step gave `job` a token, from `hidden`, after it `kept` some of its draft."""
        self._decoding.add(job)
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + kept
        for drafter in self.drafters:
            own = drafter is self._author
            drafter.observe(job, drafted * own, kept * own, hidden)

    def leave(self, job: Job) -> None:
        self._decoding.discard(job)
        for drafter in self.drafters:
            drafter.leave(job)

    def reset(self) -> None:
        self._decoding.clear()
        for drafter in self.drafters:
            drafter.reset()

    def _drafts(self, jobs: list[Job]) -> dict[Job, list[int]]:
        room, best, lengths = max(0, self._rows - len(jobs)), 0.0, {}
        for drafter in self.drafters:
            speedup, offer = self._offer(drafter, jobs, room)
            if offer and speedup > best:
                self._author, best, lengths = drafter, speedup, offer
        if not self._author:
            return {}
        began = time.perf_counter()
        drafts = self._author.draft(lengths)
        passes = max(map(len, drafts.values()))
        self._pace.drafted(self._author, len(lengths), passes, time.perf_counter() - began)
        return drafts

    def _offer(self, drafter: Drafter, jobs: list[Job], room: int) -> tuple[float, dict[Job, int]]:
        """The speedup that `drafter` promises, and the lengths of its drafts."""
        chances = {job: drafter.chances(job, self._most(job)) for job in jobs}
        speedup, lengths = 1.0, dict.fromkeys(jobs, max(1, room // len(jobs)))
        if self._settings.adaptive:
            speedup, lengths = self._pace.choose(drafter, chances, room)
        offer, least = {}, max(1, self._settings.min_tokens)
        for job, length in lengths.items():
            if (length := min(max(length, least), len(chances[job]), room)) >= least:
                offer[job], room = length, room - length
        return speedup, offer

    def _most(self, job: Job) -> int:
        """Its longest draft. The step gives one token more, for which the reply needs room too."""
        left = job.longest - len(job.tokens) - 1
        return min(self._settings.max_tokens, self._rows - 1, left) if job.drafts else 0

    def _reserved(self, job: Job, draft: list[int]) -> list[int]:
        """As much of a draft as the cache has room for. A draft pre-empts nobody."""
        while draft and len(draft) >= self._settings.min_tokens:
            if self._target.cache.reserve(job.sequence, len(draft), draft=True):
                return draft
            draft = draft[: len(draft) // 2]
        return []
