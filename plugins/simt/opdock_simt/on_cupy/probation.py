"""Checks each fast path against the plain one before its first use, on the user's own hardware."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np

from opdock import DeviceLostError, DeviceTimeoutError, OutOfMemoryError
from opdock.backend import Array, Buffer, Fence
from opdock_simt.on_cupy.memory import Memory
from opdock_simt.on_cupy.stream import Stream
from opdock_simt.runtime import StepDownWarning

PATIENCE = 30.0
"""The seconds after which a check of a fast path has hung."""
SAMPLE = 10_007
"""The elements that a check moves: many blocks and pages, and a tail."""


class AbsentError(Exception):
    """An optional library is not installed. That is no fault, so nothing warns of it."""


class Probation:
    """Runs `check` on first use. Whatever that raises ends the use of the path.

    A lack of memory is no verdict: the caller hears of it, and the next use checks again.
    """

    def __init__(self, path: str, instead: str, check: Callable[[], None]) -> None:
        self._path, self._instead, self._check = path, instead, check
        self._verdict: str | None = None

    @property
    def verdict(self) -> str:
        """`ok`, `absent: why` or `stepped down: why`."""
        if self._verdict is None:
            try:
                self._check()
                self._verdict = "ok"
            except AbsentError as error:
                self._verdict = f"absent: {error}"
            except (DeviceLostError, OutOfMemoryError):
                raise
            except Exception as error:
                return self.step_down(error)
        return self._verdict

    @property
    def passed(self) -> bool:
        return self.verdict == "ok"

    def step_down(self, error: Exception) -> str:
        self._verdict = f"stepped down: {error}"
        message = f"{self._path} failed its check, so {self._instead}: {error}"
        warnings.warn(message, StepDownWarning, stacklevel=2)
        return self._verdict


def holding(values: Array, memory: Memory, stack: ExitStack) -> Buffer:
    """A private buffer, which `stack` closes."""
    buffer = stack.enter_context(closing(memory.allocate(values.nbytes, "state")))
    buffer.write(0, values.reshape(-1).view(np.uint8))
    return buffer


def finish(fence: Fence, *streams: Stream) -> None:
    """Wait for a check. Nothing can step down from a hang, which blocks the streams."""
    try:
        fence.wait(PATIENCE)
    except DeviceTimeoutError as error:
        for stream in streams:
            stream.hung = True
        raise DeviceLostError(f"a check of a fast path hung: {error}") from None


def demand(buffer: Buffer, expected: Array, tolerance: float = 0.0) -> None:
    got = buffer.read(0, expected.nbytes).view(expected.dtype)
    if wrong := np.count_nonzero(~np.isclose(got, expected.reshape(-1), rtol=0, atol=tolerance)):
        raise ArithmeticError(f"{wrong} of {expected.size} results differ from the plain path's")
