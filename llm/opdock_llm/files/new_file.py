"""Writing a large file that appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from opdock import InputError, format_bytes

_STOPS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def new_file(path: Path, size: int, *, replace: bool) -> Iterator[BinaryIO]:
    """A stream for `size` bytes, which become `path` if the block ends without an error."""
    draft = path.with_name(f".opdock-{secrets.token_hex(8)}.partial")
    try:
        _check_vacant(path, replace)
        check_room(path.parent, size, f"cannot write {path}")
        nameless = _nameless_file(path.parent)
        with _removed_if_stopped(draft), nameless or draft.open("xb") as stream:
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


def check_room(folder: Path, size: int, refusal: str) -> None:
    """Refuse to start on `size` bytes that the disk cannot hold."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # Some mounts of remote storage report no size.
        sizes = f"it takes {format_bytes(size)}, and its disk has {format_bytes(usage.free)} free"
        raise InputError(f"{refusal}: {sizes}")


@contextlib.contextmanager
def _removed_if_stopped(path: Path) -> Iterator[None]:
    """Unlike Ctrl-C, these signals end the process without running any `finally`."""

    def stop(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        for each in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(each) is signal.SIG_DFL:
                stack.callback(signal.signal, each, signal.signal(each, stop))
        yield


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
