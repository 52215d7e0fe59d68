"""Runs each stage in a process of its own, so that a crash or a hang ends only that stage."""

import json
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from .settings import Row, Settings
from .stages import Stage

GRACE_SECONDS = 10
"""What a stopped stage gets for its last words."""
_OUTPUT_CHARACTERS = 20_000
_STEP_DOWN = "stepping down: "
"""`StepDownWarning.MARK`, whose package a machine with only Vulkan's plugin lacks."""


@dataclass
class Result:
    status: Literal["not run", "running", "passed", "failed", "timed out", "interrupted"] = (
        "not run"
    )
    seconds: float = 0
    reason: str = ""
    rows: list[Row] = field(default_factory=list)
    output: str = ""
    """The end of what it printed."""


class StageProcess:
    """Starts a stage. `poll` and `stop` bring its `result` up to date."""

    def __init__(self, stage: Stage, settings: Settings) -> None:
        self.result, self._began = Result("running"), time.monotonic()
        self._rows, self._log = (settings.folder / f"{stage.name}.{x}" for x in ("jsonl", "log"))
        self._rows.touch()
        given = settings.folder / f"{stage.name}.pickle"
        given.write_bytes(pickle.dumps(settings))
        root = Path(__file__).resolve().parents[len(__name__.split(".")) - 1]
        search = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        function = f"{__package__}.{stage.function}"
        with given.open("rb") as stdin, self._log.open("wb") as log:
            self._process = psutil.Popen(
                [sys.executable, "-Pum", f"{__package__}.worker", function, str(self._rows)],
                stdin=stdin,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": search, "PYTHONUTF8": "1"},
            )

    def poll(self) -> bool:
        """Whether it is still running."""
        result = self.result
        if result.status == "running":
            code = self._process.poll()
            output = self._read()
            if code is not None:
                reasons = [x.strip() for x in output.splitlines() if _STEP_DOWN in x]
                reasons += [f"it exited with {code}"] * bool(code)
                if wrong := sum(row.get("ok") is False for row in result.rows):
                    reasons.append(f"{wrong} of its {len(result.rows)} results failed")
                result.status, result.reason = "failed" if reasons else "passed", "; ".join(reasons)
        return result.status == "running"

    def stop(self, status: Literal["timed out", "interrupted"]) -> None:
        """End it and its workers. One that hangs in a driver may outlive even a kill."""
        if not self.poll():
            return
        family: list[psutil.Process] = [self._process]
        with suppress(psutil.NoSuchProcess):
            family += self._process.children(recursive=True)
            self._process.terminate()
            with suppress(psutil.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self._read()
        self.result.status = status

    def _read(self) -> str:
        result, output = self.result, self._log.read_text("utf-8", "replace")
        *whole_lines, _ = self._rows.read_text("utf-8").split("\n")
        # JSON has no NaN, so it is kept as text.
        result.rows = [json.loads(line, parse_constant=str) for line in whole_lines]
        result.seconds = round(time.monotonic() - self._began, 1)
        result.output = output[-_OUTPUT_CHARACTERS:].strip()
        return output
