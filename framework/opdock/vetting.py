"""Decides whether a device may be trusted. A GPU is checked first, and only a pass will do."""

import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import Distribution

from opdock import verdicts
from opdock.backend import DeviceInfo
from opdock.errors import UnavailableError, describe
from opdock.fingerprint import fingerprint
from opdock.verdicts import Verdict

GPUS = ("gpu", "integrated")

Check = Callable[[], Verdict | None]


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


class Dossier:
    """The verdicts on one device, as its driver, features and plugin's code are now."""

    def __init__(self, info: DeviceInfo, origin: Origin) -> None:
        self._info, self._plugin = info, origin.release
        self._scope = {"code": origin.code, "features": info.features}

    def verdict(self) -> Verdict | None:
        """The suite's last. It may be one of opdock 1.0, which did not record the code."""
        return self._load() or verdicts.load(self._info, self._plugin)

    def record(self, verdict: Verdict, **scope: str) -> None:
        try:
            verdicts.store(self._info, self._plugin, verdict, **self._scope, **scope)
        except OSError as error:
            if verdict.status == "failed":  # A full disk must not leave an older pass standing.
                with suppress(OSError):
                    verdicts.path_of(self._info, self._plugin, **self._scope, **scope).unlink()
            warnings.warn(f"cannot record the verdict on {self._info.name}: {error}", stacklevel=2)

    def objection(self, first_check: Check | None) -> str | None:
        """Why the device should not be used at all, as words that follow its name."""
        verdict: Verdict | Exception | None = self._load()
        if verdict is None:
            # A failure on unknown code still counts, but a pass does not vouch for this code.
            verdict = verdicts.load(self._info, self._plugin)
            if first_check and not (verdict and verdict.status == "failed"):
                verdict = self._run(first_check)
        if isinstance(verdict, Exception):
            return f"could not be checked: {describe(verdict)}"
        if verdict and verdict.status == "failed":
            return f"{verdict}; see `opdock conform {self._info.name}`"
        return None

    def objection_to(self, name: str, digest: str, check: Check) -> str | None:
        """Why the device should not run the workload of this name and digest."""
        verdict = self._load(workload=digest) or self._run(check, workload=digest)
        if isinstance(verdict, Exception):
            return f"could not be checked on the kernels of {name}: {describe(verdict)}"
        if verdict.status == "failed":
            path = verdicts.path_of(self._info, self._plugin, **self._scope, workload=digest)
            return (
                f"FAILED on the kernels of {name} ({verdict.date}): {verdict.reason}; "
                f"to have it checked again, delete {path}"
            )
        return None

    def _load(self, **scope: str) -> Verdict | None:
        return verdicts.load(self._info, self._plugin, **self._scope, **scope)

    def _run(self, check: Check, **scope: str) -> Verdict | Exception:
        """What stops a check may not last, so only a verdict is recorded."""
        try:
            verdict = check()
        except Exception as error:
            return error
        if not isinstance(verdict, Verdict):
            return UnavailableError("no plugin gave a verdict")
        self.record(verdict, **scope)
        return verdict
