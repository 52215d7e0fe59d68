"""Writing a large file that appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from opdock import InputError, format_bytes


@contextlib.contextmanager
def new_file(path: Path, size: int, *, replace: bool) -> Iterator[BinaryIO]:
    """A stream for `size` bytes, which become `path` if the block ends without an error."""
    draft = path.with_name(f".opdock-{secrets.token_hex(8)}.partial")
    try:
        _check_vacant(path, replace)
        if (free := shutil.disk_usage(path.parent).free) < size:
            sizes = f"it takes {format_bytes(size)}, and its disk has {format_bytes(free)} free"
            raise InputError(f"cannot write {path}: {sizes}")
        nameless = _nameless_file(path.parent)
        with nameless or draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if nameless:  # Any `src_dir_fd` selects the call that follows /proc's link.
                os.link(f"/proc/self/fd/{stream.fileno()}", draft, src_dir_fd=stream.fileno())
        _check_vacant(path, replace)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _check_vacant(path: Path, replace: bool) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder, a pipe or a device")
    if os.path.lexists(path) and not replace:
        raise InputError(f"{path} exists already; --overwrite replaces it")


def _nameless_file(folder: Path) -> BinaryIO | None:
    """On Linux, a file that is gone even if the process is killed."""
    if not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (AttributeError, OSError):
        return None
