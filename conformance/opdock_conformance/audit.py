"""A wrapper that holds a device to the rules which no output shows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    Fence,
    Finished,
    Precision,
    Program,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock.simulated import Wrapper
from opdock_conformance.cases import poison

GUARD_BYTES = 4096
TIMEOUT_SECONDS = 120

_FIRST_TAG = 40  # Operands take the low tags.


class ViolationError(Exception):
    """The device did wrong."""


@contextmanager
def blame(call: str) -> Iterator[None]:
    """Any exception in `call` is the device's fault."""
    try:
        yield
    except ViolationError:
        raise
    except Exception as error:
        raise ViolationError(f"{call} raised {type(error).__name__}: {error}") from error


class Audited(Wrapper):
    """Poisons new memory, pads each buffer with a guard, and lets a run change only its outputs."""

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.precision = Precision()
        """The coarsest that the device has declared."""
        self._max_buffer = inner.info.max_buffer
        self._buffers: list[tuple[Buffer, int, Purpose]] = []

    def supports(self, step: Step) -> Supported | Declined:
        with blame("`supports`"):
            answer = super().supports(step)
        call = f"{step.op} of {', '.join(map(str, step.types))}"
        if isinstance(answer, Declined):
            if step.mandatory:
                raise ViolationError(f"it declines {call}, which is mandatory: {answer.reason}")
        elif not isinstance(answer, Supported):
            raise ViolationError(f"`supports` gave {answer!r}, not a Supported or a Declined")
        elif not step.op.admits(answer.precision, step.types):
            raise ViolationError(f"it declares {answer.precision} for {call}, which is not allowed")
        elif answer.precision.kind != "f32":
            self.precision = answer.precision
        return answer

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        padded = min(size + GUARD_BYTES, self._max_buffer)
        with blame("`allocate`"):
            buffer = super().allocate(padded, purpose)
            buffer.write(0, poison(padded, _FIRST_TAG + len(self._buffers)))
        self._buffers.append((buffer, padded, purpose))
        return buffer

    def pack(self, data: Bytes, target: View) -> None:
        with blame("`pack`"):
            super().pack(data, target)

    def compile(self, steps: Sequence[Step]) -> Program:
        with blame("`compile`"):
            return super().compile(steps)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        before = [buffer.read(0, size) for buffer, size, _ in self._buffers]
        with blame("the run"):
            program.run().wait(TIMEOUT_SECONDS)
        for (buffer, size, purpose), old in zip(self._buffers, before, strict=True):
            changed = (buffer.read(0, size) != old).view(np.uint8)
            if changed.any():
                _check_changes(changed, buffer, purpose, steps)
        return Finished()

    def close(self) -> None:
        """The inner device outlives its audits."""


def _check_changes(changed: Bytes, buffer: Buffer, purpose: Purpose, steps: Sequence[Step]) -> None:
    targets = [view for step in steps for view in step.writes if view.buffer is buffer]
    for view in targets:
        view.raw(changed)[...] = 0
    stray = np.flatnonzero(changed)
    if not stray.size:
        return
    if not targets:
        raise ViolationError(f"it changed {stray.size} bytes of an input, the first at {stray[0]}")
    what = "a workspace or temporary" if purpose == "scratch" else "its output"
    start, end = min(view.offset for view in targets), max(view.end for view in targets)
    raise ViolationError(
        f"it wrote {stray.size} bytes outside {what}, the first at byte {stray[0]} of the buffer; "
        f"it may write only to its elements within bytes {start} to {end}"
    )
