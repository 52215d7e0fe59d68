"""Sizes what runs beside a text model: its vision tower and its drafters."""

import contextlib
import math
from collections import abc
from dataclasses import replace
from typing import NamedTuple

from opdock import OutOfMemoryError, Schedule, ops
from opdock.backend import Device
from opdock_llm.architectures.vision.tower import Tower, columns_for
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.lora import Adapters
from opdock_llm.planning.drafting import Drafting, step_rows
from opdock_llm.planning.limits import ALL_FREE, Limits
from opdock_llm.planning.memory_plan import TextPlan, TowerPlan
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.placement import is_host
from opdock_llm.planning.rooms import Reserved
from opdock_llm.planning.sizing import DECOMPOSED_CHUNK, TextSizer, room_for_logits
from opdock_llm.planning.state_homes import state_home

TOWER_CHUNK = 512
"""The most patches in one run of a tower's stage."""
DRAFT_LOGITS = "logits of drafts"

_RECURRENT_WEIGHT = 16
"""A recurrent state is in f32, and a draft has one for each of its tokens."""


def plan_tower(
    parts: ModelParts, devices: abc.Sequence[Device], limits: Limits
) -> TowerPlan | None:
    """The tower lies whole on the first device, however the text model is split.

    Its state goes to another, if that one cannot use it.
    """
    if not parts.encoder:
        return None
    context = min(parts.architecture.context_length, limits.context or 1 << 62)
    tower = Tower(parts.encoder, parts.kv_type, context, devices[0].info.max_buffer)
    square, stages, home = parts.encoder.merge**2, tower.stages, 0
    if not is_host(devices[0].info):
        graphs = [tower.graph(stage, square, 1) for stage in {0, stages[-1]}]
        if home := state_home(devices, 0, graphs, {x.name for x in tower.states}).device:
            tower = Tower(
                parts.encoder, parts.kv_type, context, devices[home].info.max_buffer, home
            )

    def schedule(stage: int, tokens: int) -> Schedule:
        graph = tower.graph(stage, tokens * square, columns_for(tower.max_patches))
        return Schedule.of(graph, devices)

    notes = schedule(stages[-1], 1).notes
    decomposed = any(x.kind == "decomposed" and x.op == ops.attention.name for x in notes)
    most = DECOMPOSED_CHUNK if decomposed else TOWER_CHUNK
    # The runs are equal, so that little of the last is padding.
    runs = math.ceil(tower.max_tokens / max(1, most // square))
    tokens = math.ceil(tower.max_tokens / runs)
    while tokens > 1:
        with contextlib.suppress(OutOfMemoryError):
            for stage in {0, *stages[1:2], stages[-1]}:
                schedule(stage, tokens).check_fits()
            break
        tokens //= 2
    schedules = [schedule(stage, tokens) for stage in stages]
    memory = [
        sum(x["weight"] + x["input"] + x["program"] for x in needs)
        + max(x["scratch"] for x in needs)
        for needs in zip(*(each.memory for each in schedules), strict=True)
    ]
    memory[home] += sum(state.nbytes for state in tower.states)
    return TowerPlan(tower, tokens * square, decomposed, schedules, memory)


class DrafterNeeds(NamedTuple):
    reserved: Reserved
    rows: int
    """The most rows of a step that checks drafts."""
    target_limits: Limits
    """A budget that the user gave in bytes is for both models, so the target's may be less."""
    draft_model: TextPlan | None


def drafter_needs(
    sizer: TextSizer, target: TextPlan, shares: abc.Mapping[int, float]
) -> DrafterNeeds:
    """What drafting takes beside the model that `sizer` has planned as `target`."""
    drafter, graphs, limits = sizer.parts.drafter, target.graphs, sizer.limits
    rows = draft_rows(target, sizer.parts.drafting)
    sizes: dict[str, list[int]] = {}
    draft_model = None
    if head := sizer.parts.head:
        widest = graphs.shape(target.parallel, target.parallel, target.parallel)
        schedule = graphs.schedule(graphs.head_graph(head, widest))
        memory = schedule.memory_beside(target.schedule(target.chunk))
        more = len(target.decode_shapes) - 1
        sizes["drafting head"] = [sum(needs.values()) + more * needs["program"] for needs in memory]
    elif drafter:
        own_limits, limits = _shared_limits(target, drafter)
        own = draft_sizer(sizer, own_limits)
        draft_model = own.plan(replace(own.graphs(shares), split=graphs.split))
        budget = draft_model.budget
        rooms = budget.rooms.devices
        sizes["draft model"] = [x.model + budget.most_in(x, budget.total) for x in rooms]
    # Fixed shapes have all their logits reserved already.
    sizes[DRAFT_LOGITS] = [0] * len(sizer.infos) if graphs.fixed else _more_logits(target, rows)
    reserved = [dict(zip(sizes, x, strict=True)) for x in zip(*sizes.values(), strict=True)]
    return DrafterNeeds(reserved, rows, limits, draft_model)


def draft_sizer(target: TextSizer, limits: Limits) -> TextSizer:
    assert target.parts.drafter
    parts = replace(target.parts, architecture=target.parts.drafter, drafter=None, pooling=None)
    parts = replace(parts, adapters=Adapters())
    return replace(target, parts=parts, limits=limits, tower=None)


def draft_rows(target: TextPlan, drafting: Drafting) -> int:
    return min(target.max_logit_rows, step_rows(drafting, target.parallel))


def _more_logits(target: TextPlan, rows: int) -> list[int]:
    """By device, the bytes that cached plans may take for so many rows, beyond those reserved."""
    sizes = []
    for needs, room in zip(target.schedule(1).memory, target.budget.rooms.devices, strict=True):
        more, reserved = (
            room_for_logits(needs["output"], target.max_logit_rows, count, room.free)
            for count in (rows, target.parallel)
        )
        sizes.append(max(0, more - reserved))
    return sizes


def _shared_limits(target: TextPlan, draft: Architecture) -> tuple[Limits, Limits]:
    """The limits of a draft model, and then those of its target."""
    budget, limits = target.budget, target.budget.limits
    own = replace(limits, cache_ram=0, fit=True, context=budget.tokens)
    if own.context and own.state_budget is None:
        return own, limits
    length = min(budget.longest, draft.context_length)
    mine, targets = (_state_size(each, length) for each in (draft, target.graphs.architecture))
    stated = None if limits.state_budget == ALL_FREE else limits.state_budget
    share = (stated or budget.total) * mine // (mine + targets)
    rest = replace(limits, state_budget=stated - share) if stated else limits
    return replace(own, state_budget=share), rest


def _state_size(architecture: Architecture, length: int) -> int:
    """About how many values of a KV cache the state of one sequence is worth."""
    caches, states = architecture.caches.values(), architecture.recurrences.values()
    paged = (
        x.heads * (x.key_size + x.value_size) * min(length, x.window or length) for x in caches
    )
    return sum(paged) + _RECURRENT_WEIGHT * sum(map(math.prod, states))
