"""The `torch` backend: an example of a plugin, on PyTorch's CPU tensors."""

from opdock import UnavailableError, hookimpl
from opdock.backend import Backend, Device, Options, SingleDeviceBackend


class TorchBackend(SingleDeviceBackend):
    name = "torch"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        """Every `opdock` command imports every plugin, so torch is not imported until here."""
        try:
            from opdock_torch.device import TorchDevice
        except ImportError as error:
            raise UnavailableError(str(error)) from error
        return TorchDevice(options.threads)


@hookimpl
def opdock_backends() -> list[Backend]:
    return [TorchBackend()]
