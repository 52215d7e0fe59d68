"""Runs the suite on a named device, and records the verdict."""

import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from opdock import Verdict, installed
from opdock_conformance.cases import Subject, ViolationError
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers.claims import DESCRIPTION
from opdock_conformance.results import Failure, Report, Result, Settings
from opdock_conformance.runner import CASES, Examiner
from opdock_conformance.saved import Saved, save
from opdock_conformance.waivers import waiver_for


class Progress:
    """Hears how a run goes."""

    def ran(self, subject: Subject) -> None:
        """A case of it passed."""

    def ended(self, result: Result) -> None:
        """A subject is done."""


_UNHEARD = Progress()


class Checker:
    """Checks subjects on one device, saves what fails and applies the waivers."""

    def __init__(self, device: str, settings: Settings) -> None:
        self._device, self.settings = Isolated(device, settings.timeout), settings
        self.info = self._device.info
        self._examiner = Examiner(
            self._device, settings.profile, settings.seed, shrink=settings.cases is not None
        )

    def check(self, subject: Subject, progress: Progress = _UNHEARD) -> Result:
        result = self._examiner.examine(subject, lambda: progress.ran(subject))
        if not result.clean:
            waiver = waiver_for(self.settings.waivers, self.info.name, str(subject))
            result.waiver = waiver.reason if waiver else None
        if (failure := result.failure) and failure.case and self.settings.cases:
            saved = Saved(self.info.name, str(subject), failure.message, failure.case)
            result.failure = replace(failure, path=_save_somewhere(saved, self.settings.cases))
        progress.ended(result)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._device.__exit__(*failure)


def _save_somewhere(saved: Saved, folder: Path) -> Path:
    try:
        return save(saved, folder)
    except OSError as error:
        warnings.warn(f"cannot save a case in {folder}: {error.strerror}", stacklevel=1)
        return save(saved, Path(tempfile.mkdtemp(prefix="opdock-")))


def run(
    device: str,
    subjects: Sequence[Subject],
    settings: Settings,
    progress: Progress = _UNHEARD,
) -> Report:
    began = time.monotonic()
    try:
        checker = Checker(device, settings)
    except ViolationError as violation:
        failed = Result(DESCRIPTION, failure=Failure(f"while it was being opened, {violation}"))
        return Report(installed().resolve(device), settings, [failed], time.monotonic() - began)
    results, interrupted = [], False
    try:
        with checker:
            for subject in subjects:
                results.append(checker.check(subject, progress))
                if settings.fail_fast and results[-1].status == "failed":
                    break
    except KeyboardInterrupt:  # What has been found is still reported.
        if not results:
            raise
        interrupted = True
    return Report(checker.info, settings, results, time.monotonic() - began, interrupted)


def record(device: str, report: Report) -> Verdict | None:
    """Any failure counts. Only a whole run, at least as deep as the last verdict's, undoes one.

    If this run leaves an earlier verdict in place, it gives that.
    """
    if "+" in device:
        return None  # A simulation is not the device.
    info = installed().resolve(device)  # As listed, which is how a verdict is looked up.
    old = installed().verdict(info)
    as_deep = not old or CASES[report.settings.profile] >= CASES.get(old.profile, 0)
    news = report.status == "failed" and (not old or old.status != "failed")
    if news or (as_deep and (report.complete or report.status == "failed")):
        installed().record(info, report.verdict)
        return None
    return old
