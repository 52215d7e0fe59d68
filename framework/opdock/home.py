"""Where opdock keeps files between processes, and how it writes them."""

import os
import tempfile
from pathlib import Path

import platformdirs

VARIABLE = "OPDOCK_HOME"


def state_folder() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_state_dir("opdock"))


def cache_folder() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("opdock"))


def write(path: Path, data: bytes) -> None:
    """Write a file atomically, so that another process never reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
