"""More handles on the device under test."""

from opdock import OpdockError, installed
from opdock.backend import Device
from opdock_conformance.cases import NotRunError, blame
from opdock_conformance.interpreter import Interpreter

THREADS = 3
"""The threads of a second handle. An odd number divides no tile, and is seldom the default."""

_seconds: dict[int, tuple[Device, Device | None]] = {}
"""By its id, each device that was asked for a second handle, and that handle if it has one."""


def open_another(device: Device) -> Device:
    """A new handle on the same hardware. A device that allows only one declines the case."""
    with blame("opening another handle"):
        try:
            if isinstance(device, Interpreter):
                return (device.opener or type(device))()
            return installed().open(device.info.name, threads=THREADS, vet=False)
        except OpdockError:
            raise NotRunError("declined") from None


def second(device: Device) -> Device | None:
    """A second handle, if it allows one. That stays open, since it may have kernels to compile."""
    if id(device) not in _seconds:
        try:
            _seconds[id(device)] = device, open_another(device)
        except NotRunError:
            _seconds[id(device)] = device, None
    return _seconds[id(device)][1]


def close_second(device: Device) -> None:
    if handle := _seconds.pop(id(device), (device, None))[1]:
        handle.close()
