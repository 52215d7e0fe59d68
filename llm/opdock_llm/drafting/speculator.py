"""Adds drafts to the steps in which every request is decoding."""

import time
from collections import abc

from opdock.backend import Array
from opdock_llm.batch import Feed, bucket
from opdock_llm.decoder import MAX_PLANS, Decoder
from opdock_llm.drafting.drafter import Drafter
from opdock_llm.drafting.pace import Pace
from opdock_llm.drafting.settings import Drafting
from opdock_llm.job import Job

_ROWS = 32
"""In a step, unless one draft is longer. More seldom pay, and each plan holds their logits."""


class Speculator:
    """One of its `drafters` serves a step: the one that promises most, or else the first."""

    def __init__(
        self, target: Decoder, drafters: abc.Sequence[Drafter], settings: Drafting
    ) -> None:
        self._target, self.drafters, self._settings = target, drafters, settings
        self.drafted = self.accepted = 0
        self._pace = Pace()
        self._decoding: set[Job] = set()
        """Those that have had a token since they last started to run."""
        self._author: Drafter | None = None
        """Of this step's drafts."""
        each = 1 + settings.most
        self._rows = min(target.max_wanted, target.parallel * each, max(_ROWS, each))
        more = MAX_PLANS * max(0, bucket(self._rows) - bucket(target.parallel))
        target.set_aside(
            "logits of drafts", [more * x["output"] for x in target.schedule(1).memory]
        )

    def run(self, feeds: dict[Job, Feed]) -> dict[str, Array]:
        """`Decoder.run`, after it has lengthened `feeds` by any drafts."""
        self._author = None
        if not self._decoding.issuperset(feeds):  # Beside a prompt, a row is never cheap.
            return self._target.run(list(feeds.values()))
        for job, draft in self._drafts(list(feeds)).items():
            if draft := self._reserved(job, draft):
                feeds[job] = Feed(job.sequence, [job.tokens[-1], *draft], 1 + len(draft))
        began = time.perf_counter()
        outputs = self._target.run(list(feeds.values()))
        seconds = time.perf_counter() - began
        self._pace.stepped(len(feeds), len(outputs["logits"]), seconds, self._author)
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
        if self._settings.paced:
            speedup, lengths = self._pace.choose(drafter, chances, room)
        offer, least = {}, max(1, self._settings.least)
        for job, length in lengths.items():
            if (length := min(max(length, least), len(chances[job]), room)) >= least:
                offer[job], room = length, room - length
        return speedup, offer

    def _most(self, job: Job) -> int:
        """The step gives a token beyond its draft, for which the reply must have room too."""
        return min(self._settings.most, job.longest - len(job.tokens) - 1) if job.drafts else 0

    def _reserved(self, job: Job, draft: list[int]) -> list[int]:
        """As much of it as the budget holds. A draft pre-empts nobody."""
        while draft and len(draft) >= self._settings.least:
            if self._target.memory.reserve(job.sequence, len(draft), draft=True):
                return draft
            draft = draft[: len(draft) // 2]
        return []
