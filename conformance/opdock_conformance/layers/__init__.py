"""The six layers, and all of their subjects in the order of a run."""

from opdock_conformance.cases import Subject
from opdock_conformance.layers import (
    claims,
    fused,
    graphs,
    joint,
    limits,
    models,
    protocol,
    serving,
    single,
    timing,
)
from opdock_conformance.strategies.base import Strategy

SUBJECTS: tuple[Subject, ...] = (
    *single.SUBJECTS,
    *graphs.SUBJECTS,
    *fused.SUBJECTS,
    *protocol.SUBJECTS,
    *serving.SUBJECTS,
    *limits.SUBJECTS,
    *claims.SUBJECTS,
    *timing.SUBJECTS,
    *joint.SUBJECTS,
    *models.SUBJECTS,
)


def subjects_of(strategy: Strategy) -> list[Subject]:
    """One op's subjects, from each layer that checks ops one by one."""
    return [x for layer in (single, protocol, limits, claims) for x in layer.of_ops([strategy])]
