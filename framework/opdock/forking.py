"""What keeps a forked child from hanging on something that stayed behind in its parent.

A child has none of its parent's threads. A driver that the parent loaded would wait for its own
threads for ever, so the child is refused every backend that has one.
"""

import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable

from opdock.backend import Backend, Device, DeviceInfo

_DRIVERLESS = ("cpu", "reference")
"""The kinds of device that have no driver, and so still work after a fork."""

_owners: dict[str | type[Backend], int] = {}
"""The process that first used each driver, by its backend's name and, if known, its class."""

_opened: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
"""The devices with a driver that a registry has opened, by their `id`."""


def claim_drivers(devices: Iterable[DeviceInfo], backend: Backend | None = None) -> list[str]:
    """Make this process the owner of the devices' drivers, unless they have one.

    Returns the names of those backends that have a driver.
    """
    names = [re.split("[:+]", x.name)[0] for x in devices if x.kind not in _DRIVERLESS]
    for name in names:
        _owners.setdefault(name, os.getpid())
    if backend and names:
        _owners.setdefault(type(backend), os.getpid())
    return names


def claim_device(device: Device, info: DeviceInfo, backend: Backend) -> None:
    """Claim the driver of a device that was just opened. In a child, closing it does nothing."""
    if claim_drivers([info], backend):
        _opened[id(device)] = device


def refusal(backend: Backend | str) -> str | None:
    """Why this process may not call a backend, or None if it may."""
    key, name = (backend, backend) if isinstance(backend, str) else (type(backend), backend.name)
    if _owners.get(key, os.getpid()) == os.getpid():
        return None
    return (
        f"{name} was in use before this process was forked, and works only in the parent; "
        "use multiprocessing's spawn method"
    )


def _disown_devices() -> None:
    """Let a child leave its `with` blocks without closing what its parent opened."""
    for device in _opened.values():
        vars(device)["close"] = lambda: None


def _renew_property_locks() -> None:
    """Replace the lock that Python 3.11 keeps in each `cached_property`.

    One such lock serves all instances of a class. If another thread was computing the property at
    the fork, as when it reads a model's vocabulary, the child would wait for that thread for ever.
    """
    modules = [x for name, x in list(sys.modules.items()) if x and name.startswith("opdock")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_devices)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
