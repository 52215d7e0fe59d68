"""Drives Hypothesis over subjects, and keeps each one's tally and smallest failure."""

import contextlib
import math
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky

from opdock_conformance.cases import RAN, Case, Outcome, Route, Subject, ViolationError
from opdock_conformance.drawing import Drawer
from opdock_conformance.isolation import Isolated
from opdock_conformance.judge import Picture

CASES = {"first use": 3, "quick": 22, "standard": 180, "deep": 720}
"""For each profile, the cases of a subject whose share is 1."""

_SHRINK_SECONDS = 20
_OPTIONAL_TRIAL = 0.1
"""The part of an optional subject within which a case must run natively."""
_MOST_LOSSES = 3


@dataclass(frozen=True)
class Failure:
    message: str
    case: Case | None = None
    picture: Picture | None = None
    lost: bool = False
    path: Path | None = None
    """Where the case is saved."""


@dataclass
class Result:
    subject: Subject
    routes: Counter[Route] = field(default_factory=Counter)
    precisions: set[str] = field(default_factory=set)
    worst: float = 0.0
    seconds: float = 0.0
    failure: Failure | None = None
    """The smallest that was found."""
    first_picture: Picture | None = None
    """Of the failure before it was shrunk, where a pattern is easier to see."""
    waiver: str | None = None
    abandoned: bool = False

    @property
    def status(self) -> Literal["passed", "failed", "waived", "not run"]:
        if not self.failure and not self.abandoned:
            return "passed"
        return "waived" if self.waiver else "failed" if self.failure else "not run"

    @property
    def cases(self) -> int:
        return sum(self.routes[route] for route in RAN)

    def count(self, outcome: Outcome) -> None:
        self.routes[outcome.route] += 1
        self.precisions.update(outcome.precisions)
        self.worst = max(self.worst, outcome.worst)


def case_count(subject: Subject, profile: str) -> int:
    """Hypothesis starts with the simplest case, which is not counted in a share."""
    return 1 + math.ceil(CASES[profile] * subject.share)


class _Enough(BaseException):
    """Hypothesis lets this through."""


class Examiner:
    """Checks subjects on one device. A subject's cases depend on the seed, and on no other."""

    def __init__(self, device: Isolated, profile: str, seed: int, *, shrink: bool = True) -> None:
        self._device, self._profile, self._seed, self._shrink = device, profile, seed, shrink
        self._failures = 0
        self._losses: Counter[str] = Counter()
        self._ever_passed = False

    def examine(self, subject: Subject, on_case: Callable[[], object] = lambda: None) -> Result:
        result, began = Result(subject), time.monotonic()
        # Each loss costs seconds, and after a few of one op the rest would tell nothing new.
        losses = (
            self._losses[subject.op] * bool(subject.op)
            if self._ever_passed
            else self._losses.total()
        )
        if losses >= _MOST_LOSSES:
            result.abandoned = True
            return result
        with _scratch_home(), contextlib.suppress(ViolationError, _Enough):
            try:
                self._search(result, on_case)
            except Flaky:  # A device that fails only now and then is wrong all the same.
                if result.failure is None:
                    raise
        if not result.failure and result.routes["too large"] > 10 * (result.cases + 1):
            result.failure = Failure("its stated memory limits leave almost no case that can run")
        if result.failure:
            self._failures += 1
            self._losses[subject.op] += result.failure.lost
        self._ever_passed |= bool(result.cases)
        result.seconds = time.monotonic() - began
        return result

    def _search(self, result: Result, on_case: Callable[[], object]) -> None:
        subject, count = result.subject, case_count(result.subject, self._profile)
        deadline = float("inf")

        @hypothesis.seed(self._seed << 32 | zlib.crc32(str(subject).encode()))
        @hypothesis.settings(
            max_examples=count,
            phases=[Phase.generate, Phase.shrink],
            suppress_health_check=list(HealthCheck),
            database=None,
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            verbosity=Verbosity.quiet,
        )
        @hypothesis.given(st.composite(lambda draw: subject.draw(Drawer(draw)))())
        def conforms(case: Case) -> None:
            nonlocal deadline
            if time.monotonic() > deadline:
                raise _Enough
            answer = self._device.attempt(case)
            if isinstance(answer, ViolationError):
                if result.failure is None:
                    # Shrinking takes less time the more has failed, so that a run stays short.
                    seconds = self._shrink * _SHRINK_SECONDS / (1 + self._failures)
                    result.first_picture, deadline = answer.picture, time.monotonic() + seconds
                result.failure = Failure(str(answer), case, answer.picture, answer.lost)
                raise ViolationError("")  # One origin, so that a shrink may change the symptom.
            if result.failure is None:
                result.count(answer)
                on_case()
                tried = result.routes.total() > 1 + count * _OPTIONAL_TRIAL
                if subject.optional and tried and not result.routes["native"]:
                    raise _Enough

        conforms()


@contextlib.contextmanager
def _scratch_home() -> Iterator[None]:
    """Else Hypothesis leaves a folder wherever the command ran."""
    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
