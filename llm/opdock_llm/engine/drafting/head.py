"""Runs a drafting head, whose plans bind the target's cache.

A head with no keys and values of its own only reads that. One that has them writes its own tables,
at positions that no sequence has reached yet.
"""

from collections import abc
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from opdock import Plan
from opdock.backend import Array
from opdock_llm.cache.pools import Sequence
from opdock_llm.engine.drafting.drafter import ModelDrafter
from opdock_llm.engine.inputs import Feed, pack, shape_for
from opdock_llm.engine.job import Job
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.modeling.architecture import DraftHead
from opdock_llm.modeling.batch import BatchShape


class HeadDrafter(ModelDrafter):
    def __init__(self, head: DraftHead, target: ModelRunner, confidence: float) -> None:
        super().__init__(confidence)
        self._head, self._target = head, target
        self._hidden: dict[Job, Array] = {}
        """The hidden state that gave each job its last token."""

    def load(self) -> None:
        plan = self._target.plan
        self._compiled(plan.graphs.shape(plan.parallel, plan.parallel, plan.parallel))

    def warm_up(self) -> None:
        plan = self._target.plan
        for shape in plan.wide_shapes(self._target.cache.segments):
            if shape.tokens == shape.sequences == shape.logit_rows:
                self._compiled(shape)

    def draft(self, lengths: abc.Mapping[Job, int]) -> dict[Job, list[int]]:
        if not self._head.caches:
            return self._draft(lengths, [job.sequence for job in lengths])
        with ExitStack() as stack:
            lookahead = self._target.cache.lookahead
            cells = {
                x: stack.enter_context(lookahead(x.sequence, n - 1)) for x, n in lengths.items()
            }
            # These share the jobs' pages, but advance by the drafted tokens.
            views = [replace(job.sequence, tokens=job.sequence.tokens.copy()) for job in lengths]
            return self._draft({job: 1 + count for job, count in cells.items()}, views)

    def predict(self, feeds: abc.Sequence[Feed], hidden: Array) -> dict[str, Array]:
        """The head's outputs, for a token that would come next in each sequence."""
        cache = self._target.cache
        shape = shape_for(feeds, self._target.plan, cache)
        inputs = pack(feeds, shape, cache, self._head.rotaries, peek=not self._head.caches)
        inputs["hidden"] = np.zeros((shape.tokens, hidden.shape[1]), np.float32)
        inputs["hidden"][: len(feeds)] = hidden
        return {name: x[: len(feeds)] for name, x in self._compiled(shape).run(inputs).items()}

    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        super().observe(job, drafted, kept, hidden)
        assert hidden is not None
        self._hidden[job] = hidden

    def leave(self, job: Job) -> None:
        super().leave(job)
        self._hidden.pop(job, None)

    def reset(self) -> None:
        super().reset()
        self._hidden.clear()

    def _draft(
        self, lengths: abc.Mapping[Job, int], sequences: list[Sequence]
    ) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job in lengths}
        feeds = [Feed(x, job.tokens[-1:]) for x, job in zip(sequences, lengths, strict=True)]
        hidden, going = np.stack([self._hidden[job] for job in lengths]), dict(enumerate(lengths))
        while going:  # Rows that have ended stay in the batch, so that one plan serves each pass.
            outputs = self.predict(feeds, hidden)
            hidden = outputs["hidden"]
            for row, job in list(going.items()):
                if (best := self.pick(outputs["logits"][row])) is not None:
                    drafts[job].append(int(outputs["ids"][row, best]) if "ids" in outputs else best)
                if best is None or len(drafts[job]) == lengths[job]:
                    del going[row]
                    continue
                if self._head.caches:
                    sequences[row].tokens += feeds[row].tokens
                feeds[row] = Feed(sequences[row], drafts[job][-1:])
        return drafts

    def _compiled(self, shape: BatchShape) -> Plan:
        graphs = self._target.plan.graphs
        return self._target.compiled(
            (HeadDrafter, shape), lambda: graphs.head_graph(self._head, shape)
        )
