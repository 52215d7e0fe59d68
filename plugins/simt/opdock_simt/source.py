"""The text of a kernel, as a driver's compiler gets it."""

import functools
import re
from dataclasses import dataclass
from importlib import resources

from opdock import DType, dtypes

THREADS = 128
"""The number of threads in every block of every kernel."""

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_UNPACK = re.compile(r"\bUNPACK(?:_PARTS)?\((\w+)(?:, (FRONT|BACK))?\);")


@dataclass(frozen=True)
class Kernel:
    """One variant of the entry point `name` in `kernels/<name>.c`."""

    name: str
    defines: tuple[tuple[str, int | str], ...] = ()
    resident: int = 2
    """The blocks whose registers should fit one processor together. Only CUDA takes the hint."""

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.defines)])

    def source(self, dialect: str, warp: int) -> str:
        """The whole text, after `preludes/<dialect>.h`, with our includes expanded."""
        defines = (("THREADS", THREADS), ("WARP", warp), ("RESIDENT", self.resident), *self.defines)
        lines = [f"#define {name} {value}" for name, value in defines]
        prelude = _expanded("preludes", f"{dialect}.h", set())
        return "\n".join([*lines, prelude, _expanded("kernels", f"{self.name}.c", set())])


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
    return _INCLUDE.sub(lambda match: _expanded(folder, match[1], seen), _read(folder, name))


def _read(folder: str, name: str) -> str:
    if name == dtypes.HEADER.name:
        return dtypes.HEADER.read_text("utf-8")
    return (resources.files("opdock_simt") / folder / name).read_text("utf-8")
