"""Matmuls of one operand, fused with each other and with the steps that make the operand."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from opdock import ops
from opdock.backend import Projection, Projections, Step
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.planning import attention, elementwise, matmul, matvec, rows
from opdock_vulkan.planning.dispatch import Plan

Part = tuple[Sequence[Step], Plan]
"""Some of a fusion's steps, and the plan that does them all."""


def projections(fusion: Projections, abilities: Abilities) -> list[Part]:
    """The activations are rounded once, and to int8 by their producer if it can."""
    parts: list[Part] = []
    int8 = halves = None
    for members in _batches(fusion.members, abilities):
        plan = Plan(members[0].matmul, abilities, int8_input=int8, f16_input=halves)
        parts += _multiplied(plan, members)
        int8, halves = plan.int8_input, plan.f16_input

    produced: list[Part] = []
    if fusion.producer:
        plan = Plan(fusion.producer, abilities, int8_output=int8.flat() if int8 else None)
        _produce(plan, fusion.residual)
        produced = [([*filter(None, (fusion.residual, fusion.producer))], plan)]
        int8 = plan.int8_output
    if int8:
        elementwise.quantize_first(next(plan for _, plan in parts if plan.int8_input))
    return [*produced, *parts]


def _produce(plan: Plan, residual: Step | None) -> None:
    planners: dict[ops.Op, Callable[[Plan], None]] = {
        ops.rms_norm: functools.partial(rows.norm, residual=residual),
        ops.glu: elementwise.glu,
        ops.attention: attention.attention,
    }
    planners[plan.step.op](plan)


def _batches(members: Sequence[Projection], abilities: Abilities) -> Iterator[list[Projection]]:
    """The members that share each dispatch of the matrix-vector kernel, and each other alone."""
    kinds: defaultdict[Hashable, list[Projection]] = defaultdict(list)
    for member in members:
        if matmul.has_few_rows(member.matmul):
            kinds[matvec.kind(member.matmul, abilities)].append(member)
        else:
            yield [member]
    for alike in kinds.values():
        types = [matvec.weights(member.matmul)[0].dtype for member in alike]
        distinct = list(dict.fromkeys(types))
        for start in range(0, len(distinct), matvec.MOST_TYPES):
            some = distinct[start : start + matvec.MOST_TYPES]
            yield [member for member, dtype in zip(alike, types, strict=True) if dtype in some]


def _multiplied(plan: Plan, members: Sequence[Projection]) -> Iterator[Part]:
    step, bias = members[0]
    if matmul.has_few_rows(step):
        matvec.multiply(plan, members)
        yield [x for member in members for x in member if x], plan
        return
    matmul.matmul(plan)
    yield [step], plan
    if bias:
        elementwise.binary(plan := Plan(bias, plan.abilities))
        yield [bias], plan
