"""How threads share something that only one may use at a time, without waiting to leave it work."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opdock import OpdockError


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._errands: deque[Callable[[], None]] = deque()
        self._busy, self._urgent = False, 0
        self._owner: int | None = None

    @property
    def has_errands(self) -> bool:
        return bool(self._errands)

    def post(self, errand: Callable[[], None]) -> None:
        """Do something brief: now, or else as soon as the turn in progress is over."""
        with self._changed:
            self._errands.append(errand)
            if not self._busy:
                self._run_errands()

    def wait_for(self, ready: Callable[[], bool], timeout: float) -> bool:
        """Sleep until a turn or an errand has made `ready` true, and say whether one has."""
        with self._changed:
            return self._changed.wait_for(ready, timeout)

    @contextmanager
    def take(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Whether this thread has the turn. One that gives `unless` goes last, if at all."""
        if self._owner == threading.get_ident():
            raise OpdockError("a sampler or a listener cannot wait for the engine that runs it")
        with self._changed:
            if unless:
                self._changed.wait_for(lambda: unless() or not (self._busy or self._urgent))
            else:
                self._urgent += 1
                try:
                    self._changed.wait_for(lambda: not self._busy)
                finally:
                    self._urgent -= 1
            if mine := not self._busy and not (unless and unless()):
                self._busy, self._owner = True, threading.get_ident()
        try:
            yield mine
        finally:
            if mine:
                with self._changed:
                    self._run_errands()

    def _run_errands(self) -> None:
        self._busy, self._owner = True, threading.get_ident()  # A finalizer may post at any moment.
        try:
            while self._errands:
                self._errands.popleft()()
        finally:
            self._busy, self._owner = False, None
            self._changed.notify_all()
