"""The plugin's entry point. Every command imports it, so it leaves the rest until it is needed."""

from collections.abc import Sequence

from opdock import hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options


class VulkanBackend(Backend):
    name = "vulkan"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        from opdock_vulkan.hardware import usable

        return [hardware.info() for hardware in usable()]

    def open(self, index: int, options: Options) -> Device:
        from opdock_vulkan.device import VulkanDevice
        from opdock_vulkan.hardware import usable

        return VulkanDevice(usable()[index])


@hookimpl
def opdock_backends() -> list[Backend]:
    return [VulkanBackend()]
