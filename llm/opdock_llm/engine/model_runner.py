"""`ModelRunner`: runs batches through a model, with one cached plan for each shape."""

import gc
from collections import abc

from opdock import Graph, OutOfMemoryError, Plan, Schedule, Scheduler, format_bytes
from opdock.backend import Array
from opdock_llm.cache.manager import CacheManager
from opdock_llm.cache.pools import Sequence
from opdock_llm.engine.inputs import Feed, pack, shape_for
from opdock_llm.engine.logits import StepOutputs
from opdock_llm.modeling.batch import BatchShape
from opdock_llm.modeling.lora import pack_scales
from opdock_llm.modeling.whole_texts import pack_texts
from opdock_llm.planning.memory_plan import TextPlan


class ModelRunner:
    """One thread uses it at a time. After an error from a step, call `cache.reset`."""

    def __init__(self, plan: TextPlan, scheduler: Scheduler) -> None:
        self.plan, self.scheduler = plan, scheduler
        self.architecture = plan.graphs.architecture
        self.cache = CacheManager(plan.budget, scheduler)

    def load(self) -> None:
        """Load the weights, and take the scratch memory of the largest step."""
        for tokens, rows in (self.plan.chunk, self.plan.max_logit_rows), (1, 1):
            self._step_plan(self.plan.graphs.prefill_shape(tokens, rows))
        self.plan.graphs.forget_schedules()

    def warm_up(self, drafted: int = 0) -> None:
        """Build the plans that decode each number of requests, or all if the shapes are few.

        A step may check so many `drafted` rows.
        """
        graphs = self.plan.graphs
        # The first requests would outgrow plans on the first segments at once.
        while self.cache.grow() and graphs.wide:
            pass
        wide_shapes = self.plan.wide_shapes(self.cache.segments, drafted)
        for shape in graphs.fixed.shapes if graphs.fixed else wide_shapes:
            self._step_plan(shape)
        if graphs.wide:
            self.cache.warm_up()
        for count in range(1, self.plan.parallel + 1):
            self.prepare(count, count)

    def prepare(self, rows: int, sequences: int) -> None:
        """Build the plan of such a step of decoding, ahead of the first."""
        self._step_plan(self.plan.graphs.shape(rows, rows, sequences, None, self.cache.segments))

    def compiled(self, key: abc.Hashable, build: abc.Callable[[], Graph | Schedule]) -> Plan:
        """The cached plan of any graph, split as the model is. Keys are this runner's own."""
        collecting = gc.isenabled()
        try:
            gc.disable()  # Looking for cycles among a new plan's objects would double its cost.
            return self.scheduler.plan((self.cache, key), build)
        finally:
            if collecting:
                gc.enable()

    def step(self, feeds: abc.Sequence[Feed]) -> Array:
        """Extend each sequence, and give the rows of logits that were asked for, in order."""
        outputs = self.run(feeds)
        return outputs.logits(0, outputs.count)

    def run(self, feeds: abc.Sequence[Feed], *, embeds: bool = False) -> StepOutputs:
        """Extend each sequence. A step that `embeds` gives hidden rows, and no logits."""
        cache = self.cache
        for sequence, tokens, _ in feeds:
            if not sequence.reserved and not cache.reserve(sequence, len(tokens), alone=True):
                total, used = format_bytes(cache.budget.total), format_bytes(cache.used_bytes)
                raise OutOfMemoryError(
                    f"{len(sequence.tokens) + len(tokens)} tokens do not fit the state budget of "
                    f"{total}, of which {used} is held"
                )
        shape = shape_for(feeds, self.plan, cache)
        shape = self.plan.graphs.embedding(shape) if embeds else shape
        run = self._step_plan(shape).submit(self._inputs(feeds, shape))
        for feed in feeds:
            if not feed.sequence.drafted:
                cache.commit(feed.sequence, feed.tokens)
        count = sum(feed.logit_rows for feed in feeds)
        if count or self.plan.graphs.fixed:  # Each fixed run holds logits, which would add up.
            cache.settle()
        if not count:
            cache.pending.append(run)
            if shape.logit_rows and self.plan.graphs.gives_candidates:
                cache.settle()  # While it was pending, the next run would copy its unwanted logits.
        return StepOutputs(run, count, self.architecture.vocab_size)

    def encode(self, feeds: abc.Sequence[Feed], types: abc.Sequence[abc.Sequence[int]]) -> Array:
        """An encoder's hidden state for each token of these whole texts, and then padding."""
        lengths = [len(feed.tokens) for feed in feeds]
        shape = self.plan.graphs.shape(sum(lengths), 1, len(feeds))
        inputs = self._inputs([feed._replace(logit_rows=0) for feed in feeds], shape)
        inputs |= pack_texts([*zip(lengths, types, strict=True)], shape)
        hidden = self._step_plan(shape).run(inputs)["hidden"]
        for feed in feeds:
            self.cache.commit(feed.sequence, feed.tokens)
        return hidden

    def extend(self, sequence: Sequence, tokens: abc.Sequence[int]) -> Array:
        """Feed at least one token, chunk by chunk, and give the logits after the last."""
        for start in range(0, len(tokens), self.plan.chunk):
            stop = start + self.plan.chunk
            logits = self.step([Feed(sequence, tokens[start:stop], stop >= len(tokens))])
        row: Array = logits[0]
        return row

    def _inputs(self, feeds: abc.Sequence[Feed], shape: BatchShape) -> dict[str, Array]:
        runs = ((feed.sequence.salt, len(feed.tokens)) for feed in feeds)
        scales = pack_scales(self.plan.graphs.adapters, runs, shape.tokens)
        return pack(feeds, shape, self.cache, self.architecture.rotaries) | scales

    def _step_plan(self, shape: BatchShape) -> Plan:
        return self.compiled(shape, lambda: self.plan.graphs.graph_or_schedule(shape))
