"""The lock on a scheduler's devices, which neither an interrupt nor a fork can leave taken."""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from opdock import forking
from opdock.backend import DeviceInfo
from opdock.errors import DeviceLostError, DeviceTimeoutError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SURVIVE_FORK = ("cpu", "reference")
"""The kinds of device that have no driver, whose handles and threads a child would lack."""

_first_users: dict[str, int] = {}
"""For each backend with a driver, the process that first used it. Its threads are only there."""

forking.protect_children()


class DeviceLock:
    """A reentrant lock that runs a function, since a caller's `with` block could be interrupted."""

    def __init__(self, devices: Iterable[DeviceInfo]) -> None:
        driven = (re.split("[:+]", x.name)[0] for x in devices if x.kind not in _SURVIVE_FORK)
        self._drivers = {name: _first_users.setdefault(name, os.getpid()) for name in driven}
        self._locks: dict[int, threading.RLock] = {}
        """One for each process, because a child lacks the thread that held its parent's."""

    @property
    def inherited_driver(self) -> str | None:
        """In a forked child, the backend of any of the devices that work only in the parent."""
        return next((name for name, user in self._drivers.items() if user != os.getpid()), None)

    def run(self, work: Callable[[], _T], timeout: float | None = None) -> _T:
        if self._drivers and (backend := self.inherited_driver):
            raise DeviceLostError(
                f"{backend} was in use before this process was forked, and works only in the "
                "parent; use multiprocessing's spawn method"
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
