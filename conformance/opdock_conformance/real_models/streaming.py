"""Runs a long job in a device's own process, with a time limit on each wait for the device."""

import math
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeAlias

from opdock.backend import Device
from opdock.simulated import Wrapper
from opdock_conformance.cases import Case, Outcome, ViolationError
from opdock_conformance.isolation import Isolated, open_unvetted

_HOST_PATIENCE, _HOST_SECONDS = 20, 120
"""The host's work between two waits may take this many time limits, and at least these seconds."""


@dataclass(frozen=True)
class _Pause(Outcome):
    """The job has stopped, with these messages, until it is resumed."""

    messages: tuple[object, ...] = ()
    on_device: bool = False
    """Whether it is about to wait for the device."""
    done: bool = False


class Channel:
    """The job's end of the line. The job has a thread of its own, which runs only when resumed."""

    def __init__(self) -> None:
        self._messages: list[object] = []
        self._pauses: queue.SimpleQueue[_Pause | BaseException] = queue.SimpleQueue()
        self._turn = threading.Semaphore(0)

    def send(self, message: object) -> None:
        """It arrives at the next pause."""
        self._messages.append(message)

    def flush(self, *, on_device: bool = False, done: bool = False) -> None:
        messages, self._messages = tuple(self._messages), []
        self._pauses.put(_Pause(messages=messages, on_device=on_device, done=done))
        if not done:
            self._turn.acquire()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """A block that counts as a hang if it outlasts the time limit."""
        self.flush(on_device=True)
        try:
            yield
        finally:
            self.flush()

    def serve(self, job: Callable[[], None]) -> None:
        self._turn.acquire()
        try:
            job()
        except BaseException as error:
            self.flush()
            self._pauses.put(error)
        else:
            self.flush(done=True)

    def resume(self) -> _Pause:
        self._turn.release()
        if isinstance(pause := self._pauses.get(), BaseException):
            raise pause
        return pause


Job: TypeAlias = Callable[[Device, Channel], None]


def stream(device: str, job: Job, timeout: float) -> Generator[object, None, None]:
    """The device's info, and then a picklable job's messages. A lost device is raised."""
    host_patience = max(_HOST_PATIENCE, math.ceil(_HOST_SECONDS / timeout))
    with Isolated(partial(_Working.open, device, job), timeout) as isolated:
        yield isolated.info
        pause = _Pause()
        while not pause.done:
            answer = isolated.attempt(_Resume(1 if pause.on_device else host_patience))
            if isinstance(answer, ViolationError):
                if answer.hung:  # The stack is that of the thread which waits for the job.
                    answer.args = (str(answer).partition("\n")[0],)
                raise answer
            assert isinstance(answer, _Pause)
            pause = answer
            yield from pause.messages


class _Working(Wrapper):
    """A device with a job."""

    def __init__(self, inner: Device, job: Job) -> None:
        super().__init__(inner)
        self.channel = channel = Channel()
        work = partial(job, inner, channel)
        threading.Thread(target=channel.serve, args=[work], daemon=True).start()

    @classmethod
    def open(cls, name: str, job: Job) -> Self:
        return cls(open_unvetted(name), job)


@dataclass(frozen=True)
class _Resume(Case, saved=False):
    patience: int = 1  # type: ignore[misc]

    def check(self, device: Device) -> Outcome:
        assert isinstance(device, _Working)
        return device.channel.resume()
