"""The driver's pipeline cache, kept between processes. Losing it only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size
_LARGEST = 64 << 20


def path_for(identity: bytes) -> Path:
    home = os.environ.get("OPDOCK_HOME") or platformdirs.user_cache_dir("opdock")
    return Path(home, "vulkan", f"{hashlib.sha256(identity).hexdigest()[:24]}.pipelines")


def load(path: Path) -> bytes:
    """Drivers crash on damaged data, so the file starts with its digest."""
    try:
        stored = path.read_bytes() if path.stat().st_size <= _LARGEST else b""
    except OSError:
        return b""
    digest, data = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return data if hashlib.sha256(data).digest() == digest else b""


def store(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)
