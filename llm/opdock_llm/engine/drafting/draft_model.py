"""A smaller model as a drafter. It has its own state, and reads the text only when it drafts."""

from collections import abc
from dataclasses import dataclass, field

from opdock.backend import Array
from opdock_llm.cache.manager import CacheManager
from opdock_llm.cache.pools import Sequence
from opdock_llm.engine.drafting.drafter import ModelDrafter
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.job import Job
from opdock_llm.engine.logits import LogitRow
from opdock_llm.engine.model_runner import ModelRunner


@dataclass
class _Track:
    """What the draft model has of one job."""

    tokens: list[int] = field(default_factory=list)
    """The job's tokens, less its images and any that are outside this model's vocabulary."""
    read: int = 0
    """How many of the job's tokens have been copied to `tokens` or left out."""
    forks: list[Sequence] = field(default_factory=list)
    """Its state, and then that after each token of a draft, until the target has chosen one."""


class DraftModel(ModelDrafter):
    cache: CacheManager

    def __init__(self, runner: ModelRunner, target_vocab_size: int, confidence: float) -> None:
        super().__init__(confidence)
        self._runner, self.cache = runner, runner.cache
        self._vocab_size = min(runner.architecture.vocab_size, target_vocab_size)
        self._longest = runner.plan.budget.longest
        self._tracks: dict[Job, _Track] = {}

    def load(self) -> None:
        self._runner.load()

    def warm_up(self) -> None:
        self._runner.warm_up()

    def chances(self, job: Job, most: int) -> list[float]:
        return super().chances(job, min(most, self._longest + 1 - len(job.tokens)))

    def draft(self, lengths: abc.Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job in lengths}
        feeds = self._catching_up(list(lengths)[: self._runner.plan.parallel])
        while feeds:
            tokens = self._guesses(list(feeds.values()))
            ready, feeds = [job for job, feed in feeds.items() if feed.logit_rows], {}
            for job, token in zip(ready, tokens, strict=True):
                if token is None:
                    continue
                drafts[job].append(token)
                if len(drafts[job]) < lengths[job] and (fork := self._fork(job)):
                    feeds[job] = Feed(fork, [token])
        return drafts

    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        super().observe(job, drafted, kept, hidden)
        if track := self._tracks.get(job):
            chosen = track.forks.pop(min(kept, len(track.forks) - 1))
            for fork in track.forks:
                self.cache.release(fork)
            track.forks = [chosen]

    def leave(self, job: Job) -> None:
        super().leave(job)
        if track := self._tracks.pop(job, None):
            (sequence,) = track.forks
            if job.cached:
                self.cache.prefixes.store(sequence)
            self.cache.release(sequence)

    def reset(self) -> None:
        super().reset()
        self._tracks.clear()
        self.cache.reset()

    def _guesses(self, feeds: list[Feed]) -> list[int | None]:
        """Run a step, and pick from each of its rows."""
        outputs = self._runner.run(feeds)
        return [self._guess(outputs.row(at)) for at in range(outputs.count)]

    def _guess(self, row: LogitRow) -> int | None:
        if row.candidates and row.candidates.ids.max() < self._vocab_size:
            best = self.pick(row.candidates.logits)
            return None if best is None else int(row.candidates.ids[best])
        return self.pick(row.logits[: self._vocab_size])

    def _catching_up(self, jobs: list[Job]) -> dict[Job, Feed]:
        """Feed the tokens that it has not seen, up to a chunk, so that no reply is held up."""
        feeds, spare = {}, self._runner.plan.chunk - len(jobs)
        for job in jobs:
            track = self._track(job)
            done = len((sequence := track.forks[0]).tokens)
            new = track.tokens[done : done + 1 + spare]
            if new and self.cache.reserve(sequence, len(new), alone=len(self._tracks) == 1):
                feeds[job] = Feed(sequence, new, done + len(new) == len(track.tokens))
                spare -= len(new) - 1
        return feeds

    def _track(self, job: Job) -> _Track:
        track = self._tracks.setdefault(job, _Track())
        track.tokens += (x for x in job.tokens[track.read :] if 0 <= x < self._vocab_size)
        track.read = len(job.tokens)
        if not track.forks:
            known = track.tokens[:-1] if job.cached else []
            track.forks = [self.cache.prefixes.restore(known, job.salt)[0]]
        return track

    def _fork(self, job: Job) -> Sequence | None:
        """A copy of its last state with room for a token, if the budget has that."""
        forks = self._tracks[job].forks
        fork = self.cache.fork(forks[-1])
        if not self.cache.reserve(fork, 1):
            self.cache.release(fork)
            return None
        forks.append(fork)
        return fork
