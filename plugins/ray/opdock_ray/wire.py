"""The messages between a driver and its worker."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import opdock
from opdock import DeviceError, OpdockError, OutOfMemoryError
from opdock.backend import Buffer, Bytes, Dataflow, Step, View

# Ray sends up to 10 MiB within a call or its reply. More than that, or by default any one value
# over 100 KiB, takes a detour through its object stores, which costs several more round trips.
INLINE_BYTES = 10 << 20
PART_BYTES = 4 << 20
"""The most bytes in one write or read, and in the queue of deferred calls."""
_PIECE_BYTES = 96 << 10


class Message(NamedTuple):
    """Calls of the worker's methods, each a pickled `(name, arguments)`. It gets one outcome."""

    deferred: Sequence[bytes]
    """Calls with no result, which run before `call`."""
    call: bytes | None

    def pieces(self) -> list[bytes]:
        data = pickle.dumps(self)
        return [data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]

    @staticmethod
    def joined(pieces: Sequence[bytes]) -> Message:
        message: Message = pickle.loads(b"".join(pieces))
        return message


class Extent(NamedTuple):
    buffer: Handle
    offset: int
    size: int


@dataclass(frozen=True)
class Handle(Buffer):
    """A buffer's number on the worker, or a placeholder's number within one planning call."""

    number: int

    def write(self, offset: int, data: Bytes) -> None:
        raise DeviceError("a buffer was written before memory was planned")

    def read(self, offset: int, size: int) -> Bytes:
        raise DeviceError("a buffer was read before memory was planned")

    def close(self) -> None:
        raise DeviceError("a buffer was closed before memory was planned")


def rebind(step: Step, change: Callable[[Buffer], Buffer]) -> Step:
    """The same step on other buffers."""

    def move(view: View) -> View:
        return replace(view, buffer=change(view.buffer))

    return replace(step.map(move), workspace=step.workspace and move(step.workspace))


def rebind_all(steps: Sequence[Step], change: Callable[[Buffer], Buffer]) -> Sequence[Step]:
    """The same steps on other buffers, with their dataflow if they have one."""
    moved = [rebind(step, change) for step in steps]
    if not isinstance(steps, Dataflow):
        return moved
    values = {
        x: replace(x, whole=replace(x.whole, buffer=change(x.whole.buffer))) for x in steps.values
    }
    views = ((view for step in each for view in step.views) for each in (steps, moved))
    pairs = zip(*views, strict=True)
    return Dataflow(moved, ((new, values[steps.value(old)]) for old, new in pairs))


class Compiled(NamedTuple):
    number: int
    """The program's number on the worker."""
    memory_used: int


@dataclass(frozen=True)
class Failure:
    """An error as plain values, since the driver may not be able to import its class."""

    kind: type[OpdockError]
    text: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        trace = "".join(traceback.format_exception(error))
        for kind in type(error).__mro__:
            if issubclass(kind, OpdockError) and getattr(opdock, kind.__name__, None) is kind:
                return cls(kind, str(error), trace)
        nearest = OutOfMemoryError if isinstance(error, MemoryError) else DeviceError
        return cls(nearest, f"{type(error).__name__}: {error}", trace)

    def error(self, where: str) -> OpdockError:
        error = self.kind(f"{where}: {self.text}")
        error.add_note(f"On the worker:\n{self.trace}")
        return error
