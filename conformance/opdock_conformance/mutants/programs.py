"""Mutants whose every kernel is right, but whose programs, runs or buffers are not."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from opdock import DeviceLostError, ops
from opdock.backend import (
    Array,
    Buffer,
    Bytes,
    Fence,
    Finished,
    NumpyBuffer,
    Program,
    Purpose,
    Step,
    View,
)
from opdock_conformance.interpreter import (
    Interpreter,
    Script,
    bytes_of,
    evaluate,
    execute,
)
from opdock_conformance.mutants.base import kernel, mutant

_DIALOGUE = "protocol/dialogue"


@mutant("fusion: an undeclared pair of matmuls runs row by row", "graphs/*")
class UndeclaredFusion(Interpreter):
    def launch(self, steps: Sequence[Step]) -> Fence:
        rest = list(steps)
        while rest:
            first, second = rest[0], rest[min(1, len(rest) - 1)]
            chained = first.op is second.op is ops.matmul and second.inputs[0] == first.outputs[0]
            if not chained or len(first.outputs[0].shape) > 2:
                execute(rest.pop(0))
                continue
            for row, step in itertools.product(range(first.outputs[0].shape[0]), (first, second)):
                a, out = (_row(x, row) for x in (step.inputs[0], step.outputs[0]))
                execute(replace(step, inputs=(a, step.inputs[1]), outputs=(out,)))
            del rest[:2]
        return Finished()


def _row(view: View, row: int) -> View:
    return replace(view, offset=view.offset + row * view.byte_strides[0], shape=(1, view.shape[1]))


@mutant("fusion: an intermediate with no later reader in the program is not stored", "graphs/*")
class DroppedIntermediate(Interpreter):
    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        for at, (first, second) in enumerate(itertools.pairwise(steps)):
            if (first.op, second.op) == (ops.matmul, ops.unary) and second.inputs == first.outputs:
                yield range(at, at + 2)

    def launch(self, steps: Sequence[Step]) -> Fence:
        for at, step in enumerate(steps):
            if step.group is None:
                execute(step)
            elif step.op is ops.matmul:
                between, after = step.outputs[0], steps[at + 1]
                results = after.op.evaluate([evaluate(step)[0].astype(np.float32)], after.attrs)
                if any(x.meets(between) for later in steps[at + 2 :] for x in later.reads):
                    execute(step)
                after.store(bytes_of, results)
        return Finished()


@mutant("barriers: a write does not wait for the read before it", "graphs/*")
class MissingBarrier(Interpreter):
    def launch(self, steps: Sequence[Step]) -> Fence:
        order = list(steps)
        for at in range(0, len(order) - 1, 2):
            first, second = order[at : at + 2]
            if not any(a.meets(b) for a in first.writes for b in (*second.reads, *second.writes)):
                order[at : at + 2] = second, first
        return super().launch(order)


@mutant("stale graph: programs are cached by op, output shape and addresses", "protocol/rebuilt *")
class CachedByAddress(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[Hashable, Sequence[Step]] = {}

    def compile(self, steps: Sequence[Step]) -> Program:
        key = tuple(
            (
                step.op,
                step.writes[0].shape,
                *((x.buffer, x.offset) for x in step.reads + step.writes),
            )
            for step in steps
        )
        return super().compile(self._cache.setdefault(key, steps))


@mutant("stale graph: resolved views live in a ring on the buffer", _DIALOGUE)
class RingOnBuffer(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._bound: WeakKeyDictionary[Buffer, list[Sequence[Step]]] = WeakKeyDictionary()

    def compile(self, steps: Sequence[Step]) -> Program:
        bound = self._bound.setdefault(steps[0].writes[0].buffer, [])
        slot = len(bound) % 2
        bound.append(steps)
        return Script(lambda: self.launch(bound[slot::2][-1]))


@mutant("leaks: scratch is kept for every program ever seen", "protocol/leaks")
class KeptScratch(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._kept: list[Array] = []

    def compile(self, steps: Sequence[Step]) -> Program:
        self._kept.append(np.ones(1 << 14, np.uint8))
        return super().compile(steps)


class _Called(Fence):
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def wait(self, timeout: float | None = None) -> None:
        with np.errstate(all="ignore"):
            self._function()


class Queued(Interpreter):
    """Runs its programs only when it must. Correct, so long as nothing is overridden."""

    def __init__(self) -> None:
        super().__init__()
        self.backlog: list[Sequence[Step]] = []

    def launch(self, steps: Sequence[Step]) -> Fence:
        self.backlog.append(steps)
        return _Called(self.drain)

    def drain(self) -> None:
        while self.backlog:
            super().launch(self.backlog.pop(0))


@mutant("fences: one signals before its program's last step", _DIALOGUE)
class EarlyFence(Queued):
    def launch(self, steps: Sequence[Step]) -> Fence:
        self.drain()
        Interpreter.launch(self, steps[: max(1, len(steps) - 1)])
        self.backlog.append(steps[max(1, len(steps) - 1) :])
        return Finished()


@mutant("fences: a wait that times out returns as if the run were over", _DIALOGUE)
class SilentTimeout(Queued):
    def launch(self, steps: Sequence[Step]) -> Fence:
        return _Impatient(super().launch(steps))


class _Impatient(Fence):
    def __init__(self, inner: Fence) -> None:
        self._inner = inner

    def wait(self, timeout: float | None = None) -> None:
        if timeout != 0:
            self._inner.wait()


@mutant("order: pending runs go newest first", _DIALOGUE)
class OutOfOrder(Queued):
    def drain(self) -> None:
        self.backlog.reverse()
        super().drain()


@mutant("lifetime: an upload is queued without a copy", _DIALOGUE)
class LateUpload(Interpreter):
    class _Memory(NumpyBuffer):
        _upload: tuple[int, Bytes] | None = None

        def write(self, offset: int, data: Bytes) -> None:
            self.flush()
            self._upload = offset, data

        def read(self, offset: int, size: int) -> Bytes:
            self.flush()
            return super().read(offset, size)

        def flush(self) -> None:
            if self._upload:
                super().write(*self._upload)
            self._upload = None

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self._Memory(size)

    def execute(self, step: Step) -> None:
        for view in *step.reads, *step.writes:
            assert isinstance(view.buffer, self._Memory)
            view.buffer.flush()
        super().execute(step)


@mutant("lifetime: a read gives a view of the buffer", _DIALOGUE)
class BorrowedRead(Interpreter):
    class _Memory(NumpyBuffer):
        def read(self, offset: int, size: int) -> Bytes:
            return self.bytes[offset : offset + size]

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self._Memory(size)


@mutant("views: a write to a weight transfers all the rest of it", _DIALOGUE)
class WholeTransfer(Interpreter):
    class _Memory(NumpyBuffer):
        def write(self, offset: int, data: Bytes) -> None:
            self.bytes[offset:] = 0
            super().write(offset, data)

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return (self._Memory if purpose == "weight" else NumpyBuffer)(size)


def _is_odd(step: Step) -> bool:
    return step.inputs[0].shape[-1] > 8 and step.inputs[0].shape[-1] % 2 == 1


@kernel("isolation: it crashes", ops.softmax, "ops/softmax")
def crash(step: Step) -> None:
    if _is_odd(step):
        ctypes.string_at(0)


@kernel("isolation: it hangs", ops.softmax, "ops/softmax")
def hang(step: Step) -> None:
    if _is_odd(step):
        threading.Event().wait()


@mutant("isolation: it loses its device", "ops/softmax")
class Lost(Interpreter):
    _lost = False

    def execute(self, step: Step) -> None:
        self._lost |= step.op is ops.softmax and _is_odd(step)
        if self._lost:
            raise DeviceLostError("the device has been reset")
        super().execute(step)
