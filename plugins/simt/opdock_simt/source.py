"""The text of a kernel, as a driver's compiler gets it."""

import functools
import re
from dataclasses import dataclass, replace
from importlib import resources

from opdock import DType, dtypes

THREADS = 128
"""The number of threads in a block, unless its kernel uses matrix units and asks for more."""
MOST_THREADS = 256

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_UNPACK = re.compile(r"\bUNPACK(?:_PARTS)?\((\w+)(?:, (FRONT|BACK))?\);")
_WITH_GRID = re.compile(r"\bREADS_(\w+)")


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
        named = {value for _, value in self.defines}
        grids = [(f"READS_{dtype}", 1) for dtype in grid_types() if f"OD_{dtype}" in named]
        return [f"#define {name} {value}" for name, value in (*defines, *grids)]

    def reading(self, dtype: DType) -> "Kernel":
        """The variant whose `load_piece` reads `dtype`. Only a type with a grid needs its own."""
        if dtype not in grid_types():
            return self
        return replace(self, defines=(*self.defines, ("ROW_TYPE", f"OD_{dtype}")))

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


@functools.cache
def grid_types() -> tuple[DType, ...]:
    """The types that a variant reads only if one of its defines is `OD_<type>`."""
    return tuple(map(dtypes.named, _WITH_GRID.findall(_read("kernels", "blocks.h"))))


def _expanded(folder: str, name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    if name == "matrix.h":  # The one prelude that a kernel must ask for.
        folder = "preludes"
    return _INCLUDE.sub(lambda match: _expanded(folder, match[1], seen), _read(folder, name))


def _read(folder: str, name: str) -> str:
    if name.startswith("opdock_"):
        return dtypes.HEADER.with_name(name).read_text("utf-8")
    return (resources.files("opdock_simt") / folder / name).read_text("utf-8")
