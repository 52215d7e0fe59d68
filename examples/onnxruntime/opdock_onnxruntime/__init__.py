"""The `onnxruntime` backend: an example of a plugin that compiles whole programs."""

from opdock import UnavailableError, hookimpl
from opdock.backend import Backend, Device, Options, SingleDeviceBackend


class OrtBackend(SingleDeviceBackend):
    name = "onnxruntime"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        """Every `opdock` command imports every plugin, so its libraries wait until here."""
        try:
            from opdock_onnxruntime.device import OrtDevice
        except ImportError as error:
            raise UnavailableError(str(error)) from error
        return OrtDevice(options.threads)


@hookimpl
def opdock_backends() -> list[Backend]:
    return [OrtBackend()]
