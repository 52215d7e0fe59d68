"""The plugin's entry point."""

import sys

from opdock import hookimpl
from opdock.backend import Backend, Device, Options
from opdock_simt.on_cupy.backend import CupyBackend


class CudaBackend(CupyBackend):
    name = "cuda"
    interface = (1, 1)
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    provider = "NVIDIA's driver"
    install = "in opdock's folder, run `pip install './plugins/cuda[cuda13]'`, or with [cuda12]"

    def open(self, index: int, options: Options) -> Device:
        self.load()
        from opdock_cuda.graphs import CapturingRuntime
        from opdock_simt.on_cupy.device import CupyDevice

        return CupyDevice(CapturingRuntime(index))


@hookimpl
def opdock_backends() -> list[Backend]:
    return [CudaBackend()]
