"""Loads a backend's shared library, checks what it offers, and turns its statuses into errors."""

import ctypes
import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from opdock.c_interface import abi
from opdock.c_interface.abi import Status
from opdock.errors import (
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    InputError,
    NotConfiguredError,
    OpdockError,
    OutOfMemoryError,
    UnavailableError,
)
from opdock.interface import INTERFACE, Declined

T = TypeVar("T")

_ERRORS: dict[int, type[OpdockError]] = {
    Status.DEVICE_ERROR: DeviceError,
    Status.OUT_OF_MEMORY: OutOfMemoryError,
    Status.DEVICE_LOST: DeviceLostError,
    Status.TIMEOUT: DeviceTimeoutError,
}
_SETUP_ERRORS: dict[int, type[OpdockError]] = {
    Status.UNAVAILABLE: UnavailableError,
    Status.INVALID_INPUT: InputError,
    Status.NOT_CONFIGURED: NotConfiguredError,
}
_SETUP = "device_count", "describe", "open", "connect"
"""Only these may give `_SETUP_ERRORS`. The core expects a `DeviceError` from an open device."""
_STRUCT_SIZES = {(1, 1): ctypes.sizeof(abi.Backend)}
"""The size of `opdock_backend` in each version of the header."""
_REQUIRED = "describe", "open", "supports", "compile", "run"
_MEMORY = "allocate", "write", "read", "buffer_close"
_NEEDS = dict.fromkeys(_MEMORY, _MEMORY) | {
    "connect": ("device_info",),
    "packing": ("pack",),
    "compile_timed": ("timings",),
    "timings": ("compile_timed",),
    "memory_used": ("program_memory",),
    "deserialize": ("serialize",),
}
"""The functions that must come with each optional one."""


class ProcessLock:
    """A lock for each process, because a forked child lacks the thread that held its parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self, work: Callable[..., T], *arguments: object) -> T:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        # On one line, so that not even a tracer can raise between the work and the release.
        with lock: return work(*arguments)  # fmt: skip  # noqa: E701


class Library:
    """The functions of an `opdock_backend`. ctypes releases the GIL for each call."""

    def __init__(self, path: Path) -> None:
        try:
            self.digest = _digest(path)
            """Tells one build from another."""
            backend = _backend_of(path)
        except OSError as error:
            raise UnavailableError(f"its library does not load: {error}") from None
        self.interface: tuple[int, int] = backend.major, backend.minor
        self.wants_values: bool = backend.wants_values
        self.functions: dict[str, Callable[..., Any]] = {
            name: function
            for name, *_ in abi.Backend._fields_
            if callable(function := getattr(backend, name)) and function
        }
        """Those that are not null."""
        self.lock = ProcessLock()
        """For the calls that are about no device."""
        needs = [(name, "is required") for name in _REQUIRED]
        needs += [(x, f"`{name}` needs") for name in self.functions for x in _NEEDS.get(name, ())]
        for name, why in needs:
            if name not in self.functions:
                raise UnavailableError(f"{path} leaves `{name}` null, which {why}")

    def ask(self, name: str, *arguments: object, log: list[int] | None = None) -> Declined | None:
        """Call a function that may decline. None means that it did not.

        Its status is appended to `log` even if an interrupt came while it ran.
        """
        error, log = abi.Error.of(), [] if log is None else log
        log.extend(itertools.starmap(self.functions[name], [(*arguments, error)]))
        if (status := log[-1]) == Status.OK:
            return None
        message = text(error.message) or f"`{name}` gave the status {status} with no message"
        if status == Status.DECLINED:
            return Declined(message)
        if kind := (_ERRORS | _SETUP_ERRORS if name in _SETUP else _ERRORS).get(status):
            raise kind(message)
        raise DeviceError(f"`{name}` may not give the status {status}: {message}")

    def call(self, name: str, *arguments: object) -> None:
        check_accepted(name, self.ask(name, *arguments))


_loaded: dict[Path, Library] = {}


def load(path: Path) -> Library:
    """The library at an absolute path. All threads get one object, which is never unloaded."""
    return _loaded.get(path) or _loaded.setdefault(path, Library(path))


def check_accepted(name: str, answer: Declined | None) -> None:
    if answer:
        raise DeviceError(f"`{name}` may not decline, but it did: {answer.reason}")


def text(data: bytes) -> str:
    """A library's string, which `snprintf` may have cut within a character."""
    return data.decode(errors="replace")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _backend_of(path: Path) -> abi.Backend:
    """A copy of the library's struct, with null for the functions that are newer than it is."""
    _check_sanitizer(path)
    if not (entry := getattr(ctypes.CDLL(str(path)), abi.ENTRY_POINT, None)):
        raise UnavailableError(f"{path} does not export the symbol {abi.ENTRY_POINT}")
    entry.restype = ctypes.POINTER(abi.Backend)
    if not (pointer := entry()):
        raise UnavailableError(f"{abi.ENTRY_POINT} of {path} gave null")
    size = pointer.contents.struct_size
    if size < abi.Backend.wants_values.offset:
        raise UnavailableError(
            f"the opdock_backend of {path} has {size} bytes, too few to state a version; "
            "start it with OPDOCK_BACKEND_HEADER"
        )
    version = pointer.contents.major, pointer.contents.minor
    theirs, ours = ("{}.{}".format(*each) for each in (version, INTERFACE))
    if version not in _STRUCT_SIZES:
        raise UnavailableError(f"{path} needs interface {theirs}; this opdock has {ours}")
    if size != _STRUCT_SIZES[version]:
        raise UnavailableError(
            f"the opdock_backend of {path} has {size} bytes, where that of interface {theirs} has "
            f"{_STRUCT_SIZES[version]}; build it with an unchanged opdock.h"
        )
    backend = abi.Backend()
    ctypes.memmove(ctypes.byref(backend), pointer, size)
    return backend


def _check_sanitizer(path: Path) -> None:
    """GCC's AddressSanitizer ends any process that loads it late, and with it every other plugin.

    The names of the libraries that an ELF file needs are near its start.
    """
    with path.open("rb") as file:
        is_sanitized = sys.platform == "linux" and b"\0libasan.so" in file.read(1 << 20)
    if is_sanitized and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise UnavailableError(
            f"{path} was built with AddressSanitizer, which must be loaded first: "
            "use the template's sanitized.sh, or put libasan.so in LD_PRELOAD"
        )
