"""The `torch` backend: an example of a plugin, on PyTorch's CPU tensors."""

from collections.abc import Sequence

from opdock import UnavailableError, hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options


class TorchBackend(Backend):
    name = "torch"
    interface = (1, 0)

    def devices(self) -> Sequence[DeviceInfo]:
        return [new_device().info]

    def open(self, index: int, options: Options) -> Device:
        return new_device(options.threads)


def new_device(threads: int | None = None) -> Device:
    """Every `opdock` command imports every plugin, so torch is not imported until here."""
    try:
        from opdock_torch.device import TorchDevice
    except ImportError as error:
        raise UnavailableError(str(error)) from error
    return TorchDevice(threads)


@hookimpl
def opdock_backends() -> list[Backend]:
    return [TorchBackend()]
