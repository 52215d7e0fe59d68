"""Ctrl-C, SIGTERM and SIGHUP, delivered only at the points where they cannot lose a result."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_PATIENCE_SECONDS = 3
"""A signal this long after the first is never deferred, so a blocked write can be interrupted."""


@dataclass
class Deferral:
    """The state of a `deferred` block."""

    received: int | None = None
    """The number of the first signal."""
    received_at: float = 0.0
    allowed: bool = False

    def handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self.received_at = number, time.monotonic()
        if self.allowed or time.monotonic() - self.received_at > _PATIENCE_SECONDS:
            self.allowed = False  # A second signal must not interrupt the cleanup after the first.
            raise KeyboardInterrupt


_current = Deferral()


@contextmanager
def deferred() -> Iterator[Deferral]:
    """Hold these signals back until an `allowed` block, or else until this block ends."""
    global _current
    outer, _current = _current, Deferral()
    try:
        with _handled_by(_current.handle):
            yield _current
        poll()
    finally:
        _current = outer


@contextmanager
def allowed() -> Iterator[None]:
    """A block in which a signal raises `KeyboardInterrupt`, as does one held back earlier."""
    try:
        _current.allowed = True
        poll()
        yield
    finally:
        _current.allowed = False


def poll() -> None:
    """Raise if a signal has come. Python drops what a handler raises inside a finalizer."""
    if _current.received is not None:
        raise KeyboardInterrupt


def like_ctrl_c() -> AbstractContextManager[None]:
    """A block in which SIGTERM and SIGHUP raise `KeyboardInterrupt` at any point."""
    return _handled_by(signal.default_int_handler)


@contextmanager
def _handled_by(handler: Callable[..., object]) -> Iterator[None]:
    """Install `handler`, except for signals that are ignored (`nohup`) or have a custom handler."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
