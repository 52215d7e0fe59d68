"""The last step of loading: from a `MemoryPlan` to an engine that obeys it."""

from contextlib import ExitStack

from opdock import Scheduler
from opdock_llm.engine.drafting.draft_model import DraftModel
from opdock_llm.engine.drafting.drafter import Drafter
from opdock_llm.engine.drafting.head import HeadDrafter
from opdock_llm.engine.drafting.lookup import Lookup
from opdock_llm.engine.drafting.speculator import Speculator
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.engine.tower_runner import TowerRunner
from opdock_llm.planning.companions import DRAFT_LOGITS
from opdock_llm.planning.embedding_steps import HIDDEN_STATES
from opdock_llm.planning.memory_plan import MemoryPlan
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.sizing import MAX_PLANS, PLAN_BUFFERS, PROGRAMS, SCRATCH

_OF_PLANS = PLAN_BUFFERS, DRAFT_LOGITS, HIDDEN_STATES, PROGRAMS


def build(parts: ModelParts, plan: MemoryPlan) -> Engine:
    """An engine with its weights loaded. Closing it frees them, and leaves the devices open."""
    with ExitStack() as stack:
        scheduler = stack.enter_context(scheduler_for(plan))
        runner = ModelRunner(plan.model, scheduler)
        tower = TowerRunner(plan.tower, scheduler) if plan.tower else None
        speculator = _speculator(parts, plan, runner) if plan.draft_rows else None
        for each in runner, tower, speculator:
            if each:
                each.load()
        engine = Engine(runner, speculator, tower)
        stack.pop_all()
        return engine


def scheduler_for(plan: MemoryPlan) -> Scheduler:
    """Most plans are far smaller than the largest, so more of them fit what is reserved."""
    reserved = [room.reserved for room in plan.model.budget.rooms.devices]
    # Each fixed shape may have an assistant's plan and one for pooling, and none is ever dropped.
    plans = MAX_PLANS + (3 * len(fixed.shapes) if (fixed := plan.model.graphs.fixed) else 0)
    plans += len(plan.model.wide_shapes((), plan.draft_rows))
    scratch = [x.get(SCRATCH, 0) for x in reserved] if plan.model.graphs.wide else []
    return Scheduler(
        *plan.devices,
        split=plan.split,
        max_plans=plans * (2 if plan.draft_model else 1),
        plan_bytes=[sum(x.get(y, 0) for y in _OF_PLANS) for x in reserved],
        scratch_bytes=scratch,
    )


def _speculator(parts: ModelParts, plan: MemoryPlan, target: ModelRunner) -> Speculator:
    settings, vocab_size = parts.drafting, parts.architecture.vocab_size
    drafters: list[Drafter] = [Lookup(vocab_size)] if settings.ngram else []
    if parts.head:
        drafters.append(HeadDrafter(parts.head, target, settings.min_probability))
    elif plan.draft_model:
        runner = ModelRunner(plan.draft_model, target.scheduler)
        drafters.append(DraftModel(runner, vocab_size, settings.min_probability))
    return Speculator(target, drafters, settings, plan.draft_rows)
