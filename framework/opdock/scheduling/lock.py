"""The lock on a scheduler's devices, which neither an interrupt nor a fork can leave taken."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from opdock.backend import DeviceInfo
from opdock.errors import DeviceLostError, DeviceTimeoutError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SURVIVE_FORK = ("cpu", "reference")
"""The kinds of device that have no driver, whose handles and threads a child would lack."""


class DeviceLock:
    """A reentrant lock that runs a function, since a caller's `with` block could be interrupted."""

    def __init__(self, devices: Iterable[DeviceInfo]) -> None:
        self._process = os.getpid()
        self._driven = [info.name for info in devices if info.kind not in _SURVIVE_FORK]
        self._locks: dict[int, threading.RLock] = {}
        """One for each process, because a child lacks the thread that held its parent's."""

    @property
    def out_of_reach(self) -> bool:
        """Whether this is a forked child, and one of the devices works only in its parent."""
        return bool(self._driven) and self._process != os.getpid()

    def run(self, work: Callable[[], _T], timeout: float | None = None) -> _T:
        if self.out_of_reach:
            raise DeviceLostError(
                f"{self._driven[0]} was opened before this process was forked, and works only in "
                "the parent; use multiprocessing's spawn method, and open it in the child"
            )
        lock = self._locks.setdefault(os.getpid(), threading.RLock())
        if timeout is None or _is_held(lock):
            # On one line, so that not even a tracer can raise between the work and the release.
            with lock: return work()  # fmt: skip  # noqa: E701
        try:
            try:
                if not lock.acquire(timeout=max(timeout, 0)):
                    raise DeviceTimeoutError(f"another thread held the devices for {timeout} s")
                return work()
            finally:
                _release(lock)
        finally:
            _release(lock)  # An interrupt may have cut the first attempt short.


class _Locked(Protocol):
    _lock: DeviceLock


_Self = TypeVar("_Self", bound=_Locked)


def locked(method: Callable[Concatenate[_Self, _P], _T]) -> Callable[Concatenate[_Self, _P], _T]:
    """Make a method run with its object's lock."""

    @functools.wraps(method)
    def run(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._lock.run(functools.partial(method, self, *args, **kwargs))

    return run


def _is_held(lock: threading.RLock) -> bool:
    """Whether this thread holds it. `threading.Condition` asks in the same way."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def _release(lock: threading.RLock) -> None:
    if _is_held(lock):
        lock.release()
