"""Results on disk, written as they come, so that an interrupted run loses none."""

import contextlib
import json
from pathlib import Path
from typing import Any


class Journal:
    """A mapping that is kept as lines of JSON. A key's last line holds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text("utf-8").splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # It is blank, or its writer was killed.
                key, value = json.loads(line)
                self.entries[key] = value

    def record(self, key: str, value: object) -> None:
        self.entries[key] = value
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps([key, value])}")
