"""The graphs of one model's steps, and their schedules under one split of its devices."""

from collections import abc
from dataclasses import dataclass, field

from opdock import Graph, Schedule, Split, State, Tensor, ops
from opdock.backend import Device
from opdock.dtypes import i32
from opdock_llm.modeling.architecture import Architecture, DraftHead
from opdock_llm.modeling.batch import Batch, BatchShape, bucket, power_of_two
from opdock_llm.modeling.cache_layout import CacheLayout, PoolLayout
from opdock_llm.modeling.lora import Adapters
from opdock_llm.planning.fixed_shapes import FixedShapes
from opdock_llm.planning.wide_shapes import WideShapes

CANDIDATES = 128
"""How many of each row's highest logits a step gives, where its device picks them."""
_FEWEST_SUMS, _MOST_SUMS = 32, 256


@dataclass(frozen=True, eq=False)
class StepGraphs:
    architecture: Architecture
    cache: CacheLayout
    devices: abc.Sequence[Device]
    split: Split
    min_columns: int
    """The fewest columns in a page table. Each doubling beyond that is a new shape."""
    image_embeddings: abc.Sequence[State] = ()
    head: DraftHead | None = None
    """A drafting head. Each step writes any state of its own, and gives it the `hidden` rows."""
    fixed: FixedShapes | None = None
    """The only shapes, if a device has asked for few."""
    fixed_pools: bool = False
    """Whether the pools are whole from the start, as they are with fixed shapes."""
    adapters: Adapters = field(default_factory=Adapters)
    texts: int = 1
    """The most sequences in a step of an encoder."""
    wide: WideShapes | None = None
    """The shapes, if spare columns cost the devices nothing."""
    gives_candidates: bool = False
    """Whether a step gives the highest logits, and leaves the rest on their device."""
    _schedules: dict[BatchShape, Schedule] = field(default_factory=dict, init=False)

    def shape(
        self,
        tokens: int,
        logit_rows: int,
        sequences: int,
        pages: abc.Iterable[int] | None = None,
        segments: tuple[int, ...] | None = None,
    ) -> BatchShape:
        """The padded shape that holds such a batch: by default a short one, in a new cache."""
        if not self.architecture.causal:  # It gives every token's state, so only those count.
            logit_rows, sequences = 1, 1 if self.fixed else min(bucket(tokens), self.texts)
        pages = [1] * len(self.cache.paged) if pages is None else list(pages)
        if self.fixed and (shape := self.fixed.holding(tokens, logit_rows, sequences, pages)):
            return shape
        segments = segments or (1,) * len(self.cache.pools)
        if self.wide:
            return self.wide.holding(tokens, logit_rows, sequences, pages, segments)
        columns = tuple(max(self.min_columns, power_of_two(count)) for count in pages)
        return BatchShape(bucket(tokens), bucket(logit_rows), bucket(sequences), columns, segments)

    def prefill_shape(self, tokens: int, logit_rows: int) -> BatchShape:
        """The shape of a sequence's first step."""
        pages = (-(-tokens // pool.page_size) for pool in self.cache.paged)
        return self.shape(tokens, logit_rows, 1, pages)

    def embedding(self, shape: BatchShape) -> BatchShape:
        """The same step, with hidden states for its rows. A model with no head has no other."""
        return shape._replace(embeds=self.architecture.generates)

    def graph(self, shape: BatchShape) -> Graph:
        head, rotaries = self.head, self.architecture.rotaries
        follows = bool(head and head.caches)
        batch = Batch(
            shape,
            self.cache,
            rotaries,
            self.image_embeddings,
            all_hidden=follows,
            adapters=self.adapters,
        )
        logits, hidden = self.architecture(batch), batch.hidden
        if head and follows and hidden is not None:
            with batch.graph.scope("drafting head"):
                head.follow(batch, hidden)
            hidden = batch.logit_rows(hidden)
        if shape.logit_rows and (shape.embeds or not self.architecture.generates):
            assert hidden is not None
            batch.graph.output("hidden", hidden)
        elif shape.logit_rows:
            batch.graph.output("logits", logits, lazy=self.gives_candidates)
            if self.gives_candidates:
                _output_candidates(logits)
            if head and hidden is not None:
                batch.graph.output("hidden", hidden)
        return batch.graph

    def head_graph(self, head: DraftHead, shape: BatchShape) -> Graph:
        """The graph of a drafting head, which reads this model's cache."""
        batch = Batch(shape, self.cache, head.rotaries)
        for name, tensor in head.predict(batch).items():
            batch.graph.output(name, tensor)
        return batch.graph

    def page_copy(self, pool: PoolLayout) -> Graph:
        """The graph that copies a page, which is like those that move one to the host and back."""
        graph = Graph()
        ids = graph.input("ids", i32, (2, pool.page_size))
        segments = self.fixed.segments[self.cache.pools.index(pool)] if self.fixed else 1
        for name in pool.rows:
            table = pool.table(graph, name, segments)
            ops.scatter_rows(table, ids[1], ops.gather_rows(table, ids[0]))
        return graph

    def schedule(self, graph: Graph) -> Schedule:
        return Schedule.of(graph, self.devices, self.split)

    def sizing_schedule(self, shape: BatchShape) -> Schedule:
        """The schedule of a step. It is kept, since planning asks again and loading can use it."""
        if shape not in self._schedules:
            self._schedules[shape] = self.schedule(self.graph(shape))
        return self._schedules[shape]

    def graph_or_schedule(self, shape: BatchShape) -> Graph | Schedule:
        return self._schedules.get(shape) or self.graph(shape)

    def forget_schedules(self) -> None:
        self._schedules.clear()


def _output_candidates(logits: Tensor) -> None:
    """Each row's highest logits, and sums of its parts, which show whether all are finite.

    A device sums the parts side by side. If no number of them divides the row, the few logits
    that are left over are given as they are.
    """
    graph, (rows, vocab_size) = logits.graph, logits.shape
    values, ids = ops.top_k(logits, k=min(CANDIDATES, vocab_size))
    most = min(_MOST_SUMS, vocab_size)
    parts = max((n for n in range(_FEWEST_SUMS, most + 1) if vocab_size % n == 0), default=most)
    summed = vocab_size - vocab_size % parts
    graph.output("candidates", values)
    graph.output("candidate ids", ids)
    graph.output("logit sums", ops.reduce("sum", logits[:, :summed].reshape(rows, parts, -1)))
    if summed < vocab_size:
        graph.output("last logits", logits[:, summed:])
