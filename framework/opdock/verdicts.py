"""The files in which the results of conformance checks are kept, for each device."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from opdock import home
from opdock.backend import DeviceInfo

FORMAT, FORMAT_VERSION = "opdock-verdict", 1
SAMPLES_FORMAT, SAMPLES_FORMAT_VERSION = "opdock-passed-samples", 1

T = TypeVar("T")

Status = Literal["passed", "waived", "failed"]
Level = Literal["full", "accelerator"]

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
    level: Level = "full"
    """An `accelerator` was judged only on the steps that it accepts."""
    numerics: tuple[str, ...] = ()
    """What it declared other than plain f32, as `op: precision`."""
    ops: tuple[str, ...] = ()
    """For an accelerator, the ops on which it was judged."""

    def __str__(self) -> str:
        run = f"{self.profile}, seed {self.seed}, {self.date}"
        level = f" at the {self.level} level" + f", on {', '.join(self.ops)}" * bool(self.ops)
        return f"{_WORDS[self.status]} ({run}){level * (self.status != 'failed')}"


def load(info: DeviceInfo, plugin: str, **scope: str) -> Verdict | None:
    """The verdict on a device, its driver and its plugin, and on whatever else `scope` names."""
    path = path_of(info, plugin, **scope)
    return _read(path, FORMAT, FORMAT_VERSION, _parse_verdict, f"the verdict on {info.name}")


def store(info: DeviceInfo, plugin: str, verdict: Verdict, **scope: str) -> None:
    header = {"format": FORMAT, "version": FORMAT_VERSION, **_identity(info, plugin), **scope}
    _write(path_of(info, plugin, **scope), header | {"verdict": asdict(verdict)})


def load_samples(info: DeviceInfo, plugin: str, **scope: str) -> set[str]:
    """The digests of the workload samples that the device has passed."""
    path, what = _samples_path(info, plugin, **scope), f"the samples that {info.name} passed"
    return _read(path, SAMPLES_FORMAT, SAMPLES_FORMAT_VERSION, _parse_samples, what) or set()


def store_samples(info: DeviceInfo, plugin: str, digests: Iterable[str], **scope: str) -> None:
    header = {"format": SAMPLES_FORMAT, "version": SAMPLES_FORMAT_VERSION}
    document = {**header, **_identity(info, plugin), **scope, "samples": sorted(digests)}
    _write(_samples_path(info, plugin, **scope), document)


def path_of(info: DeviceInfo, plugin: str, **scope: str) -> Path:
    digest = hashlib.sha256(json.dumps(_identity(info, plugin) | scope).encode()).hexdigest()
    return home.state_folder() / "verdicts" / f"{digest[:24]}.json"


def _samples_path(info: DeviceInfo, plugin: str, **scope: str) -> Path:
    return path_of(info, plugin, **scope).with_suffix(".samples.json")


def _write(path: Path, document: object) -> None:
    home.write(path, json.dumps(document, indent=2).encode())


def _read(path: Path, name: str, version: int, parse: Callable[[Any], T], what: str) -> T | None:
    """An unreadable file counts as absent, with a warning, as it may have held a failure."""
    try:
        stored = json.loads(path.read_text("utf-8"))
        if stored["format"] != name:
            raise ValueError(f"its format is {stored['format']!r:.40}, not {name!r}")
        if (found := stored["version"]) != version:
            raise ValueError(f"it is of version {found!r:.40}, and this opdock reads {version}")
        return parse(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        cause = str(error)
    except (KeyError, TypeError, RecursionError):
        cause = "it is damaged"
    warnings.warn(f"ignoring {what} in {path}: {cause}", stacklevel=4)
    return None


def _parse_verdict(stored: Any) -> Verdict:
    """Fields that a later opdock adds are ignored."""
    known = [field.name for field in fields(Verdict) if field.name in stored["verdict"]]
    verdict = Verdict(**{name: stored["verdict"][name] for name in known})
    if verdict.status not in _WORDS:
        raise ValueError(f"its status is {verdict.status!r:.40}")
    return replace(verdict, numerics=tuple(verdict.numerics), ops=tuple(verdict.ops))


def _parse_samples(stored: Any) -> set[str]:
    return set(map(str, stored["samples"]))


def _identity(info: DeviceInfo, plugin: str) -> dict[str, str]:
    return {
        "device": info.name,
        "hardware": info.description,
        "driver": info.driver,
        "plugin": plugin,
    }
