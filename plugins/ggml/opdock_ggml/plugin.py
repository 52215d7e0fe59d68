"""The plugin's entry point. ggml starts its drivers as it loads, so that waits until asked."""

import os
from collections.abc import Sequence

from opdock import NotConfiguredError, hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options

VARIABLE = "OPDOCK_GGML_PATH"


class GgmlBackend(Backend):
    name = "ggml"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        folder = _folder()
        from opdock_ggml import adapters

        return [adapter.info() for adapter in adapters.found(folder)]

    def open(self, index: int, options: Options) -> Device:
        from opdock_ggml import adapters
        from opdock_ggml.device import GgmlDevice

        return GgmlDevice(adapters.found(_folder())[index], options.threads)


def _folder() -> str:
    if not (folder := os.environ.get(VARIABLE)):
        raise NotConfiguredError(
            f"{VARIABLE} is not set: give it the folder of ggml's libraries, "
            "such as llama-cpp-python's llama_cpp/lib"
        )
    return folder


@hookimpl
def opdock_backends() -> list[Backend]:
    return [GgmlBackend()]
