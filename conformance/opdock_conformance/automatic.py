"""The checks that a GPU gets unasked. Each gives a verdict, or raises if it could not be run."""

import datetime
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opdock import OutOfMemoryError, UnavailableError, Verdict, installed
from opdock.backend import Device
from opdock_conformance import judge, oracle, references
from opdock_conformance.cases import RAN, Case, Outcome, ViolationError
from opdock_conformance.isolation import Answer, HostError, Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Report, Result, Settings, level_of
from opdock_conformance.runner import Examiner
from opdock_conformance.workloads import judging, operands, recipes
from opdock_conformance.workloads.rehearsal import Sample, Stage, rehearsals

TIMEOUT = 180
"""Seconds for one case or sample. Nobody can raise it, and a driver may have kernels to compile."""

_HOST_MODULES = {
    module.__name__ for module in (judge, oracle, references, judging, operands, recipes)
}
"""These never call the device, so an exception in one of them is not its fault."""


def check_first_use(device: str) -> Verdict:
    print(f"opdock: checking {device} before its first use", file=sys.stderr)
    results: list[Result] = []
    verdict = _verdict(device, "first use", partial(_examine, device, results))
    found = Report(installed().resolve(device), Settings(verdict.profile, 0), results, 0).verdict
    return replace(verdict, numerics=found.numerics, ops=found.ops)


def check_workload(device: str, name: str, samples: Sequence[Sample]) -> Verdict:
    if samples:
        work = f"{len(samples)} steps, once; it may take a minute, and --device cpu skips it"
        print(f"opdock: checking {device} on the kernels of {name} ({work})", file=sys.stderr)
    return _verdict(device, "workload", partial(_rehearse, device, samples))


def _verdict(device: str, profile: str, check: Callable[[], None]) -> Verdict:
    """`check` raises a `ViolationError` at its first failure."""
    try:
        check()
        failure = None
    except ViolationError as violation:
        failure = str(violation).partition("\n")[0]
        if isinstance(violation, HostError):
            raise UnavailableError(failure) from None
    return Verdict(
        status="passed" if failure is None else "failed",
        profile=profile,
        seed=0,
        date=datetime.date.today().isoformat(),
        reason=failure or "",
        level=level_of(installed().resolve(device)),
    )


def _examine(device: str, results: list[Result]) -> None:
    others = "dialogue", "queued runs", "description"
    subjects = [x for x in SUBJECTS if x.layer in ("ops", "graphs") or x.name in others]
    with _Unattended(device, TIMEOUT) as isolated:
        examiner = Examiner(isolated, "first use", seed=0, shrink=False)
        for subject in subjects:
            results.append(examiner.examine(subject))
            if isolated.violation:
                raise _located(isolated.violation, subject)
    if any(result.starved for result in results):
        raise UnavailableError("too little of its memory is free")


def _rehearse(device: str, samples: Sequence[Sample]) -> None:
    if not samples:
        return
    with _Unattended(partial(Stage.open, device), TIMEOUT) as isolated:
        for rehearsal in rehearsals(samples):
            if isinstance(answer := isolated.attempt(rehearsal), ViolationError):
                raise _located(answer, rehearsal)
            if answer.route not in RAN:
                raise UnavailableError(f"{rehearsal} did not run, as it is {answer.route}")


def _located(violation: ViolationError, where: object) -> ViolationError:
    return type(violation)(f"{where}: {violation}")


class _Unattended(Isolated):
    """Tells trouble on the host from a fault of the device, which alone is to be recorded."""

    violation: ViolationError | None = None
    """The last that a case ended in."""

    def begin(self, case: Case) -> Callable[[], Answer]:
        finish = super().begin(_Triaged(case))

        def finish_and_note() -> Answer:
            if isinstance(answer := finish(), ViolationError):
                self.violation = answer
            return answer

        return finish_and_note


@dataclass(frozen=True)
class _Triaged(Case, saved=False):
    """Runs a case in the device's process, where the cause of its failure can still be seen."""

    case: Case

    @property
    def patience(self) -> int:  # type: ignore[override]
        return self.case.patience

    def check(self, device: Device) -> Outcome:
        if isinstance(answer := self.case.attempt(device), Outcome):
            return answer
        raise HostError(str(answer)) if is_host_trouble(answer) else answer


def is_host_trouble(violation: ViolationError) -> bool:
    """Whether it came of a lack of memory or an error in the judge, and not of a wrong device."""
    cause = violation.__cause__
    frames = traceback.walk_tb(cause.__traceback__ if cause else None)
    on_host = any(frame.f_globals.get("__name__") in _HOST_MODULES for frame, _ in frames)
    return on_host or isinstance(cause, MemoryError | OutOfMemoryError)
