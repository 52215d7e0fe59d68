"""Keeps a device in a process of its own, so that a crash or a hang fails only one case."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from opdock import OpdockError, installed
from opdock.backend import Device, DeviceInfo
from opdock_conformance.cases import Case, Outcome, ViolationError

DEFAULT_TIMEOUT = 30.0

Answer = Outcome | ViolationError

_OPENING_SECONDS = 60
_GRACE_SECONDS = 10
_HASTY_SECONDS, _HASTY_FACTOR = 2.0, 5
_TRACE_LINES = 6


def open_unvetted(name: str) -> Device:
    return installed().open(name, vet=False)


class Isolated:
    """A device, by name or from a picklable function. It is opened again whenever it is lost."""

    def __init__(
        self, device: str | Callable[[], Device], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._opener = partial(open_unvetted, device) if isinstance(device, str) else device
        self._timeout, self._slowest, self._hung = timeout, 0.0, False
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._trace = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "trace")
        self._thread = self._cleanup.enter_context(ThreadPoolExecutor(1))
        self._cleanup.callback(self._stop)
        try:
            self.info = self._start()
        except BaseException:
            self.close()
            raise

    def attempt(self, case: Case) -> Answer:
        return self.begin(case)()

    def begin(self, case: Case) -> Callable[[], Answer]:
        """Start a case, and give the function that waits for it. One may run at a time."""
        try:
            if not self._process:
                self._start()
        except (ViolationError, OpdockError) as error:
            failure = ViolationError(f"it could not be opened again: {error}", lost=True)
            return lambda: failure
        began, receive = time.monotonic(), self._send(case, self._limit() * case.patience)

        def finish() -> Answer:
            try:
                answer = receive()
            except ViolationError as violation:
                return violation
            assert isinstance(answer, Answer)
            self._slowest = max(self._slowest, (time.monotonic() - began) / case.patience)
            if isinstance(answer, ViolationError) and answer.lost:
                self._stop(at_once=True)
            return answer

        return finish

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stop(at_once=failure is not None)
        self.close()

    def _limit(self) -> float:
        """A device that has hung has failed already, so later hangs get less of the user's time."""
        hasty = max(_HASTY_SECONDS, _HASTY_FACTOR * self._slowest)
        return min(self._timeout, hasty) if self._hung else self._timeout

    def _start(self) -> DeviceInfo:
        # Idle BLAS threads would spin on the cores of a CPU device.
        environment = {
            "OPENBLAS_NUM_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._trace)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        answer = self._send(self._opener, max(_OPENING_SECONDS, self._timeout))()
        if isinstance(answer, OpdockError):
            self._stop()
            raise answer
        assert isinstance(answer, DeviceInfo)
        return answer

    def _send(self, request: object, seconds: float) -> Callable[[], object]:
        process, began = self._process, time.monotonic()
        assert process and process.stdin and process.stdout  # noqa: PT018
        with contextlib.suppress(OSError):  # A dead worker shows in the answer.
            pickle.dump((request, seconds), process.stdin)
            process.stdin.flush()
        load = partial(pickle.load, process.stdout)

        def receive() -> object:
            try:
                # The worker ends itself on time, with a stack. This is for one that cannot.
                return self._thread.submit(load).result(seconds + _GRACE_SECONDS)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._obituary(seconds, time.monotonic() - began >= seconds) from None

        return receive

    def _obituary(self, seconds: float, hung: bool) -> ViolationError:
        status = self._stop(at_once=hung)
        self._hung |= hung
        ending = (
            signal.Signals(-status).name
            if -status in [*signal.Signals]
            else f"exit status {status}"
        )
        what = f"it hung: no answer in {seconds:.3g} s" if hung else f"it crashed with {ending}"
        return ViolationError("\n".join([what, *self._last_frames()]), lost=True)

    def _last_frames(self) -> list[str]:
        text = self._trace.read_text("utf-8", "replace") if self._trace.exists() else ""
        stack = text.rpartition("Current thread" if "Current thread" in text else "Thread 0x")[2]
        return [line for line in stack.splitlines() if line.startswith("  File")][:_TRACE_LINES]

    def _stop(self, *, at_once: bool = False) -> int:
        process, self._process = self._process, None
        if not process:
            return 0
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if not at_once:
                process.communicate(timeout=_GRACE_SECONDS)
        process.kill()
        with contextlib.suppress(OSError), process:
            pass
        return process.wait()
