"""One open GPU."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from cupy.cuda import runtime

from opdock import UnavailableError
from opdock.backend import Buffer, DeviceInfo, Program, Purpose, Step, Supported
from opdock_simt.on_cupy import blas, compiler, hardware
from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory
from opdock_simt.on_cupy.peers import COLLECTIVES, Link, Ring
from opdock_simt.on_cupy.stream import Stream
from opdock_simt.runtime import Runtime, Work


class CupyRuntime(Runtime):
    def __init__(self, index: int) -> None:
        self.hardware = hardware.describe(index)
        if problem := compiler.problem(self.hardware.target):
            raise UnavailableError(problem)
        self.limits = self.hardware.limits
        with ExitStack() as stack:
            self.stream = stack.enter_context(closing(Stream(self.hardware)))
            self.kernels = stack.enter_context(closing(Kernels(self.stream)))
            self.memory = stack.enter_context(closing(Memory(self.stream)))
            self._blas = stack.enter_context(closing(blas.Blas(self.memory, self.kernels)))
            self._cleanup = stack.pop_all()
        self._links: dict[CupyRuntime, Link] = {}
        self._rings: dict[tuple[CupyRuntime, ...], Ring] = {}

    def info(self) -> DeviceInfo:
        return self.hardware.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self.memory.allocate(size, purpose)

    def claim(self, step: Step) -> Supported | None:
        return self._blas.claim(step)

    def take_over(self, step: Step) -> Sequence[Work]:
        return list(self._blas.work(step))

    def bind(self, work: Sequence[Work]) -> Program:
        return self.kernels.bind(work)

    def link(self, source: "CupyRuntime") -> Link:
        if source not in self._links:
            self._links[source] = Link(source.memory, self.memory)
            source._cleanup.callback(self._links.pop, source)
        return self._links[source]

    def ring(self, others: tuple["CupyRuntime", ...]) -> Ring:
        """It lasts until one of its members closes."""
        if others not in self._rings:
            self._rings[others] = ring = Ring([member.memory for member in (self, *others)])
            for member in self, *others:
                member._cleanup.callback(self._rings.pop, others, None)
                member._cleanup.callback(ring.close)
        return self._rings[others]

    def self_check(self) -> dict[str, str]:
        verdicts = {blas.NAME: self._blas.probation.verdict}
        with ExitStack() as stack:
            indices = (at for at in range(runtime.getDeviceCount()) if at != self.hardware.index)
            others = tuple(stack.enter_context(closing(CupyRuntime(at))) for at in indices)
            for other in others:
                verdicts[f"copy from {other.hardware.name}"] = self.link(other).probation.verdict
            alone = "absent: there is one GPU"
            verdicts[COLLECTIVES] = self.ring(others).probation.verdict if others else alone
        return verdicts

    def close(self) -> None:
        self._cleanup.close()
