"""Runs Gemma 4's assistant, whose plans bind the target's cache and only ever read it."""

from collections import abc

import numpy as np

from opdock import Graph, Plan, Workload
from opdock.backend import Array
from opdock_llm.architectures.gemma4_assistant import Gemma4Assistant
from opdock_llm.drafting.drafter import ModelDrafter
from opdock_llm.engine.decoder import Decoder
from opdock_llm.engine.job import Job
from opdock_llm.modeling.batch import Batch, Feed, Shape, pack


class Assistant(ModelDrafter):
    def __init__(self, architecture: Gemma4Assistant, target: Decoder, confidence: float) -> None:
        super().__init__(confidence)
        self._architecture, self._target = architecture, target
        self._hidden: dict[Job, Array] = {}
        """What gave each job its last token."""
        for pool in target.memory.paged:
            # It sees a whole window before the last token in the cache, and that token too.
            pool.reach = pool.window and pool.window + 1
        target.show_hidden()
        target.set_aside("assistant", self._graph(self._widest()))
        target.companions.append(self._workload)

    def load(self) -> None:
        self._plan(self._widest())

    def draft(self, lengths: abc.Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job in lengths}
        feeds = [Feed(job.sequence, job.tokens[-1:]) for job in lengths]
        hidden, going = np.stack([self._hidden[job] for job in lengths]), dict(enumerate(lengths))
        while going:  # Rows that have ended stay in the batch, so that one plan serves each pass.
            outputs = self.predict(feeds, hidden)
            hidden = outputs["hidden"]
            for row, job in list(going.items()):
                if (best := self.pick(outputs["logits"][row])) is not None:
                    drafts[job].append(int(outputs["ids"][row, best]) if "ids" in outputs else best)
                    feeds[row] = Feed(job.sequence, drafts[job][-1:])
                if best is None or len(drafts[job]) == lengths[job]:
                    del going[row]
        return drafts

    def predict(self, feeds: abc.Sequence[Feed], hidden: Array) -> dict[str, Array]:
        """The outputs of `Gemma4Assistant`, for a token that would come next in each sequence."""
        memory, rotaries = self._target.memory, self._architecture.rotaries
        shape, inputs = pack(feeds, memory, rotaries, self._target.parallel, peek=True)
        inputs["hidden"] = np.zeros((shape.tokens, hidden.shape[1]), np.float32)
        inputs["hidden"][: len(feeds)] = hidden
        return {name: x[: len(feeds)] for name, x in self._plan(shape).run(inputs).items()}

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

    def _workload(self) -> Workload:
        target, schedule = self._target, self._target.scheduler.schedule
        shapes = [x for x in target.shapes() if x.tokens == x.sequences]
        return Workload(
            "the assistant",
            [schedule(self._graph(self._widest()))],
            lambda: (schedule(self._graph(shape)) for shape in shapes),
            repr(shapes),
        )

    def _widest(self) -> Shape:
        return Shape.decoding(self._target.memory, self._target.parallel, self._target.parallel)

    def _plan(self, shape: Shape) -> Plan:
        return self._target.plan((Assistant, shape), lambda: self._graph(shape))

    def _graph(self, shape: Shape) -> Graph:
        batch = Batch(shape, self._target.memory, self._architecture.rotaries)
        for name, tensor in self._architecture.predict(batch).items():
            batch.graph.output(name, tensor)
        return batch.graph
