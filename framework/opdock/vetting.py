"""Decides whether a device may be trusted. A GPU is checked first, and only a pass will do."""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import Distribution, version

from opdock import verdicts
from opdock.backend import Device, DeviceInfo, Step
from opdock.errors import UnavailableError, describe
from opdock.fingerprint import fingerprint
from opdock.verdicts import Verdict
from opdock.workload import Workload

GPUS = ("gpu", "integrated")

Check = Callable[[], Verdict | None]
SampleCheck = Callable[[Sequence[Sequence[Step]]], Verdict | None]


@dataclass(frozen=True)
class Origin:
    """Where a backend's code comes from."""

    module: str
    distribution: Distribution | None

    @functools.cached_property
    def release(self) -> str:
        """The name and version of its distribution, if it has one."""
        return f"{self.distribution.name} {self.distribution.version}" if self.distribution else ""

    @functools.cached_property
    def code(self) -> str:
        return fingerprint(self.module, self.distribution)


class VerdictHistory:
    """The verdicts on one device.

    A verdict lapses when the device's features or its plugin's code change. A failure in the suite
    does not, since the short checks that would follow it may well miss the fault.
    """

    def __init__(self, info: DeviceInfo, origin: Origin) -> None:
        self._info, self._plugin = info, origin.release
        card = {"card": info.hardware_id} if info.hardware_id else {}
        self._scope = {"code": origin.code, "features": info.features, **card}
        # Where a failure in the suite is kept. The first key is that of opdock 1.0, which knew no
        # cards. The second has no index, so that a failure follows its card to any other.
        self._failure_keys: list[tuple[DeviceInfo, dict[str, str]]] = [(info, {})]
        if card:
            self._failure_keys.append((replace(info, name=re.sub(r":\d+$", "", info.name)), card))

    def verdict(self) -> Verdict | None:
        """The one that stands. It may be a pass from opdock 1.0, which did not record the code."""
        lasting = self._lasting()
        return _failure_among(lasting) or self._load() or next(iter(lasting), None)

    def record_suite(self, verdict: Verdict) -> None:
        """Record a run of the suite. Unless it failed, it clears any earlier failure."""
        recorded = self._record(verdict)
        try:
            if verdict.status == "failed":
                info, scope = self._failure_keys[-1]
                verdicts.store(info, self._plugin, verdict, **scope)
            else:
                for info, scope in self._failure_keys:
                    verdicts.path_of(info, self._plugin, **scope).unlink(missing_ok=True)
        except OSError as error:
            if recorded:
                self._warn_unrecorded(error)

    def objection(self, first_check: Check | None) -> str | None:
        """Why the device should not be used at all, as words that follow its name."""
        verdict: Verdict | Exception | None = _failure_among(self._lasting()) or self._load()
        if verdict is None and first_check:
            verdict = self._run(first_check)
        if isinstance(verdict, Exception):
            return f"could not be checked: {describe(verdict)}"
        if verdict and verdict.status == "failed":
            return f"{verdict}; see `opdock conform {self._info.name}`"
        return None

    def objection_to(self, workload: Workload, device: Device, check: SampleCheck) -> str | None:
        """Why the device should not run its part of `workload`, as words that follow its name."""
        if not (digest := workload.digest(device)):
            return None
        verdict = self._load(workload=digest) or self._run(
            lambda: self._check_new_samples(workload, device, check), workload=digest
        )
        if isinstance(verdict, Exception):
            return f"could not be checked on the kernels of {workload.name}: {describe(verdict)}"
        if verdict.status == "failed":
            path = verdicts.path_of(self._info, self._plugin, **self._scope, workload=digest)
            return (
                f"FAILED on the kernels of {workload.name} ({verdict.date}): {verdict.reason}; "
                f"to have it checked again, delete {path}"
            )
        return None

    def _check_new_samples(
        self, workload: Workload, device: Device, check: SampleCheck
    ) -> Verdict | None:
        """Samples that passed before, for other limits or another model, are left out."""
        scope = {**self._scope, "opdock": version("opdock")}
        passed = verdicts.load_samples(self._info, self._plugin, **scope)
        new = {key: x for key, x in workload.samples(device).items() if key not in passed}
        verdict = check(list(new.values()))
        if isinstance(verdict, Verdict) and verdict.status == "passed":
            with suppress(OSError):  # Recording the verdict will fail too, and that warns.
                verdicts.store_samples(self._info, self._plugin, {*passed, *new}, **scope)
        return verdict

    def _lasting(self) -> list[Verdict]:
        """The verdicts that are not keyed on the code or the features."""
        found = (verdicts.load(info, self._plugin, **scope) for info, scope in self._failure_keys)
        return [verdict for verdict in found if verdict]

    def _load(self, **scope: str) -> Verdict | None:
        return verdicts.load(self._info, self._plugin, **self._scope, **scope)

    def _record(self, verdict: Verdict, **scope: str) -> bool:
        """Whether it could be written. If not, it has warned."""
        try:
            verdicts.store(self._info, self._plugin, verdict, **self._scope, **scope)
        except OSError as error:
            if verdict.status == "failed":  # A full disk must not leave an older pass standing.
                with suppress(OSError):
                    verdicts.path_of(self._info, self._plugin, **self._scope, **scope).unlink()
            self._warn_unrecorded(error)
            return False
        return True

    def _warn_unrecorded(self, error: OSError) -> None:
        warnings.warn(f"cannot record the verdict on {self._info.name}: {error}", stacklevel=1)

    def _run(self, check: Check, **scope: str) -> Verdict | Exception:
        """An error that stops a check may not last, so only a verdict is recorded."""
        try:
            verdict = check()
        except Exception as error:
            return error
        if not isinstance(verdict, Verdict):
            return UnavailableError("no plugin gave a verdict")
        self._record(verdict, **scope)
        return verdict


def _failure_among(found: Sequence[Verdict]) -> Verdict | None:
    return next((verdict for verdict in found if verdict.status == "failed"), None)
