"""Keeps a device's compiled programs on disk, so that a later process need not compile them."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distribution, packages_distributions, version

from opdock.dataflow import Dataflow
from opdock.disk_cache import LARGEST_ENTRY, DiskCache
from opdock.errors import DeviceError
from opdock.fingerprint import fingerprint, has_files
from opdock.interface import Device, Program
from opdock.units import format_bytes


class StoredPrograms:
    def __init__(self, device: Device) -> None:
        self._device, self._cache, info = device, DiskCache("programs"), device.info
        code = _code(type(device).__module__), type(device).__qualname__
        self._maker = repr((code, info.description, info.driver, info.features))

    @staticmethod
    def suit(device: Device) -> bool:
        """Whether it can load programs, and a change to its code would be seen."""
        loads = device.interface >= (1, 1) and type(device).deserialize is not Device.deserialize
        return loads and _code(type(device).__module__) is not None

    def compile(self, steps: Dataflow) -> Program:
        key = "\n".join([self._maker, *_description(steps)])
        if (data := self._cache.load(key)) is not None:
            with suppress(DeviceError):  # The device may refuse what it wrote.
                return self._device.deserialize(steps, data)
        program = self._device.compile(steps)
        with suppress(DeviceError):
            if (data := program.serialize()) is None:
                return program
            if len(data) > LARGEST_ENTRY:
                name, most = self._device.info.name, format_bytes(LARGEST_ENTRY)
                warnings.warn(
                    f"a program of {name} is over {most}, so it is not stored", stacklevel=1
                )
            self._cache.store(key, data)
        return program


@functools.cache
def _code(module: str) -> tuple[str, str] | None:
    """It is read once, since a process goes on running the code that it has imported."""
    if not has_files(module):
        return None
    names = packages_distributions().get(module.partition(".")[0], ())
    return version("opdock"), fingerprint(module, next(map(distribution, names), None))


def _description(steps: Dataflow) -> Iterator[str]:
    """All that a program may depend on. Buffers and values go by the order of their first use."""
    numbers = {value: number for number, value in enumerate(steps.values)}
    buffers: dict[int, int] = {}
    for value in numbers:
        whole, flags = value.whole, (value.live_in, value.live_out, value.constant)
        buffer = buffers.setdefault(id(whole.buffer), len(buffers))
        yield repr((buffer, whole.offset, whole.dtype, whole.shape, whole.packing, flags))
    for step in steps:
        views = [(numbers[steps.value(x)], x.offset, x.shape, x.strides) for x in step.views]
        counts = [*map(len, step.tables)], len(step.inputs), len(step.outputs)
        yield repr((step.op.name, sorted(step.attrs.items()), step.group, counts, views))
