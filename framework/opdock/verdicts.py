"""What the conformance suite last found on this machine, by all that decides what a device runs."""

import hashlib
import json
import warnings
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from opdock import home
from opdock.backend import DeviceInfo

FORMAT, FORMAT_VERSION = "opdock-verdict", 1

Status = Literal["passed", "waived", "failed"]

_WORDS = {"passed": "passed", "waived": "failed only where waived", "failed": "FAILED"}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The outcome of one whole run of the suite on a device."""

    status: Status
    """`waived` means that it failed, but only where a waiver expected it."""
    profile: str
    seed: int
    date: str
    reason: str = ""
    """The first failure, in a line, if it was an automatic check that found it."""

    def __str__(self) -> str:
        return f"{_WORDS[self.status]} ({self.profile}, seed {self.seed}, {self.date})"


def load(info: DeviceInfo, plugin: str, **scope: str) -> Verdict | None:
    """The verdict on a device, its driver and its plugin, and on whatever else `scope` names.

    One that cannot be read counts as none, with a warning, since it may have been a failure.
    """
    path = path_of(info, plugin, **scope)
    try:
        return _parse(json.loads(path.read_text("utf-8")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        cause = str(error)
    except (KeyError, TypeError, RecursionError):
        cause = "it is damaged"
    warnings.warn(f"ignoring the verdict on {info.name} in {path}: {cause}", stacklevel=3)
    return None


def store(info: DeviceInfo, plugin: str, verdict: Verdict, **scope: str) -> None:
    header = {"format": FORMAT, "version": FORMAT_VERSION, **_identity(info, plugin), **scope}
    document = json.dumps(header | {"verdict": asdict(verdict)}, indent=2)
    home.write(path_of(info, plugin, **scope), document.encode())


def path_of(info: DeviceInfo, plugin: str, **scope: str) -> Path:
    digest = hashlib.sha256(json.dumps(_identity(info, plugin) | scope).encode()).hexdigest()
    return home.state_folder() / "verdicts" / f"{digest[:24]}.json"


def _parse(stored: Any) -> Verdict:
    """Fields that a later opdock adds are passed over."""
    if stored["format"] != FORMAT:
        raise ValueError(f"its format is {stored['format']!r:.40}, not {FORMAT!r}")
    if (version := stored["version"]) != FORMAT_VERSION:
        raise ValueError(
            f"it is of version {version!r:.40}, and this opdock reads {FORMAT_VERSION}"
        )
    known = [field.name for field in fields(Verdict) if field.name in stored["verdict"]]
    verdict = Verdict(**{name: stored["verdict"][name] for name in known})
    if verdict.status not in _WORDS:
        raise ValueError(f"its status is {verdict.status!r:.40}")
    return verdict


def _identity(info: DeviceInfo, plugin: str) -> dict[str, str]:
    return {
        "device": info.name,
        "hardware": info.description,
        "driver": info.driver,
        "plugin": plugin,
    }
