"""Turns steps into dispatches. Nothing here calls Vulkan.

No thread's loops may run for long: a watchdog would reset a GPU, and older lavapipe silently ends
them after 65,535 turns. So each planner cuts its long axes into passes, or declines.
"""

from collections.abc import Callable

from opdock import DeviceError, ops
from opdock.backend import Declined, Step, Supported
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.planning import attention, elementwise, matmul, recurrent, rows
from opdock_vulkan.planning.dispatch import Dispatch, Plan, UnsupportedError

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


def dispatches(step: Step, abilities: Abilities) -> list[Dispatch]:
    try:
        plan = _plan(step, abilities)
    except UnsupportedError as error:
        raise DeviceError(f"{step.op} was compiled though it was declined: {error}") from None
    given = step.workspace.end - step.workspace.offset if step.workspace else 0
    if given < plan.workspace:
        raise DeviceError(f"{step.op} needs {plan.workspace} bytes of workspace, not {given}")
    first = Plan(step, abilities)
    if plan.int8_input:
        elementwise.quantize(first, plan.int8_input)
    return first.dispatches + plan.dispatches


def _plan(step: Step, abilities: Abilities) -> Plan:
    if step.op not in _PLANNERS:
        raise UnsupportedError(f"there is no kernel for {step.op}")
    plan = Plan(step, abilities)
    _PLANNERS[step.op](plan)
    return plan
