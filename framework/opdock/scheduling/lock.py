"""The lock on a scheduler's devices, which neither an interrupt nor a fork can leave taken."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from opdock import forking
from opdock.backend import DeviceInfo
from opdock.errors import DeviceLostError, DeviceTimeoutError

_P = ParamSpec("_P")
_T = TypeVar("_T")


class DeviceLock:
    """A reentrant lock that runs a function, since a caller's `with` block could be interrupted."""

    def __init__(self, devices: Iterable[DeviceInfo]) -> None:
        self._drivers = forking.claim_drivers(devices)
        self._locks: dict[int, threading.RLock] = {}
        """A lock for each process, because a child lacks the thread that held its parent's."""

    @property
    def refusal(self) -> str | None:
        """In a forked child, why it may not use the devices. Otherwise None."""
        return next(filter(None, map(forking.refusal, self._drivers)), None)

    def run(self, work: Callable[[], _T], timeout: float | None = None) -> _T:
        if self._drivers and (refusal := self.refusal):
            raise DeviceLostError(refusal)
        lock = self._locks.setdefault(os.getpid(), threading.RLock())
        if timeout is None or _is_held(lock):
            # A single line leaves no room for a tracer to raise between the work and the release.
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
