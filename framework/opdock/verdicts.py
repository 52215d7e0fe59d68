"""What the conformance suite last found on this machine, by device, driver and plugin version."""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, get_args

import platformdirs

from opdock.backend import DeviceInfo

HOME_VARIABLE = "OPDOCK_HOME"
FORMAT_VERSION = 1

Status = Literal["passed", "waived", "failed"]

_WORDS = {"passed": "passed", "waived": "failed only where waived", "failed": "FAILED"}


@dataclass(frozen=True)
class Verdict:
    status: Status
    """`waived` means that it failed, but only where a waiver expected it."""
    profile: str
    seed: int
    date: str

    def __str__(self) -> str:
        return f"{_WORDS[self.status]} ({self.profile}, seed {self.seed}, {self.date})"


def load(info: DeviceInfo, plugin: str) -> Verdict | None:
    """One that cannot be read is as good as none, since the suite can run again."""
    try:
        stored = json.loads(_path(info, plugin).read_text("utf-8"))
        verdict = Verdict(**stored["verdict"])
        known = stored["version"] == FORMAT_VERSION and verdict.status in get_args(Status)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return verdict if known else None


def store(info: DeviceInfo, plugin: str, verdict: Verdict) -> None:
    path = _path(info, plugin)
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"version": FORMAT_VERSION, **_identity(info, plugin), "verdict": asdict(verdict)}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        json.dump(document, file, indent=2)
    Path(file.name).replace(path)


def _identity(info: DeviceInfo, plugin: str) -> dict[str, str]:
    return {
        "device": info.name,
        "hardware": info.description,
        "driver": info.driver,
        "plugin": plugin,
    }


def _path(info: DeviceInfo, plugin: str) -> Path:
    home = os.environ.get(HOME_VARIABLE) or platformdirs.user_state_dir("opdock")
    digest = hashlib.sha256(json.dumps(_identity(info, plugin)).encode()).hexdigest()
    return Path(home, "verdicts", f"{digest[:24]}.json")
