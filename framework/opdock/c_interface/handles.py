"""The handles that a library gives out. However they are misused, it never sees a closed one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from ctypes import c_void_p
from typing import Literal

from opdock.c_interface.abi import Status
from opdock.c_interface.library import Library, ProcessLock
from opdock.errors import DeviceError
from opdock.interface import Declined

FOREVER = -1

_CLOSERS = {"device": "close", "buffer": "buffer_close", "program": "program_close"}


class Handle:
    """A device, buffer or program. Closing it first closes every handle that depends on it.

    It has its owner before it is opened, so that an interrupt cannot lose what the library made.
    """

    def __init__(
        self,
        kind: Literal["device", "buffer", "program"],
        library: Library,
        device: Handle | None = None,
        needs: Iterable[Handle] = (),
        memory: object = None,
    ) -> None:
        """The library may point into `memory` until this is closed."""
        self.last_fence: int | None = None
        self._kind, self._library, self._device, self._memory = kind, library, device, memory
        self._lock: ProcessLock = device._lock if device else ProcessLock()
        self._pointers: tuple[c_void_p, ...] = (*(device.pointers if device else ()), c_void_p())
        self._opening: list[int] = []
        """The status of the call that opened it, until it is closed."""
        self._needs, self._dependents = {*needs, *filter(None, [device])}, set[Handle]()
        for handle in self._needs:
            handle._dependents.add(self)

    @property
    def pointers(self) -> tuple[c_void_p, ...]:
        """The first arguments of each call about it: its device, and then itself."""
        self.check_open()
        return self._pointers

    def check_open(self) -> None:
        if self._opening != [Status.OK]:
            raise DeviceError(f"a {self._kind} was used after it was closed")

    def open(self, name: str, *arguments: object) -> Declined | None:
        """Call the function that makes it."""

        def make() -> Declined | None:
            device, new = self._device.pointers if self._device else (), self._pointers[-1]
            return self._library.ask(name, *device, *arguments, new, log=self._opening)

        return (self._lock if self._device else self._library.lock)(make)

    def ask(self, name: str, *arguments: object) -> Declined | None:
        return self._lock(lambda: self._library.ask(name, *self.pointers, *arguments))

    def call(self, name: str, *arguments: object) -> None:
        self._lock(lambda: self._library.call(name, *self.pointers, *arguments))

    def close(self) -> None:
        for handle in list(self._dependents):
            handle.abandon()
        self._lock(self._release)
        for handle in self._needs:
            handle._dependents.discard(self)
        self._memory = self.last_fence = None

    def abandon(self) -> None:
        """Close it in place of its owner, who may not have waited for its last run."""
        if self._device and self.last_fence is not None:
            with suppress(DeviceError):
                self._device.call("wait", self.last_fence, FOREVER)
        self.close()

    def _release(self) -> None:
        opening, self._opening = self._opening, []
        if opening == [Status.OK] and (close := self._library.functions.get(_CLOSERS[self._kind])):
            close(*self._pointers)


class DeviceHandle(Handle):
    """It also makes the handles of the device's buffers and programs."""

    def __init__(self, library: Library) -> None:
        super().__init__("device", library)
        self._owned: dict[weakref.ref[object], Handle] = {}
        self._unowned: list[weakref.ref[object]] = []

    def child(
        self,
        owner: object,
        kind: Literal["buffer", "program"],
        needs: Iterable[Handle] = (),
        memory: object = None,
    ) -> Handle:
        """A handle, yet to be opened, that `collect` closes once nothing refers to `owner`."""
        handle = Handle(kind, self._library, self, needs, memory)
        # An owner can be garbage collected during any call, so the closing comes later.
        self._owned[weakref.ref(owner, self._unowned.append)] = handle
        return handle

    def collect(self) -> None:
        while self._unowned:
            self._owned.pop(self._unowned.pop()).abandon()
