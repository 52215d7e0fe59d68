"""One GPU's stream of work, and the events that mark places in it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cupy import cuda
from cupy.cuda import runtime

from opdock import DeviceLostError, DeviceTimeoutError
from opdock.backend import Fence
from opdock_simt.on_cupy.errors import NOT_READY, typed
from opdock_simt.on_cupy.hardware import Hardware

_POLL_SECONDS = 1e-4


class Stream:
    """The stream that takes all of an open device's copies and launches, in the order given."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.hung = False
        """Once set, every call fails at once. Even a free would wait for the stream for good."""
        with self.active("open it"):
            self.cupy = cuda.Stream(non_blocking=True)
        self.handle: int = self.cupy.ptr

    @contextmanager
    def active(self, doing: str) -> Iterator[None]:
        """Make this GPU current around a call, since any thread may call and each has its own."""
        if self.hung:
            raise DeviceLostError(f"{self.hardware.name} hung while a fast path was being checked")
        with typed(f"{self.hardware.name} failed to {doing}"):
            runtime.setDevice(self.hardware.index)
            yield

    def mark(self) -> cuda.Event:
        """An event that happens once all the work so far is done."""
        with self.active("record an event"):
            return self.cupy.record(cuda.Event(disable_timing=True))

    def follow(self, event: cuda.Event) -> None:
        """Hold later work, but not the host, until `event` has happened."""
        with self.active("wait for another device"):
            self.cupy.wait_event(event)

    def finish(self) -> None:
        with self.active("finish its work"):
            self.cupy.synchronize()

    def close(self) -> None:
        del self.cupy


class Marks(Fence):
    """A fence that is over once all the work so far in each of `streams` is done."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._marks = [(stream, stream.mark()) for stream in streams]

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for stream, event in self._marks:
            with stream.active("finish a run"):
                # `Event.done` would take a failed run for one that is still going.
                while deadline is not None and runtime.eventQuery(event.ptr) == NOT_READY:
                    if time.monotonic() >= deadline:
                        raise DeviceTimeoutError(f"{stream.hardware.name} is still running")
                    time.sleep(_POLL_SECONDS)
                event.synchronize()
