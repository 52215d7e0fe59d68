"""The steps that a planned model can give its devices, so that a GPU can be checked on them."""

import contextlib
from collections import abc
from dataclasses import replace

from opdock import OutOfMemoryError, Schedule, Workload, ops
from opdock_llm.modeling.architecture import DraftHead
from opdock_llm.modeling.batch import BatchShape, bucket
from opdock_llm.planning.memory_plan import MemoryPlan, TextPlan
from opdock_llm.planning.parts import ModelParts

_MIDDLE_CONTEXT, _FEW_TOKENS = 4096, 4


def workloads(parts: ModelParts, plan: MemoryPlan) -> abc.Iterator[Workload]:
    yield _of_text_model("this model", plan.model)
    if plan.draft_model:
        yield _of_text_model("the draft model", plan.draft_model)
    if parts.head:
        yield _of_head(parts.head, plan.model)
    if plan.tower:
        yield Workload("the vision tower", plan.tower.schedules)


def _of_text_model(name: str, plan: TextPlan) -> Workload:
    graphs, shapes = plan.graphs, _shapes(plan)

    def others() -> abc.Iterator[Schedule]:
        for shape in shapes:
            with contextlib.suppress(OutOfMemoryError):  # Then no plan of that shape can run.
                yield graphs.schedule(graphs.graph(shape))
        yield from (graphs.schedule(graphs.page_copy(pool)) for pool in graphs.cache.pools)

    return Workload(name, [plan.schedule(plan.chunk), plan.schedule(1)], others, repr(shapes))


def _of_head(head: DraftHead, plan: TextPlan) -> Workload:
    def schedule(shape: BatchShape) -> Schedule:
        return plan.graphs.schedule(plan.graphs.head_graph(head, shape))

    decodes = (shape for shape in _shapes(plan) if shape.tokens == shape.sequences)
    first, *rest = plan.decode_shapes if plan.graphs.fixed else decodes
    return Workload("the drafting head", [schedule(first)], lambda: map(schedule, rest), repr(rest))


def _shapes(plan: TextPlan) -> list[BatchShape]:
    """Each kind of batch that `engine.inputs.shape_for` makes, at each padded number of tokens.

    The length of the context and the number of segments pick kernels too. To try them with every
    batch would take too long, so a single decode has each length, and the other kinds have two.
    """
    if plan.graphs.fixed:
        return plan.graphs.fixed.shapes
    graphs, counts = plan.graphs, sorted({bucket(n + 1) for n in range(plan.chunk)})
    rows, parallel = plan.max_logit_rows, bucket(plan.parallel)
    # With logits for every token, a prompt has the shape of one request's draft.
    prompts = [graphs.prefill_shape(n, min(n, rows)) for n in counts]
    decodes = [graphs.shape(n, n, n) for n in counts if n <= parallel]
    # Several prompts or drafts, or a prompt beside decodes, take a row of pages for every request.
    mixed = [x._replace(sequences=parallel) for x in prompts if x.tokens > 2]
    if graphs.wide:
        mixed = [x._replace(sequences=min(parallel, x.tokens)) for x in mixed]
    segments = [n if graphs.fixed_pools else 2 for n in plan.budget.segments.values()]

    def at_length(shape: BatchShape, length: int) -> BatchShape:
        pages = (replace(x, largest_step=shape.tokens).peak(length) for x in graphs.cache.paged)
        return graphs.shape(*shape[:3], pages, tuple(segments))

    longest = plan.budget.longest
    longer = [at_length(decodes[0], longest)]
    # Decomposed attention works in tiles, and that one decode already has the largest.
    if ops.attention.name not in (x.op for x in plan.schedule(1).notes if x.kind == "decomposed"):
        longer += (at_length(decodes[0], 1 << power) for power in range(longest.bit_length()))
        ends = [x for x in (*prompts, *mixed) if x.tokens in (_FEW_TOKENS, counts[-1])]
        widths = graphs.wide.widths[:-1] if graphs.wide else ()
        middles = _MIDDLE_CONTEXT, *(width * graphs.cache.page_size for width in widths)
        for length in *(x for x in middles if x < longest), longest:
            longer += (at_length(shape, length) for shape in (decodes[-1], *ends))
    return list(dict.fromkeys([*prompts, *decodes, *mixed, *longer]))
