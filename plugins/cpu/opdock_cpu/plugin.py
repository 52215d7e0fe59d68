"""The plugin's entry point."""

from collections.abc import Sequence

from opdock import hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options
from opdock_cpu import device, native, reference


class ReferenceBackend(Backend):
    name = "reference"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        return [reference.ReferenceDevice().info]

    def open(self, index: int, options: Options) -> Device:
        return reference.ReferenceDevice()


class CpuBackend(Backend):
    name = "cpu"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        return [device.CpuDevice(native.load()).info]

    def open(self, index: int, options: Options) -> Device:
        return device.CpuDevice(native.load(), options.threads)


@hookimpl
def opdock_backends() -> list[Backend]:
    return [CpuBackend(), ReferenceBackend()]
