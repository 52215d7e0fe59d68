"""What is mutated: sources, the units that they compile to, and a device that runs a build."""

import ctypes
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from opdock.backend import Device

from . import toolchain
from .mutants import Sources

Opener = Callable[[], Device]


class Target(ABC):
    name: str
    timeout: float
    """The seconds after which a case is a hang."""
    sources: Sources
    """The files to mutate."""
    support: Sources
    """The other files of a build."""
    units: Sequence[str]
    """The files that are compiled on their own."""
    command: Sequence[str]
    """The compiler and its flags, for a unit."""
    coverage_flags: Sequence[str] = ()
    host_code: Path
    """The Python that decides what the kernels are given."""
    setting: str
    """What else its results depend on, for the report."""

    def copy(self, sources: Sources, folder: Path) -> Path:
        return toolchain.write({**self.support, **sources}, folder)

    @abstractmethod
    def opener(self, folder: Path, units: Collection[str], original: Path, *flags: str) -> Opener:
        """What opens a device with `units` from `folder`, and the others from `original`.

        It can be pickled. `flags` are for the linker.
        """

    @abstractmethod
    def environment(self) -> AbstractContextManager[object]:
        """Within it, a new process can open the device."""


def assembly(command: Sequence[str], folder: Path, unit: str) -> Path:
    """Compile a unit. The result names no folder, so equal code gives equal bytes."""
    return toolchain.make((folder / unit).with_suffix(".s"), *command, "-S", unit)


_MAPPINGS: list[mmap.mmap] = []


def open_probed(opener: Opener, library: Path, hits: Path) -> Device:
    """Open a build with probes, once its `probe_hits` points into the file `hits`."""
    with hits.open("r+b") as file:
        _MAPPINGS.append(mmap.mmap(file.fileno(), 0))
    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library), os.RTLD_GLOBAL), "probe_hits")
    pointer.value = ctypes.addressof(ctypes.c_char.from_buffer(_MAPPINGS[-1]))
    return opener()
