"""The steps that a planned model can give its devices, so that a GPU can be checked on them."""

import contextlib
from collections import abc

from opdock import Graph, OutOfMemoryError, Schedule, Workload, ops
from opdock.dtypes import i32
from opdock_llm.modeling.architecture import DraftHead
from opdock_llm.modeling.batch import BatchShape, bucket
from opdock_llm.modeling.cache_layout import PoolLayout
from opdock_llm.planning.memory_plan import MemoryPlan, TextPlan
from opdock_llm.planning.parts import ModelParts

_LONG_CONTEXT = 4096
"""Enough positions for attention to take the kernels that it has for long contexts."""


def workloads(parts: ModelParts, plan: MemoryPlan) -> abc.Iterator[Workload]:
    yield _of_text_model("this model", plan.model)
    if plan.draft_model:
        yield _of_text_model("the draft model", plan.draft_model)
    if isinstance(parts.drafter, DraftHead):
        yield _of_head(parts.drafter, plan.model)
    if plan.tower:
        yield Workload("the vision tower", plan.tower.schedules)


def _of_text_model(name: str, plan: TextPlan) -> Workload:
    graphs, shapes = plan.graphs, _shapes(plan)

    def others() -> abc.Iterator[Schedule]:
        for shape in shapes:
            with contextlib.suppress(OutOfMemoryError):  # Then no plan of that shape can run.
                yield graphs.schedule(graphs.graph(shape))
        yield from (graphs.schedule(_page_copy(pool)) for pool in graphs.cache.pools)

    return Workload(name, [plan.schedule(plan.chunk), plan.schedule(1)], others, repr(shapes))


def _of_head(head: DraftHead, plan: TextPlan) -> Workload:
    def schedule(shape: BatchShape) -> Schedule:
        return plan.graphs.schedule(plan.graphs.head_graph(head, shape))

    first, *rest = (shape for shape in _shapes(plan) if shape.tokens == shape.sequences)
    return Workload("the assistant", [schedule(first)], lambda: map(schedule, rest), repr(rest))


def _shapes(plan: TextPlan) -> list[BatchShape]:
    """One for each padded number of tokens, of rows of logits and of sequences.

    A few more have a long context in two segments, as all of these can pick a kernel.
    """
    graphs, counts = plan.graphs, sorted({bucket(n + 1) for n in range(plan.chunk)})
    prompts = [graphs.prefill_shape(n, min(n, plan.max_logit_rows)) for n in counts]
    decodes = [graphs.shape(n, n, n) for n in counts if n <= bucket(plan.parallel)]
    mixed = prompts[-1]._replace(sequences=bucket(plan.parallel))
    long = graphs.prefill_shape(min(_LONG_CONTEXT, graphs.architecture.context_length), 1)
    longs = [
        shape._replace(columns=long.columns, segments=(2,) * len(shape.segments))
        for shape in (decodes[0], decodes[-1], prompts[-1], mixed)
    ]
    return list(dict.fromkeys([*prompts, *decodes, mixed, *longs]))


def _page_copy(pool: PoolLayout) -> Graph:
    graph = Graph()
    ids = graph.input("ids", i32, (2, 1))
    for name in pool.rows:
        table = pool.table(graph, name, 1)
        ops.scatter_rows(table, ids[1], ops.gather_rows(table, ids[0]))
    return graph
