"""The steps of jobs that pool hidden states, which take turns with those that generate."""

from collections import abc

from opdock_llm.cache.pools import Sequence
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.job import Job
from opdock_llm.engine.model_runner import ModelRunner


class EmbeddingSteps:
    """Only the thread that holds the step lock may call it."""

    def __init__(
        self, runner: ModelRunner, reserve: abc.Callable[[Sequence, int, Job], int]
    ) -> None:
        """`reserve` is `Batcher.reserve`."""
        self._runner, self._reserve = runner, reserve
        self._had_last_step = False

    def in_turn(self, running: list[Job]) -> list[Job]:
        """Those that embed or those that generate, so that neither kind can starve the other."""
        embedding = [job for job in running if job.pooler]
        generating = [job for job in running if not job.pooler]
        self._had_last_step = bool(embedding) and not (generating and self._had_last_step)
        return embedding if self._had_last_step else generating

    def run(self, batch: list[Job], running: abc.Container[Job]) -> list[Job]:
        """Feed a chunk of the oldest jobs, and give those that now have their result."""
        runner, feeds = self._runner, self._feeds(batch, running)
        if not feeds:
            return []
        if runner.architecture.causal:
            hidden = runner.run(list(feeds.values()), embeds=True).hidden
        else:
            hidden = runner.encode(list(feeds.values()), [job.token_types for job in feeds])
        if batch[0].suspect:
            runner.cache.settle()  # Its error must not surface in another's step.
        for job, feed in feeds.items():
            if feed.logit_rows:
                assert job.pooler
                assert hidden is not None
                job.pooler.add(len(job.sequence.tokens), hidden[: feed.logit_rows])
                hidden = hidden[feed.logit_rows :]
        return [job for job in feeds if len(job.sequence.tokens) == len(job.tokens)]

    def _feeds(self, batch: list[Job], running: abc.Container[Job]) -> dict[Job, Feed]:
        plan, causal = self._runner.plan, self._runner.architecture.causal
        feeds, room = {}, plan.chunk
        # Fixed shapes have few rows of results. Any other shape may have one for each token.
        rows = plan.max_logit_rows if plan.graphs.fixed and causal else room
        for job in batch:
            if job not in running or not room or not rows:
                break
            done, every = len(job.sequence.tokens), job.pooler and job.pooler.needs_every_row
            left = len(job.tokens) - done
            if not causal and left > room:
                continue  # An encoder takes a text whole. The oldest always fits.
            if count := self._reserve(job.sequence, min(left, room, rows if every else room), job):
                wanted = count if every or not causal else int(count == left)
                feeds[job] = Feed(job.sequence, job.tokens[done : done + count], wanted)
                room, rows = room - count, rows - wanted
        return feeds
