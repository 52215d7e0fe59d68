"""Runs subjects on a device, and keeps each one's tally and smallest failure."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable

from hypothesis.errors import Flaky

from opdock_conformance.cases import Case, Subject, ViolationError
from opdock_conformance.isolation import Answer, Isolated
from opdock_conformance.results import Failure, Result
from opdock_conformance.search import explore

CASES = {"first use": 3, "quick": 14, "standard": 140, "deep": 700}
"""For each profile, the cases of a subject whose share is 1."""

_SHRINK_SECONDS = 20
_NATIVE_TRIAL = 0.1
"""The fraction of a `native_only` subject within which a case must run natively."""
_MOST_LOSSES = 3


def case_count(subject: Subject, profile: str) -> int:
    """A subject's number of cases: its share, plus the simplest case, which Hypothesis adds."""
    return 1 + math.ceil(CASES[profile] * subject.share)


class _StopSearch(BaseException):
    """Stops a search. Hypothesis does not catch a `BaseException`."""


class Examiner:
    """Checks subjects on one device. A subject's cases depend only on the seed."""

    def __init__(self, device: Isolated, profile: str, seed: int, *, shrink: bool = True) -> None:
        self._device, self._profile, self._seed, self._shrinks = device, profile, seed, shrink
        self._failures = 0
        self._losses: Counter[str] = Counter()
        self._ever_passed = False

    def examine(self, subject: Subject, on_case: Callable[[], object] = lambda: None) -> Result:
        result, began = Result(subject), time.monotonic()
        # Each lost device costs seconds, and after a few alike the rest would tell nothing new.
        kind = subject.op or subject.layer
        if (self._losses[kind] if self._ever_passed else self._losses.total()) >= _MOST_LOSSES:
            result.abandoned = True
            return result
        self._run_cases(result, on_case)
        if result.failure and self._shrinks and not result.failure.hung:
            self._shrink(result)
        if not result.failure and result.starved:
            result.failure = Failure("its stated memory limits leave almost no case that can run")
        if result.failure:
            self._failures += 1
            self._losses[kind] += result.failure.lost
        self._ever_passed |= bool(result.cases)
        result.seconds = time.monotonic() - began
        return result

    def _run_cases(self, result: Result, on_case: Callable[[], object]) -> None:
        """Tally cases up to the first failure. Each is drawn while the one before it runs."""
        subject, running = result.subject, list[tuple[Case, Callable[[], Answer]]]()
        trial = 1 + case_count(subject, self._profile) * _NATIVE_TRIAL

        def tally() -> None:
            case, finish = running.pop()
            if isinstance(answer := finish(), ViolationError):
                result.failure, result.first_picture = Failure.of(case, answer), answer.picture
                raise _StopSearch
            result.count(answer)
            on_case()
            if (
                subject.native_only
                and result.routes.total() > trial
                and not result.routes["native"]
            ):
                raise _StopSearch

        def start(case: Case) -> None:
            if running:
                tally()
            running.append((case, self._device.begin(case)))

        with contextlib.suppress(_StopSearch):
            self._explore(subject, start)
            tally()

    def _shrink(self, result: Result) -> None:
        """Draw the same cases again, up to the one that failed, and let Hypothesis reduce it."""
        passed, calls = result.routes.total(), itertools.count()
        # Each failure gets less time to shrink than the last, so that a run stays short.
        deadline = time.monotonic() + _SHRINK_SECONDS / (1 + self._failures)

        def check(case: Case) -> None:
            if (call := next(calls)) < passed:
                return
            if call > passed:
                if time.monotonic() > deadline:
                    raise _StopSearch
                if not isinstance(answer := self._device.attempt(case), ViolationError):
                    return
                result.failure = Failure.of(case, answer)
            # Hypothesis sees the same error for every failure, so a shrink may change the symptom.
            raise ViolationError("")

        # A device that fails only now and then is wrong all the same.
        with contextlib.suppress(ViolationError, Flaky, _StopSearch):
            self._explore(result.subject, check)

    def _explore(self, subject: Subject, visit: Callable[[Case], None]) -> None:
        explore(subject, case_count(subject, self._profile), self._seed, visit)
