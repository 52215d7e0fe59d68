"""A shared library as a backend, and as a plugin."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_size_t
from pathlib import Path

from opdock.c_interface import abi, answers
from opdock.c_interface.device import device_class
from opdock.c_interface.library import Library, check_accepted, load
from opdock.interface import INTERFACE, Backend, Device, DeviceInfo, Options

_MOST_THREADS = 2**63 - 1


class LibraryBackend(Backend):
    """Since 1.1. A backend that is a shared library. A subclass gives `name` and `library`.

    The library implements [opdock.h](c-interface.md), and is loaded when it is first needed.
    """

    interface = INTERFACE  # A device has the version of its library.

    @property
    @abstractmethod
    def library(self) -> Path:
        """The library's file."""

    def devices(self) -> Sequence[DeviceInfo]:
        library, infos = self._load(), []
        for index in range(_count(library)):
            library.lock(library.call, "describe", index, struct := abi.DeviceInfo.of())
            infos.append(answers.device_info(self._name(library, index), struct, library.digest))
        return infos

    def open(self, index: int, options: Options) -> Device:
        library = self._load()
        device = device_class(library)(library, self._name(library, index), index)
        check_accepted("open", device.handle.open("open", index, _options(options)))
        return device

    def connect(self, address: str, options: Options) -> Device | None:
        if "connect" not in (library := self._load()).functions:
            return None
        name = f"{self.name}:{address}" if address else self.name
        device = device_class(library)(library, name, None)
        declined = device.handle.open("connect", os.fsencode(address), _options(options))
        return None if declined else device

    def _can_connect(self) -> bool:
        with suppress(Exception):  # Its listing has the error.
            return "connect" in self._load().functions
        return False

    def _load(self) -> Library:
        return load(Path(self.library).resolve())

    def _name(self, library: Library, index: int) -> str:
        return f"{self.name}:{index}" if "device_count" in library.functions else self.name


def _count(library: Library) -> int:
    if "device_count" not in library.functions:
        return 1
    library.lock(library.call, "device_count", count := c_size_t())
    return count.value


def _options(options: Options) -> abi.Options:
    return abi.Options.of(min(options.threads or 0, _MOST_THREADS))
