"""Puts a program's steps in the midst of a long one."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from opdock import ops
from opdock.backend import Dataflow, Device, Fence, Finished, Program, Step, Value, View
from opdock.dtypes import i32
from opdock.simulated import Wrapper
from opdock_conformance.audit import with_workspace
from opdock_conformance.cases import ViolationError

_WIDTH = 4


class Padded(Wrapper):
    """Adds steps before and after those of each program. They count, each from the one before.

    The steps bypass the scheduler, which would take far longer over them than the device does.
    """

    def __init__(self, inner: Device, before: int, after: int, stack: ExitStack) -> None:
        """`stack` closes the memory that it counts in."""
        super().__init__(inner)
        self._before, self._count, row = before, before + after, i32.nbytes(_WIDTH)
        self._buffer = stack.enter_context(closing(inner.allocate(3 * row, "state")))
        one, *counters = (View.dense(self._buffer, at * row, i32, [_WIDTH]) for at in range(3))
        self._adds = [
            with_workspace(inner, Step(ops.binary, (), (x, one), (out,), {"kind": "add"}), stack)
            for x, out in (counters, counters[::-1])
        ]
        views = {id(view): view for step in self._adds for view in step.views}.values()
        self._values = [(x, Value(x, live_in=True, live_out=x is not one)) for x in views]

    def compile(self, steps: Sequence[Step]) -> Program:
        return self.relay(self.inner.compile(self._whole(steps)), steps)

    def program_memory(self, steps: Sequence[Step]) -> int:
        return self.inner.program_memory(self._whole(steps))

    def _whole(self, steps: Sequence[Step]) -> Sequence[Step]:
        adds = [self._adds[at % 2] for at in range(self._count)]
        whole = [*adds[: self._before], *steps, *adds[self._before :]]
        if not isinstance(steps, Dataflow):
            return whole
        values = [(view, steps.value(view)) for step in steps for view in step.views]
        return Dataflow(whole, [*values, *self._values])

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        self._buffer.write(0, i32.encode(np.repeat([1, 0, 0], _WIDTH)))
        program.run().wait()
        counts = i32.decode(self._buffer.read(0, i32.nbytes(3 * _WIDTH))).reshape(3, _WIDTH)
        if ((count := counts[1 + self._count % 2]) != self._count).any():
            raise ViolationError(f"{self._count} steps that each add 1 gave {count.tolist()}")
        return Finished()
