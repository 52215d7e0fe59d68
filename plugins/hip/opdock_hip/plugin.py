"""The plugin's entry point."""

from opdock import hookimpl
from opdock.backend import Backend, Device, Options
from opdock_simt.on_cupy.backend import CupyBackend


class HipBackend(CupyBackend):
    name = "hip"
    interface = (1, 1)
    library = "libamdhip64.so.7"
    provider = "ROCm 7"
    install = "in opdock's folder, run `pip install './plugins/hip[rocm7]'`"

    def open(self, index: int, options: Options) -> Device:
        self.load()
        from opdock_simt.on_cupy.device import CupyDevice
        from opdock_simt.on_cupy.runtime import CupyRuntime

        return CupyDevice(CupyRuntime(index))


@hookimpl
def opdock_backends() -> list[Backend]:
    return [HipBackend()]
