"""A correct NumPy device of the suite's own: the base of its oracle and of its mutants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opdock.backend import (
    INTERFACE,
    Array,
    Buffer,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    NumpyBuffer,
    Program,
    Purpose,
    Step,
    Supported,
    View,
    host_memory,
)

bytes_of = NumpyBuffer.bytes_of


def load(view: View) -> Array:
    return view.load(bytes_of(view.buffer))


def store(view: View, values: Array) -> None:
    view.store(bytes_of(view.buffer), values)


def evaluate(step: Step) -> tuple[Array, ...]:
    return step.op.evaluate(step.load(bytes_of), step.attrs)


def execute(step: Step) -> None:
    step.store(bytes_of, evaluate(step))


@dataclass
class Script(Program):
    start: Callable[[], Fence]

    def run(self) -> Fence:
        with np.errstate(all="ignore"):
            return self.start()


class Interpreter(Device):
    interface = INTERFACE
    opener: Callable[[], Device] | None = None
    """Gives another handle like this one, where calling its class does not."""

    def __init__(self) -> None:
        total, free = host_memory()
        self._info = DeviceInfo(
            name="interpreter",
            description="the ops' definitions",
            kind="software",
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
        )

    @property
    def info(self) -> DeviceInfo:
        return self._info

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return NumpyBuffer(size)

    def supports(self, step: Step) -> Supported | Declined:
        return Supported()

    def compile(self, steps: Sequence[Step]) -> Program:
        return Script(partial(self.launch, steps))

    def launch(self, steps: Sequence[Step]) -> Fence:
        for step in steps:
            self.execute(step)
        return Finished()

    def execute(self, step: Step) -> None:
        execute(step)


class Companion(Interpreter):
    """Runs what an accelerator declines. As a reference, it is given nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._info = replace(self._info, name="the suite's reference", kind="reference")
