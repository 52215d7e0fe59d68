"""Where reports and cases are written: checked before a run, and then replaced atomically."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opdock import InputError

_STANDARD_STREAMS = (1, 2)
_IRREPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
"""Replacing a writable file fails with these if its folder is read-only, or it is a bind mount."""


def resolved(path: Path) -> Path:
    """The real path. Unlike `Path.resolve` before Python 3.13, it does not raise on a link loop."""
    return Path(os.path.realpath(path))


def check_file(path: Path) -> None:
    """Raise `InputError` unless `write` can be expected to work. It changes nothing."""
    with _as_input_error(f"cannot write {path}"):
        try:
            mode = path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            _dry_run(resolved(path))
            return
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "it is a folder")
        if _standard_stream(path) is None and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "permission denied")


def check_folder(folder: Path) -> None:
    """Raise `InputError` unless new files can be written in it. It changes nothing."""
    with _as_input_error(f"cannot write in {folder}"):
        _dry_run(resolved(folder) / "probe")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, none of which can be replaced."""
    if not os.path.exists(path):  # noqa: PTH110  # `Path.exists` raises on some errors.
        return False
    is_descriptor = resolved(path.parent) == resolved(Path("/dev/fd"))
    return is_descriptor or not path.is_file() or _standard_stream(path) is not None


def write(path: Path, data: bytes) -> None:
    """Write a file atomically where that is possible, and keep its links and its mode."""
    if not is_stream(path):
        try:
            _replace(resolved(path), data)
            return
        except OSError as error:
            if error.errno not in _IRREPLACEABLE or not path.exists():
                raise
    # To open a redirected stdout by its name would erase all that has been printed to it.
    descriptor = _standard_stream(path)
    with os.fdopen(os.dup(descriptor), "wb") if descriptor else path.open("wb") as file:
        file.write(data)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".opdock-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # There may be no old file, and some file systems have no modes.
            shutil.copymode(path, draft)
        draft.replace(path)


def _dry_run(path: Path) -> None:
    """Write the part of `path` that does not exist yet, but inside a temporary folder."""
    nearest = next(filter(os.path.lexists, path.parents))
    if not nearest.is_dir():
        raise OSError(errno.ENOTDIR, f"{nearest} is a file")
    with tempfile.TemporaryDirectory(prefix=".opdock-", dir=nearest) as folder:
        _replace(folder / path.relative_to(nearest), b"\n")


def _standard_stream(path: Path) -> int | None:
    """The descriptor of stdout or stderr, if `path` is where that goes."""
    for descriptor in _STANDARD_STREAMS:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


@contextmanager
def _as_input_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}") from None
