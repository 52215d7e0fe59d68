"""The text of a kernel, as a driver's compiler gets it."""

import functools
import re
from dataclasses import dataclass
from importlib import resources

from opdock import DType, dtypes

THREADS = 128
"""The number of threads in a block, unless its kernel uses matrix units and asks for more."""
MOST_THREADS = 256

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_UNPACK = re.compile(r"\bUNPACK(?:_PARTS)?\((\w+)(?:, (FRONT|BACK))?\);")


@dataclass(frozen=True)
class Kernel:
    """One variant of the entry point `name` in `kernels/<name>.c`."""

    name: str
    defines: tuple[tuple[str, int | str], ...] = ()
    resident: int = 2
    """The blocks whose registers should fit one processor together. Only CUDA takes the hint."""
    matrix_units: bool = False
    """Whether `matrix.h` gives it the device's matrix units, so that it needs some."""
    threads: int = THREADS

    def __str__(self) -> str:
        defines = (f"{name}={value}" for name, value in self.defines)
        return " ".join([self.name, *defines, *["MATRIX_UNITS"] * self.matrix_units])

    def macros(self, warp: int) -> list[str]:
        """The lines that come before the prelude."""
        sizes = ("THREADS", self.threads), ("WARP", warp), ("RESIDENT", self.resident)
        defines = *sizes, ("MATRIX_UNITS", int(self.matrix_units)), *self.defines
        return [f"#define {name} {value}" for name, value in defines]

    def source(self, dialect: str, warp: int) -> str:
        """The whole text, after `preludes/<dialect>.h`, with our includes expanded."""
        prelude = _expanded("preludes", f"{dialect}.h", set())
        body = _expanded("kernels", f"{self.name}.c", set())
        return "\n".join([*self.macros(warp), prelude, body])


@functools.cache
def readable_types() -> tuple[DType, ...]:
    """The types that the kernels read: i32, the floats, and those that `blocks.h` unpacks."""
    return dtypes.i32, *dtypes.FLOATS, *block_types()


@functools.cache
def block_types() -> dict[DType, str]:
    """The types that `blocks.h` unpacks. One that can be packed has the side of its `rest`."""
    listed = _UNPACK.findall(_read("kernels", "blocks.h"))
    return {dtypes.named(name): side for name, side in listed}


def _expanded(folder: str, name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    if name == "matrix.h":  # The one prelude that a kernel must ask for.
        folder = "preludes"
    return _INCLUDE.sub(lambda match: _expanded(folder, match[1], seen), _read(folder, name))


def _read(folder: str, name: str) -> str:
    if name == dtypes.HEADER.name:
        return dtypes.HEADER.read_text("utf-8")
    return (resources.files("opdock_simt") / folder / name).read_text("utf-8")
