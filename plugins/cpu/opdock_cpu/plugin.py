"""The plugin's entry point."""

from opdock import hookimpl
from opdock.backend import Backend, Device, Options, SingleDeviceBackend
from opdock_cpu import native
from opdock_cpu.device import CpuDevice
from opdock_cpu.reference import ReferenceDevice


class ReferenceBackend(SingleDeviceBackend):
    name = "reference"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        return ReferenceDevice()


class CpuBackend(SingleDeviceBackend):
    name = "cpu"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        return CpuDevice(native.load(), options.threads)


@hookimpl
def opdock_backends() -> list[Backend]:
    return [CpuBackend(), ReferenceBackend()]
