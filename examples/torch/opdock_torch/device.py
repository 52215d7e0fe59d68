"""The device: which steps it takes, and how it runs them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from opdock import dtypes
from opdock.backend import (
    Buffer,
    CallList,
    Declined,
    Device,
    DeviceInfo,
    NumpyBuffer,
    Program,
    Purpose,
    Step,
    Supported,
    TimedCallList,
    TimedProgram,
    host_memory,
)
from opdock_torch.kernels import KERNELS
from opdock_torch.memory import TYPES, bind


class TorchDevice(Device):
    def __init__(self, threads: int | None) -> None:
        if threads is not None:
            torch.set_num_threads(threads)  # torch has one pool for the whole process.

    @property
    def info(self) -> DeviceInfo:
        total, free = host_memory()
        return DeviceInfo(
            name="torch",
            description="PyTorch's CPU tensors",
            driver=f"PyTorch {torch.__version__}",
            kind="software",  # A software device is never the default.
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return NumpyBuffer(size + -size % 4)  # Or torch would not view the bytes as f32.

    def supports(self, step: Step) -> Supported | Declined:
        if step.op.name not in KERNELS:
            return Declined("it has no such kernel")
        if step.attrs.get("softcap"):
            return Declined("torch's attention has no softcap")
        if step.op.name == "attention" and len(step.inputs) > 3:
            return Declined("torch's attention has no sinks")
        for view in step.reads:
            if view.dtype not in (*TYPES, dtypes.q8_0):
                return Declined(f"it cannot read {view.dtype}")
        for view in step.writes:
            if view.dtype not in TYPES:
                return Declined(f"it cannot write {view.dtype}")
        return Supported()

    def compile(self, steps: Sequence[Step]) -> Program:
        return CallList(calls(steps))

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram:
        return TimedCallList(calls(steps))


def calls(steps: Sequence[Step]) -> Iterator[Callable[[], object]]:
    """A program runs many times, so this binds each kernel's arguments once."""
    for step in steps:
        yield partial(KERNELS[step.op.name], *step.arguments(bind), **step.attrs)
