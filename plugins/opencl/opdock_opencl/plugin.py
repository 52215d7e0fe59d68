"""The plugin's entry point. pyopencl loads the drivers, so it is imported only when asked."""

from collections.abc import Sequence

from opdock import UnavailableError, hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options


class OpenclBackend(Backend):
    name = "opencl"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        try:
            from opdock_opencl import adapters
        except ImportError as error:
            raise UnavailableError(
                f"pyopencl does not load ({error}): run `pip install pyopencl`"
            ) from None
        return [adapter.info() for adapter in adapters.found()]

    def open(self, index: int, options: Options) -> Device:
        from opdock_opencl import adapters
        from opdock_opencl.runtime import OpenclRuntime
        from opdock_simt.device import SimtDevice

        return SimtDevice(OpenclRuntime(adapters.found()[index]))


@hookimpl
def opdock_backends() -> list[Backend]:
    return [OpenclBackend()]
