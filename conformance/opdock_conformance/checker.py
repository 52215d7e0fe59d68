"""Runs the suite on a named device, and records the verdict."""

import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from opdock import Verdict, installed
from opdock.backend import DeviceInfo
from opdock_conformance import interrupts
from opdock_conformance.cases import Case, Subject, ViolationError
from opdock_conformance.isolation import Answer, Isolated
from opdock_conformance.layers.claims import DESCRIPTION
from opdock_conformance.results import Failure, Report, Result, Settings
from opdock_conformance.runner import CASES, Examiner
from opdock_conformance.saved import Saved, save
from opdock_conformance.waivers import waiver_for


class Progress:
    """Callbacks for the progress of a run. These do nothing."""

    def ran(self, subject: Subject) -> None:
        """Called when a case of `subject` has passed."""

    def ended(self, result: Result) -> None:
        """Called when a subject is done."""


_SILENT = Progress()


class _Reporting(Isolated):
    """Reports each failing case at once, whereas `Examiner` reports one only after shrinking."""

    on_failure: Callable[[Failure], None]

    def begin(self, case: Case) -> Callable[[], Answer]:
        finish = super().begin(case)

        def finish_and_report() -> Answer:
            if isinstance(answer := finish(), ViolationError):
                self.on_failure(Failure.of(case, answer))
            return answer

        return finish_and_report


class Checker:
    """Checks subjects on one device, saves what fails and applies the waivers.

    `on_failure` is called with a subject's first failing case, before that is shrunk.
    """

    def __init__(
        self,
        device: str,
        settings: Settings,
        on_failure: Callable[[Report], object] = lambda _: None,
    ) -> None:
        with interrupts.allowed():
            self._device = _Reporting(device, settings.timeout)
        self.info, self.settings, self._on_failure = self._device.info, settings, on_failure
        self._examiner = Examiner(
            self._device, settings.profile, settings.seed, shrink=settings.cases is not None
        )
        self.stopped_by: BaseException | None = None
        """The exception that ended the last `check` after a failure, which it returned anyway."""

    def check(self, subject: Subject, progress: Progress = _SILENT) -> Result:
        waiver = waiver_for(self.settings.waivers, self.info.name, str(subject))
        so_far = Result(subject, waiver=waiver.reason if waiver else None)

        def failed(failure: Failure) -> None:
            earlier, so_far.failure = so_far.failure, failure
            if not earlier:
                self._on_failure(Report(self.info, self.settings, [so_far], 0))

        def passed() -> None:
            interrupts.poll()
            progress.ran(subject)

        self._device.on_failure, self.stopped_by = failed, None
        try:
            with interrupts.allowed():
                result = self._examiner.examine(subject, passed)
        except (KeyboardInterrupt, Exception) as error:
            self._device.__exit__(error)  # It may be in the middle of a case.
            if not so_far.failure:
                raise
            result, self.stopped_by = so_far, error
        if not result.clean:
            result.waiver = so_far.waiver
        if (failure := result.failure) and failure.case and self.settings.cases:
            saved = Saved(self.info.name, str(subject), failure.message, failure.case)
            path, problem = _save_somewhere(saved, self.settings.cases)
            result.failure = replace(failure, path=path, save_error=problem)
        progress.ended(result)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._device.__exit__(*failure)


def _save_somewhere(saved: Saved, folder: Path) -> tuple[Path | None, str | None]:
    """Save a case in `folder`, or else a temporary one. Returns its path, and any error."""
    try:
        return save(saved, folder), None
    except OSError as error:
        problem = error.strerror
    try:
        return save(saved, Path(tempfile.mkdtemp(prefix="opdock-"))), problem
    except OSError:
        return None, problem


def run(
    device: str,
    subjects: Sequence[Subject],
    settings: Settings,
    progress: Progress = _SILENT,
    on_failure: Callable[[Report], object] = lambda _: None,
) -> Report:
    """Check `subjects`. Once one has failed, this returns a report whatever stops the run."""
    began = time.monotonic()
    try:
        checker = Checker(device, settings, on_failure)
    except ViolationError as violation:
        failed = Result(DESCRIPTION, failure=Failure(f"while it was being opened, {violation}"))
        return Report(installed().resolve(device), settings, [failed], time.monotonic() - began)
    results, interrupted = [], False
    try:
        with checker:
            for subject in subjects:
                results.append(checker.check(subject, progress))
                if checker.stopped_by:
                    raise checker.stopped_by
                if settings.fail_fast and results[-1].status == "failed":
                    break
    except KeyboardInterrupt:  # What has been found is still reported.
        if not results:
            raise
        interrupted = True
    except Exception as error:
        if not any(result.status == "failed" for result in results):
            raise
        warnings.warn(f"the check of {device} stopped early: {error!r}", stacklevel=1)
    return Report(checker.info, settings, results, time.monotonic() - began, interrupted)


def record(device: str, report: Report, listed: DeviceInfo | None = None) -> Verdict | None:
    """Store the report's verdict, or return the earlier verdict if that still stands.

    Any failure is stored. Only a complete run, at least as deep as the last verdict's, clears one.
    `listed` is the device as it was listed before the run, since a lost one is listed no more.
    """
    if "+" in device:
        return None  # A simulation is not the device.
    info = listed or installed().resolve(device)  # A verdict is looked up by the listed info.
    old = installed().verdict(info)
    as_deep = not old or CASES[report.settings.profile] >= CASES.get(old.profile, 0)
    new_failure = report.status == "failed" and (not old or old.status != "failed")
    if new_failure or (as_deep and (report.complete or report.status == "failed")):
        installed().record(info, report.verdict)
        return None
    return old
