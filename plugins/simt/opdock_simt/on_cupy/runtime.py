"""One open GPU."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from cupy.cuda import runtime

from opdock import OpdockError, UnavailableError, ops
from opdock.backend import Buffer, DeviceInfo, Program, Purpose, Step, TimedProgram, View
from opdock.dtypes import i32
from opdock_simt import planning
from opdock_simt.on_cupy import compiler, hardware, matrix_units
from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory
from opdock_simt.on_cupy.peers import COLLECTIVES, Link, Ring
from opdock_simt.on_cupy.probation import SAMPLE, Probation, demand, finish
from opdock_simt.on_cupy.stream import Stream
from opdock_simt.on_cupy.timing import TimedCalls
from opdock_simt.on_cupy.tuning import Trials
from opdock_simt.runtime import Launch, Limits, Runtime

_SHARED_PURPOSES: tuple[Purpose, ...] = ("input", "output")


class CupyRuntime(Runtime):
    def __init__(self, index: int) -> None:
        self.hardware = hardware.describe(index)
        if problem := compiler.problem(self.hardware.target):
            raise UnavailableError(problem)
        with ExitStack() as stack:
            self.stream = stack.enter_context(closing(Stream(self.hardware)))
            self.kernels = stack.enter_context(closing(Kernels(self.stream)))
            self.memory = stack.enter_context(closing(Memory(self.stream)))
            self._cleanup = stack.pop_all()
        path = f"mapped memory on {self.hardware.name}"
        self._mapping = Probation(path, "inputs and outputs are copied", self._check_mapping)
        check = partial(matrix_units.check, self.memory, self.kernels)
        path = f"the matrix unit of {self.hardware.name}"
        self._matrix_units = Probation(path, "prefill uses the plain kernels", check)
        self._links: dict[CupyRuntime, Link] = {}
        self._rings: dict[tuple[CupyRuntime, ...], Ring] = {}

    @cached_property
    def limits(self) -> Limits:  # type: ignore[override]
        """The first use checks the matrix units, so that nothing is planned for faulty ones."""
        if not self._matrix_units.passed:
            return replace(self.hardware.limits, matrix_unit=None)
        return replace(self.hardware.limits, fastest=Trials(self.memory, self.kernels).fastest)

    def info(self) -> DeviceInfo:
        return self.hardware.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        # Integrated GPUs do not cache mapped memory, so it suits only what the host touches too.
        shared = self.hardware.integrated and purpose in _SHARED_PURPOSES
        return self.memory.allocate(size, purpose, mapped=shared and self._mapping.passed)

    def bind(self, work: Sequence[Launch]) -> Program:
        return self.kernels.bind(work)

    def bind_timed(self, by_step: Sequence[Sequence[Launch]]) -> TimedProgram:
        return TimedCalls(self.kernels, self.stream, by_step)

    def link(self, source: "CupyRuntime") -> Link:
        if source not in self._links:
            self._links[source] = Link(source.memory, self.memory)
            source._cleanup.callback(self._links.pop, source)
        return self._links[source]

    def ring(self, others: tuple["CupyRuntime", ...]) -> Ring:
        """The all-reduce ring with these devices. It lasts until one of its members closes."""
        if others not in self._rings:
            self._rings[others] = ring = Ring([member.memory for member in (self, *others)])
            for member in self, *others:
                member._cleanup.callback(self._rings.pop, others, None)
                member._cleanup.callback(ring.close)
        return self._rings[others]

    def self_check(self) -> dict[str, str]:
        verdicts = {"matrix units": self._matrix_units.verdict}
        if self.hardware.integrated:
            verdicts["mapped memory"] = self._mapping.verdict
        with ExitStack() as stack:
            others: list[CupyRuntime] = []
            for index in sorted({*range(runtime.getDeviceCount())} - {self.hardware.index}):
                path = f"copy from {hardware.describe(index).name}"
                try:
                    others.append(stack.enter_context(closing(CupyRuntime(index))))
                except OpdockError as error:
                    verdicts[path] = f"absent: {error}"
                else:
                    verdicts[path] = self.link(others[-1]).probation.verdict
            alone = "absent: there is no other GPU"
            verdicts[COLLECTIVES] = self.ring(tuple(others)).probation.verdict if others else alone
        return verdicts

    def close(self) -> None:
        self._cleanup.close()

    def _check_mapping(self) -> None:
        """Check that host and GPU see each other's writes to mapped memory after only a fence."""
        values = np.arange(SAMPLE, dtype=np.int32)
        with ExitStack() as stack:
            allocate = partial(self.memory.allocate, values.nbytes, mapped=True)
            given, kept = (stack.enter_context(closing(allocate(x))) for x in _SHARED_PURPOSES)
            x, out = (View(buffer, 0, i32, values.shape, (1,)) for buffer in (given, kept))
            step = Step(ops.copy, (), (x,), (out,), {})
            program = self.kernels.bind(planning.launches(step, self.hardware.limits))
            for data in values, ~values:
                given.write(0, data.view(np.uint8))
                finish(program.run(), self.stream)
                demand(kept, data)
