"""Turns steps into dispatches. Nothing here calls Vulkan.

No thread's loops may run for long: a watchdog would reset a GPU, and older lavapipe silently ends
them after 65,535 turns. So each planner cuts its long axes into passes, or declines.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from opdock import DeviceError, ops
from opdock.backend import Declined, HeadChains, Projections, Step, Supported, fusions
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.planning import attention, elementwise, heads, matmul, recurrent, rows
from opdock_vulkan.planning.dispatch import Dispatch, Plan, Unit, UnsupportedError
from opdock_vulkan.planning.projections import Part, projections

_PLANNERS: dict[ops.Op, Callable[[Plan], None]] = {
    ops.copy: elementwise.copy,
    ops.gather_rows: elementwise.gather_rows,
    ops.scatter_rows: elementwise.scatter_rows,
    ops.unary: elementwise.unary,
    ops.binary: elementwise.binary,
    ops.where: elementwise.where,
    ops.glu: elementwise.glu,
    ops.rope: elementwise.rope,
    ops.reduce: rows.reduce,
    ops.rms_norm: rows.norm,
    ops.layer_norm: rows.norm,
    ops.softmax: rows.softmax,
    ops.top_k: rows.top_k,
    ops.matmul: matmul.matmul,
    ops.matmul_experts: matmul.matmul,
    ops.attention: attention.attention,
    ops.causal_conv1d: recurrent.causal_conv1d,
    ops.gated_delta: recurrent.gated_delta,
}


def supports(step: Step, abilities: Abilities) -> Supported | Declined:
    try:
        plan = _plan(step, abilities)
    except UnsupportedError as error:
        return Declined(str(error))
    return Supported(precision=plan.precision, workspace=plan.workspace)


def units(steps: Sequence[Step], abilities: Abilities) -> Iterator[Unit]:
    """The dispatches of a program, with the steps of each group from `fusions` fused."""
    done = 0
    for _, grouped in itertools.groupby(steps, lambda step: step.group):
        group, start = list(grouped), done
        for run, fusion in fusions(group) if group[0].group is not None else ():
            if parts := _fused(fusion, abilities):
                yield from _alone(steps, range(done, start + run.start), abilities)
                indices = {id(group[at]): start + at for at in run}
                for some, plan in parts:
                    yield Unit(tuple(sorted(indices[id(x)] for x in some)), _checked(plan))
                done = start + run.stop
        yield from _alone(steps, range(done, done := start + len(group)), abilities)


def dispatches(step: Step, abilities: Abilities) -> list[Dispatch]:
    """Those of a step on its own."""
    try:
        plan = _plan(step, abilities)
    except UnsupportedError as error:
        raise DeviceError(f"{step.op} was compiled though it was declined: {error}") from None
    elementwise.quantize_first(plan)
    return _checked(plan)


def _alone(steps: Sequence[Step], indices: range, abilities: Abilities) -> Iterator[Unit]:
    return (Unit((at,), dispatches(steps[at], abilities)) for at in indices)


def _fused(fusion: Projections | HeadChains, abilities: Abilities) -> list[Part]:
    """Nothing, if its steps must run alone."""
    with suppress(UnsupportedError):  # The step that is at fault then says so.
        if isinstance(fusion, Projections):
            return projections(fusion, abilities)
        if heads.fits(fusion.chains):
            heads.heads(plan := Plan(fusion.steps[0], abilities), fusion.chains)
            return [(fusion.steps, plan)]
    return []


def _checked(plan: Plan) -> list[Dispatch]:
    step = plan.step
    given = step.workspace.end - step.workspace.offset if step.workspace else 0
    if given < plan.workspace:
        raise DeviceError(f"{step.op} needs {plan.workspace} bytes of workspace, not {given}")
    return plan.dispatches


def _plan(step: Step, abilities: Abilities) -> Plan:
    if step.op not in _PLANNERS:
        raise UnsupportedError(f"there is no kernel for {step.op}")
    plan = Plan(step, abilities)
    _PLANNERS[step.op](plan)
    return plan
