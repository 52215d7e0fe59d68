"""The checks that a GPU gets unasked. Each gives a verdict, or raises if it could not be run."""

import datetime
import sys
from collections.abc import Sequence

from opdock import UnavailableError, Verdict
from opdock.backend import Step
from opdock_conformance.cases import RAN, ViolationError
from opdock_conformance.checker import run
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Settings
from opdock_conformance.stepwise import signature
from opdock_conformance.workloads.rehearsal import rehearsals

TIMEOUT = 180
"""Seconds for one case. Nobody can raise it, and a driver may have kernels to compile."""


def check_first_use(device: str) -> Verdict:
    print(f"opdock: checking {device} before its first use", file=sys.stderr)
    subjects = [x for x in SUBJECTS if x.layer in ("ops", "graphs") or x.name == "dialogue"]
    report = run(device, subjects, Settings("first use", 0, TIMEOUT))
    if report.interrupted:
        raise KeyboardInterrupt
    wrong = any(result.failure and not result.starved for result in report.results)
    if not wrong and any(result.starved for result in report.results):
        raise UnavailableError("too little of its memory is free")
    return report.verdict


def check_workload(device: str, name: str, samples: Sequence[Sequence[Step]]) -> Verdict:
    print(f"opdock: checking {device} on the kernels of {name}, once", file=sys.stderr)
    try:
        _rehearse(device, samples)
        failure = None
    except ViolationError as violation:
        failure = str(violation).partition("\n")[0]
    return Verdict(
        status="passed" if failure is None else "failed",
        profile="workload",
        seed=0,
        date=datetime.date.today().isoformat(),
        reason=failure or "",
    )


def _rehearse(device: str, samples: Sequence[Sequence[Step]]) -> None:
    with Isolated(device, TIMEOUT) as isolated:
        for rehearsal in rehearsals(samples):
            answer, first = isolated.attempt(rehearsal), rehearsal.samples[0][0]
            if isinstance(answer, ViolationError):
                if not str(answer).startswith(first.op.name):  # A crash cannot say where it was.
                    raise ViolationError(f"{signature(first)}, or one like it: {answer}")
                raise answer
            if answer.route not in RAN:
                raise UnavailableError(f"{signature(first)} did not run, as it is {answer.route}")
