"""The handles that a library gives out. However they are misused, it never sees a closed one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from ctypes import c_void_p
from typing import Literal

from opdock.c_interface.library import Library, ProcessLock
from opdock.errors import DeviceError, OpdockError
from opdock.interface import Declined, Fence

_CLOSERS = {"device": "close", "buffer": "buffer_close", "program": "program_close"}


class Handle:
    """A device, buffer or program. Closing it first closes every handle that depends on it."""

    def __init__(
        self,
        kind: Literal["device", "buffer", "program"],
        library: Library,
        lock: ProcessLock,
        pointers: tuple[c_void_p, ...],
        needs: Iterable[Handle] = (),
        memory: object = None,
    ) -> None:
        self.last_fence: Fence | None = None
        self._kind, self._library, self._lock, self._pointers = kind, library, lock, pointers
        self._memory = memory
        """What the library may point into until this is closed."""
        self._needs, self._dependents = set(needs), set[Handle]()
        self._closed = False
        for handle in self._needs:
            handle._dependents.add(self)

    def ask(self, name: str, *arguments: object) -> Declined | None:
        return self._lock(lambda: self._library.ask(name, *self.pointers, *arguments))

    def call(self, name: str, *arguments: object) -> None:
        self._lock(lambda: self._library.call(name, *self.pointers, *arguments))

    @property
    def pointers(self) -> tuple[c_void_p, ...]:
        """The first arguments of each call about it: its device, and then itself."""
        if self._closed:
            raise DeviceError(f"a {self._kind} was used after it was closed")
        return self._pointers

    def close(self) -> None:
        for handle in list(self._dependents):
            handle.abandon()
        self._lock(self._release)
        for handle in self._needs:
            handle._dependents.discard(self)
        self._memory = None

    def abandon(self) -> None:
        """Close it in place of its owner, who may not have waited for its last run."""
        if self.last_fence and not self._closed:
            with suppress(OpdockError):
                self.last_fence.wait()
        self.close()

    def _release(self) -> None:
        was_closed, self._closed = self._closed, True
        if not was_closed and (close := self._library.functions.get(_CLOSERS[self._kind])):
            close(*self._pointers)


class DeviceHandle(Handle):
    """It also makes the handles of the device's buffers and programs."""

    def __init__(self, library: Library, pointer: c_void_p) -> None:
        super().__init__("device", library, ProcessLock(), (pointer,))
        self._owned: dict[weakref.ref[object], Handle] = {}
        self._unowned: list[weakref.ref[object]] = []

    def adopt(
        self,
        owner: object,
        kind: Literal["buffer", "program"],
        pointer: c_void_p,
        needs: Iterable[Handle] = (),
        memory: object = None,
    ) -> Handle:
        """A handle that `collect` closes once nothing refers to `owner`."""
        pointers = *self.pointers, pointer
        handle = Handle(kind, self._library, self._lock, pointers, [self, *needs], memory)
        # An owner can be garbage collected during any call, so the closing comes later.
        self._owned[weakref.ref(owner, self._unowned.append)] = handle
        return handle

    def collect(self) -> None:
        while self._unowned:
            self._owned.pop(self._unowned.pop()).abandon()
