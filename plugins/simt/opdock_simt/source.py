"""The text of a kernel, as a driver's compiler gets it."""

import re
from dataclasses import dataclass
from importlib import resources

THREADS = 128
"""In every block of every kernel."""

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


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
        """All of it, behind `preludes/<dialect>.h`, with no include of ours left."""
        defines = (("THREADS", THREADS), ("WARP", warp), ("RESIDENT", self.resident), *self.defines)
        lines = [f"#define {name} {value}" for name, value in defines]
        prelude = _expanded("preludes", f"{dialect}.h", set())
        return "\n".join([*lines, prelude, _expanded("kernels", f"{self.name}.c", set())])


def _expanded(folder: str, name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = (resources.files("opdock_simt") / folder / name).read_text("utf-8")
    return _INCLUDE.sub(lambda match: _expanded(folder, match[1], seen), text)
