"""The device: which steps it takes, and how it runs them."""

from collections.abc import Callable, Sequence
from functools import partial

import psutil
import torch

from opdock import DeviceError, dtypes
from opdock.backend import (
    Buffer,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Program,
    Purpose,
    Step,
    Supported,
)
from opdock_torch.kernels import KERNELS
from opdock_torch.memory import TYPES, Memory, bind


class TorchDevice(Device):
    @property
    def info(self) -> DeviceInfo:
        memory = psutil.virtual_memory()
        return DeviceInfo(
            name="torch",
            description="PyTorch's CPU tensors",
            driver=f"PyTorch {torch.__version__}",
            kind="software",  # Never picked unasked.
            total_memory=memory.total,
            free_memory=memory.available,
            shares_host_memory=True,
            max_buffer=memory.total,
            alignment=64,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return Memory(size)

    def supports(self, step: Step) -> Supported | Declined:
        if step.op.name not in KERNELS:
            return Declined("it has no such kernel")
        if step.attrs.get("softcap"):
            return Declined("torch's attention has no softcap")
        for view in step.reads:
            if view.dtype not in (*TYPES, dtypes.q8_0):
                return Declined(f"it cannot read {view.dtype}")
        for view in step.writes:
            if view.dtype not in TYPES:
                return Declined(f"it cannot write {view.dtype}")
        return Supported()

    def compile(self, steps: Sequence[Step]) -> Program:
        return Calls(steps)

    def close(self) -> None:
        """Buffers and programs hold everything, and the core closes those."""


class Calls(Program):
    """A program runs many times, so it binds each kernel's arguments once."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.calls: list[Callable[[], object]] = []
        for step in steps:
            tables = [[bind(segment) for segment in table] for table in step.tables]
            tensors = [bind(view) for view in (*step.inputs, *step.outputs)]
            self.calls.append(partial(KERNELS[step.op.name], *tables, *tensors, **step.attrs))

    def run(self) -> Fence:
        try:
            for call in self.calls:
                call()
        except RuntimeError as error:
            raise DeviceError(str(error)) from error
        return Finished()

    def close(self) -> None:
        self.calls.clear()
