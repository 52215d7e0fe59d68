"""The device that the core sees."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from opdock import DeviceError
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    View,
    fusions,
)
from opdock_vulkan import packing, planning
from opdock_vulkan.buffers import Store
from opdock_vulkan.context import Context
from opdock_vulkan.hardware import Hardware
from opdock_vulkan.instance import raise_messages
from opdock_vulkan.pipelines import Pipelines
from opdock_vulkan.program import VulkanProgram
from opdock_vulkan.timing import TimedVulkanProgram
from opdock_vulkan.tuning import TileTuner


class VulkanDevice(Device):
    def __init__(self, hardware: Hardware) -> None:
        self._abilities = hardware.abilities
        with ExitStack() as stack:
            self._context = context = Context(hardware)
            stack.callback(context.close)
            self._store = Store(context)
            stack.callback(self._store.close)
            self._pipelines = Pipelines(context)
            stack.callback(self._pipelines.close)
            stack.callback(context.release_all)
            self._tuner = TileTuner(context, self._store, self._pipelines)
            raise_messages()
            self._cleanup = stack.pop_all()

    @property
    def info(self) -> DeviceInfo:
        return self._store.allocator.info

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        self._check_open()
        return self._store.allocate(size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        return planning.supports(step, self._abilities)

    def packing(self, step: Step, weight: View) -> Packing | None:
        return packing.choose(step, weight)

    def pack(self, data: Bytes, target: View) -> None:
        packing.LAYOUT.pack(data, target)

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return [run for run, _ in fusions(steps)]

    def compile(self, steps: Sequence[Step]) -> Program:
        self._check_open()
        units = planning.units(steps, self._tuner.abilities_for(steps))
        dispatches = [x for unit in units for x in unit.dispatches]
        return VulkanProgram(dispatches, self._context, self._store, self._pipelines)

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram | None:
        self._check_open()
        if not self._context.timestamp_bits:
            return None
        units = list(planning.units(steps, self._tuner.abilities_for(steps)))
        return TimedVulkanProgram(units, self._context, self._store, self._pipelines)

    def close(self) -> None:
        self._cleanup.close()
        raise_messages()

    def _check_open(self) -> None:
        if self._store.closed:
            raise DeviceError("the device is closed")
