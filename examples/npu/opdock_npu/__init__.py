"""The `npu` backend: an example of an accelerator, which has two ops in a few shapes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opdock import dtypes, hookimpl, ops
from opdock.backend import (
    Approximation,
    Array,
    Backend,
    Buffer,
    Bytes,
    CallList,
    Declined,
    Device,
    DeviceInfo,
    NumpyBuffer,
    Options,
    Packing,
    Precision,
    Program,
    Purpose,
    SingleDeviceBackend,
    Step,
    Supported,
    View,
    host_memory,
)
from opdock_npu import hardware

BF16 = Precision("bf16", result="bf16")
EXP = Approximation("exp", relative=hardware.EXP_RELATIVE, absolute=hardware.EXP_ABSOLUTE)
PRECISIONS = {ops.matmul: BF16, ops.softmax: replace(BF16, approximations=(EXP,))}


class Npu(Device):
    @property
    def info(self) -> DeviceInfo:
        total, free = host_memory()
        return DeviceInfo(
            name="npu",
            description="a simulated NPU",
            kind="software",  # Never picked unasked. A real one is "integrated".
            accelerator=True,
            batch_sizes=hardware.BATCH_SIZES,
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return NumpyBuffer(size)

    def supports(self, step: Step) -> Supported | Declined:
        if step.op not in PRECISIONS:
            return Declined("it has only matmul and softmax")
        if any(view.dtype not in dtypes.FLOATS for view in step.views):
            return Declined("it reads only floats")
        if any(len(view.shape) != 2 or view.strides[1] != 1 for view in step.views):
            return Declined("it moves only matrices whose rows are contiguous")
        rows, width = step.outputs[0].shape
        if rows not in hardware.BATCH_SIZES or any(x.shape[1] % hardware.LANES for x in step.views):
            return Declined("it has no program for this shape")
        if step.op is ops.softmax and width > hardware.WIDEST_SOFTMAX:
            return Declined("the row does not fit its local memory")
        return Supported(precision=PRECISIONS[step.op])

    def packing(self, step: Step, weight: View) -> Packing | None:
        """A matmul's weight is rounded once, and then takes two bytes for each value."""
        if step.op is ops.matmul and weight == step.inputs[1]:
            return Packing("bf16", 2 * math.prod(weight.shape))
        return None

    def pack(self, data: Bytes, target: View) -> None:
        array(target)[...] = hardware.to_bf16(target.dtype.decode(data)).reshape(target.shape)

    def compile(self, steps: Sequence[Step]) -> Program:
        calls = (partial(getattr(hardware, x.op.name), *x.arguments(array)) for x in steps)
        return CallList(calls, within=lambda: np.errstate(all="ignore"))


def array(view: View) -> Array:
    """The view's memory. NumPy has no bf16, so those values come as their bits."""
    if not view.packing and view.dtype is not dtypes.bf16:
        return NumpyBuffer.array(view)
    strides = None if view.packing else view.byte_strides
    memory = NumpyBuffer.bytes_of(view.buffer)
    return np.ndarray(view.shape, np.uint16, memory, view.offset, strides)


class NpuBackend(SingleDeviceBackend):
    name = "npu"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        return Npu()


@hookimpl
def opdock_backends() -> list[Backend]:
    return [NpuBackend()]
