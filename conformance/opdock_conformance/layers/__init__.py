"""The six layers, and all of their subjects in the order of a run."""

from opdock_conformance.cases import Subject
from opdock_conformance.layers import claims, graphs, joint, limits, models, protocol, single

SUBJECTS: tuple[Subject, ...] = (
    *single.SUBJECTS,
    *graphs.SUBJECTS,
    *protocol.SUBJECTS,
    *limits.SUBJECTS,
    *claims.SUBJECTS,
    *joint.SUBJECTS,
    *models.SUBJECTS,
)
