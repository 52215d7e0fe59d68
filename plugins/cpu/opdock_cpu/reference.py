"""The `reference` device: each op's float64 definition, rounded once. It accepts everything."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opdock.backend import (
    Buffer,
    CallList,
    Device,
    DeviceInfo,
    MappedBuffer,
    Program,
    Purpose,
    Step,
    Supported,
    TimedCallList,
    TimedProgram,
)


class ReferenceDevice(Device):
    @property
    def info(self) -> DeviceInfo:
        total, free = MappedBuffer.host_memory()
        return DeviceInfo(
            name="reference",
            description="the ops' definitions, in float64",
            driver=f"NumPy {np.__version__}",
            kind="reference",
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
            deterministic=True,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return MappedBuffer(size, purpose)

    def supports(self, step: Step) -> Supported:
        return Supported()

    def compile(self, steps: Sequence[Step]) -> Program:
        calls = [partial(_evaluate, step) for step in steps]
        return CallList(calls, within=partial(np.errstate, all="ignore"))

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram:
        calls = [partial(_evaluate, step) for step in steps]
        return TimedCallList(calls, within=partial(np.errstate, all="ignore"))


def _evaluate(step: Step) -> None:
    operands = step.load(MappedBuffer.bytes_of)
    step.store(MappedBuffer.bytes_of, step.op.evaluate(operands, step.attrs))
