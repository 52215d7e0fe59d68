"""Runs the suite on a named device, and records the verdict."""

import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from opdock import OpdockError, Verdict, installed
from opdock.backend import DeviceInfo, host_cpus
from opdock_conformance import interrupts
from opdock_conformance.cases import Subject, ViolationError
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.layers.claims import DESCRIPTION
from opdock_conformance.profiles import DEPTHS
from opdock_conformance.results import Failure, Report, Result, Settings
from opdock_conformance.runner import Examiner
from opdock_conformance.saved import Saved, save
from opdock_conformance.waivers import waiver_for

_JOB_BYTES = 2 << 30
"""The free memory that each job needs for its largest cases."""


class Progress:
    """Callbacks for the progress of a run. These do nothing."""

    def ran(self, subject: Subject) -> None:
        """Called when a case of `subject` has passed."""

    def ended(self, result: Result) -> None:
        """Called when a subject is done."""


_SILENT = Progress()


class Checker:
    """Checks subjects on one device, saves what fails and applies the waivers.

    `on_failure` is called with a subject's first failing case, before that is shrunk.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        on_failure: Callable[[Report], object] = lambda _: None,
    ) -> None:
        with ExitStack() as stack, interrupts.allowed():
            device = stack.enter_context(Isolated(name, settings.timeout))
            spares = _open_spares(name, _jobs(device.info, settings) - 1, settings.timeout, stack)
            self._stack = stack.pop_all()
        self._devices = [device, *spares]
        self.info, self.settings, self._on_failure = device.info, settings, on_failure
        self._examiner = Examiner(
            device,
            settings.profile,
            settings.seed,
            shrink=settings.cases is not None,
            spares=spares,
            waiver_for=partial(waiver_for, settings.waivers, self.info.name),
        )
        self.stopped_by: BaseException | None = None
        """The exception that ended the last `check` after a failure, which it returned anyway."""

    def check(self, subject: Subject, progress: Progress = _SILENT) -> Result:
        waiver = waiver_for(self.settings.waivers, self.info.name, str(subject))
        reason, failing = waiver.reason if waiver else None, list[Result]()

        def failed(result: Result) -> None:
            failing.append(result)
            self._on_failure(Report(self.info, self.settings, [replace(result, waiver=reason)], 0))

        def passed() -> None:
            interrupts.poll()
            progress.ran(subject)

        self.stopped_by = None
        try:
            with interrupts.allowed():
                result = self._examiner.examine(subject, passed, failed)
        except (KeyboardInterrupt, Exception) as error:
            for device in self._devices:
                device.__exit__(error)  # It may be in the middle of a case.
            if isinstance(error, Exception) and not subject.built_in:  # Its package's code raised.
                cause = Failure(f"its case could not be drawn: {error!r}")
                result = failing[0] if failing else Result(subject, failure=cause)
            elif failing:
                result, self.stopped_by = failing[0], error
            else:
                raise
        if not result.clean:
            result.waiver = reason or result.waiver
        if (failure := result.failure) and failure.case and self.settings.cases:
            saved = Saved(self.info.name, str(subject), failure.message, failure.case)
            path, problem = _save_somewhere(saved, self.settings.cases)
            result.failure = replace(failure, path=path, save_error=problem)
        progress.ended(result)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)


def _jobs(info: DeviceInfo, settings: Settings) -> int:
    """By default a job for each core, if the device computes on those. A GPU gets one."""
    if settings.jobs or info.kind in ("gpu", "integrated") or not info.shares_host_memory:
        return settings.jobs or 1
    return max(1, min(host_cpus(), info.free_memory // _JOB_BYTES))


def _open_spares(name: str, count: int, timeout: float, stack: ExitStack) -> list[Isolated]:
    """Open the device in `count` more processes, or in as many as it allows."""

    def open_one(_: int) -> Isolated | None:
        with suppress(OpdockError, ViolationError):
            return stack.enter_context(Isolated(name, timeout))
        return None

    with ThreadPoolExecutor() as threads:
        return list(filter(None, threads.map(open_one, range(count))))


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
    old, report = installed().verdict(info), report.built_in
    complete = len(report.results) == len(SUBJECTS)
    depths = {name: depth.cases for name, depth in DEPTHS.items()}
    as_deep = not old or depths[report.settings.profile] >= depths.get(old.profile, 0)
    new_failure = report.status == "failed" and (not old or old.status != "failed")
    if new_failure or (as_deep and (complete or report.status == "failed")):
        installed().record(info, report.verdict)
        return None
    return old
