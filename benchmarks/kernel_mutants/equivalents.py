"""Reads the mutants that no check of results can catch."""

import tomllib
from pathlib import Path

from .campaign import Status, Trial
from .toolchain import ToolError

PATH = Path(__file__).with_name("equivalents.toml")
_VERSION = 1
_TABLES: dict[str, Status] = {"equivalent": "equivalent", "speed_only": "speed only"}


def load(path: Path = PATH) -> dict[str, Trial]:
    """Each one's status and reason, by its name."""
    try:
        document = tomllib.loads(path.read_text("utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise ToolError(f"{path}: {error}") from None
    if document.get("version") != _VERSION:
        raise ToolError(f"{path} must have `version = {_VERSION}`")
    trials = {}
    for table, status in _TABLES.items():
        for entry in document.get(table, []):
            if not (entry.get("mutant") and entry.get("reason")):
                raise ToolError(f"{path}: each entry needs a `mutant` and a `reason`")
            trials[entry["mutant"]] = Trial(status, detail=entry["reason"])
    return trials
