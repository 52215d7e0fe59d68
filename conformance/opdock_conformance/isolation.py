"""Keeps a device in a process of its own, so that a crash or a hang fails only one case."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Self

from opdock import OpdockError, installed
from opdock.backend import Device, DeviceInfo
from opdock_conformance.calls import counting
from opdock_conformance.cases import Case, Outcome, ViolationError
from opdock_conformance.options import DEFAULT_TIMEOUT

Answer = Outcome | ViolationError

_OPENING_SECONDS = 60
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.2
_TRACE_LINES = 6
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP")
"""No fault in a kernel raises these. They come from a user, a supervisor or the OOM killer."""
_WORKER_DEFAULTS = {
    # Idle BLAS threads would spin on the cores of a CPU device.
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would give back the pages of each case's arrays, and the next would fault them in anew.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class HostError(ViolationError):
    """A case was cut short by trouble on the host, which says nothing about the device."""


def open_unvetted(name: str) -> Device:
    return installed().open(name, vet=False)


class Isolated:
    """A device, by name or from a picklable function. It is opened again whenever it is lost."""

    def __init__(
        self, device: str | Callable[[], Device], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._opener = partial(open_unvetted, device) if isinstance(device, str) else device
        self._timeout, self._can_count = timeout, True
        self._worker: _Worker | None = None
        self._interrupted = False
        self.info = self._open()[1]

    def attempt(self, case: Case) -> Answer:
        return self.begin(case)()

    def begin(self, case: Case) -> Callable[[], Answer]:
        """Start a case, and give the function that waits for it. One may run at a time."""
        self._raise_interrupt()
        receive = self._begin(case)

        def finish() -> Answer:
            answer = receive()
            if isinstance(answer, ViolationError) and not answer.lost:
                try:
                    answer.lost = self._spoiled()
                except KeyboardInterrupt:  # The caller must hear of the failure first.
                    self._interrupted = True
                    self._stop()
            return answer

        return finish

    @property
    def pending(self) -> Future[object] | None:
        """The answer to the case that was begun, while there is any point in waiting for it."""
        return self._worker.pending if self._worker else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stop(patiently=failure is None)
        if failure is None:
            self._raise_interrupt()

    def _raise_interrupt(self) -> None:
        """Pass on an interrupt that was held back so that a failure would not be lost."""
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def _begin(self, case: Case) -> Callable[[], Answer]:
        try:
            worker = self._worker or self._open()[0]
        except (ViolationError, OpdockError) as error:
            kind = HostError if isinstance(error, HostError) else ViolationError
            failure = kind(f"it could not be opened again: {error}", lost=True)
            return lambda: failure
        worker.send(case, self._timeout * case.patience)

        def receive() -> Answer:
            answer = worker.receive()
            assert isinstance(answer, Answer)
            if isinstance(answer, ViolationError):
                if answer.lost or case.closes:
                    self._stop()
            elif case.closes and (status := self._stop(patiently=True)):
                return ViolationError(f"after `close`, its process ended with {_ending(status)}")
            return answer

        return receive

    def _spoiled(self) -> bool:
        """Whether a sticky error has left it unable to do a sum that it can do when fresh."""
        if not self._can_count or isinstance(self._begin(counting(8))(), Outcome):
            return False
        self._stop()
        self._can_count = isinstance(self._begin(counting(8))(), Outcome)
        return self._can_count

    def _open(self) -> tuple["_Worker", DeviceInfo]:
        self._worker = worker = _Worker()
        try:
            worker.send(self._opener, max(_OPENING_SECONDS, self._timeout))
            if isinstance(answer := worker.receive(), Exception):
                raise answer
        except BaseException:
            self._stop()
            raise
        assert isinstance(answer, DeviceInfo)
        return worker, answer

    def _stop(self, *, patiently: bool = False) -> int:
        worker, self._worker = self._worker, None
        return worker.stop(patiently) if worker else 0


def first_to_answer(devices: Sequence[Isolated]) -> Isolated:
    """Wait until one of these, each of which has begun a case, has answered or never will."""
    while True:
        answers = {device: device.pending for device in devices}
        if ready := [device for device, answer in answers.items() if not answer]:
            return ready[0]
        wait(filter(None, answers.values()), _POLL_SECONDS, FIRST_COMPLETED)


class _Worker:
    """The device's process. A thread uses its pipes, so that it can never block the caller."""

    def __init__(self) -> None:
        self._folder, self._thread = tempfile.TemporaryDirectory(), ThreadPoolExecutor(1)
        self._trace = Path(self._folder.name, "trace")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._trace)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_WORKER_DEFAULTS | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # So that whatever a backend starts can be ended with it.
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._began, self._seconds = 0.0, 0.0
        self._answer: Future[object] = Future()

    def send(self, request: object, seconds: float) -> None:
        def exchange() -> object:
            with contextlib.suppress(OSError):  # A dead worker shows in the answer.
                pickle.dump((request, seconds), self._requests)
                self._requests.flush()
            return pickle.load(self._answers)

        self._began, self._seconds = time.monotonic(), seconds
        self._answer = self._thread.submit(exchange)

    @property
    def pending(self) -> Future[object] | None:
        # The worker ends itself on time, with a stack. The grace is for one that cannot.
        is_late = time.monotonic() > self._began + self._seconds + _GRACE_SECONDS
        is_over = self._answer.done() or is_late or self._process.poll() is not None
        return None if is_over else self._answer

    def receive(self) -> object:
        """Its answer, or a `ViolationError` that says how it died."""
        while wait([self._answer], _POLL_SECONDS).not_done:
            if not self.pending and not self._answer.done():
                self._kill()
        try:
            return self._answer.result()
        except (EOFError, OSError, pickle.UnpicklingError):
            hung = time.monotonic() - self._began >= self._seconds
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        if not hung and (ending := _ending(self._process.poll() or 0)) in _OUTSIDE_SIGNALS:
            self._kill()
            return HostError(f"its process was killed from outside, with {ending}", lost=True)
        if not self._trace.exists():  # The worker makes this file before it touches the device.
            return HostError(f"its process did not start: {_ending(self._kill())}", lost=True)
        what = f"it crashed with {_ending(self._kill())}"
        what = f"it hung: no answer in {self._seconds:.3g} s" if hung else what
        return ViolationError("\n".join([what, *self._last_frames()]), lost=True, hung=hung)

    def stop(self, patiently: bool) -> int:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if patiently:
                self._requests.close()
                self._process.wait(_GRACE_SECONDS)
        status = self._kill()
        self._thread.shutdown()
        with contextlib.suppress(OSError), self._folder, self._process:
            pass
        return status

    def _kill(self) -> int:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        return self._process.wait()

    def _last_frames(self) -> list[str]:
        text = self._trace.read_text("utf-8", "replace") if self._trace.exists() else ""
        stack = text.rpartition("Current thread" if "Current thread" in text else "Thread 0x")[2]
        return [line for line in stack.splitlines() if line.startswith("  File")][:_TRACE_LINES]


def _ending(status: int) -> str:
    return signal.Signals(-status).name if -status in [*signal.Signals] else f"exit status {status}"
