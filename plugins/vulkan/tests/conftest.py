import dataclasses
from contextlib import ExitStack

import pytest

from opdock import UnavailableError, installed
from opdock.backend import INTERFACE


@pytest.fixture(scope="session")
def needs_vulkan(lacking):
    try:
        return installed().resolve("vulkan")
    except UnavailableError as error:
        lacking(str(error))


@pytest.fixture
def open_vulkan(needs_vulkan, monkeypatch):
    """Opens the first device as if it lacked some features, or had other abilities or limits."""
    from opdock_vulkan.device import VulkanDevice
    from opdock_vulkan.hardware import usable

    def open_device(without="", limits=(), **abilities):
        monkeypatch.setenv("OPDOCK_VULKAN_WITHOUT", without)
        hardware = usable.__wrapped__()[0]
        hardware.abilities = dataclasses.replace(hardware.abilities, **abilities)
        for name, value in dict(limits).items():
            setattr(hardware.limits, name, value)
        device = stack.enter_context(VulkanDevice(hardware))
        device.interface = INTERFACE  # The registry would set it.
        return device

    with ExitStack() as stack:
        yield open_device


@pytest.fixture
def driver(needs_vulkan, monkeypatch):
    """Stands between the plugin and the loader. It notes each call, and can fail some."""
    from opdock_vulkan.api import vk

    class Driver:
        def __init__(self, real):
            self.real, self.calls, self.results = real, [], {}

        def __getattr__(self, name):
            function = getattr(self.real, name)
            if not name.startswith("vk"):
                return function
            self.calls.append(name)
            if name not in self.results:
                return function
            result = getattr(self.real, self.results[name])
            return vk.ffi.callback(vk.ffi.typeof(function), lambda *_: result)

    spy = Driver(vk.lib)
    monkeypatch.setattr(vk, "lib", spy)
    monkeypatch.setattr(vk._vulkan, "lib", spy)
    return spy
