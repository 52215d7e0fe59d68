"""Drives Hypothesis over one subject, and keeps the tally and the smallest failure."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.errors import Flaky

from opdock.backend import Device
from opdock_conformance.audit import ViolationError
from opdock_conformance.cases import Case
from opdock_conformance.checking import RAN, Route, check
from opdock_conformance.strategies import Subject

CASES = {"quick": 40, "standard": 160, "deep": 1600}
"""For each profile, the cases of a subject whose share is 1."""


@dataclass(frozen=True)
class Failure:
    message: str
    case: Case | None = None


@dataclass
class Result:
    subject: Subject
    routes: Counter[Route] = field(default_factory=Counter)
    precisions: set[str] = field(default_factory=set)
    worst: float = 0.0
    failure: Failure | None = None


def case_count(subject: Subject, profile: str) -> int:
    return round(CASES[profile] * subject.share)


def examine(
    device: Device,
    subject: Subject,
    profile: str,
    seed: int,
    on_case: Callable[[], object] = lambda: None,
) -> Result:
    """Check `subject` on `device`. Its cases depend on the seed, and on no other subject."""
    result = Result(subject)

    @hypothesis.seed(seed << 32 | zlib.crc32(str(subject).encode()))
    @hypothesis.settings(
        max_examples=case_count(subject, profile),
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(subject.cases())
    def conforms(case: Case) -> None:
        try:
            outcome = check(device, case)
        except ViolationError as violation:
            result.failure = Failure(str(violation), case)  # Hypothesis ends on the smallest.
            raise ViolationError from None  # One origin, so that a shrink may change the symptom.
        if result.failure is None:
            result.routes[outcome.route] += 1
            result.precisions.update([str(outcome.precision)] if outcome.precision else [])
            result.worst = max(result.worst, outcome.worst)
            on_case()

    # A device that fails only now and then is flaky to Hypothesis, and wrong all the same.
    with contextlib.suppress(ViolationError):
        try:
            conforms()
        except Flaky:
            if result.failure is None:
                raise
    if result.failure is None and _mostly_too_large(result.routes):
        result.failure = Failure("its stated memory limits leave almost no case that can run")
    return result


def _mostly_too_large(routes: Counter[Route]) -> bool:
    return routes["too large"] > 10 * sum(routes[route] for route in RAN) and not routes["declined"]
