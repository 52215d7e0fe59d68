"""The C of `cpu`, for the instruction set in use."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from opdock import dtypes, installed
from opdock.backend import Device
from opdock_cpu import native

from . import toolchain
from .targets import Opener, Target, assembly

_PLUGIN = toolchain.ROOT / "plugins" / "cpu"
_HOST_SIDE = "device.c", "encoding.c", "processor.c"
"""They choose, plan and encode, as Python does for the GPU kernels."""
_THREADS = 2
"""The same on every machine, since the way in which work is shared out depends on it."""
# OD_FOR_TESTS turns off forced inlining and unrolling, which make a build many times slower.
_FLAGS = "-std=gnu11 -O2 -w -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno"
_AVX2 = "-DOD_AVX2 -mavx2 -mfma -mf16c"
_ISA_FLAGS = {
    "avx512": f"{_AVX2} -DOD_AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni",
    "avx2": _AVX2,
    "neon": "-DOD_NEON -march=armv8.2-a+dotprod",
    "portable": "",
}


class Cpu(Target):
    name, timeout, host_code = "cpu", 10.0, _PLUGIN / "opdock_cpu"
    coverage_flags = ("-O1", "-fprofile-update=atomic")

    def __init__(self) -> None:
        self._isa = native.library().stem.removeprefix("kernels_")
        if self._isa not in _ISA_FLAGS:
            raise toolchain.ToolError(f"{native.ISA_VARIABLE} must name an instruction set")
        sources = toolchain.read(*(_PLUGIN / "native").glob("*.[ch]"))
        self.units = [name for name in sources if name.endswith(".c")]
        host_side = {name: sources.pop(name) for name in _HOST_SIDE}
        self.sources = sources
        self.support = host_side | toolchain.read(
            *dtypes.HEADER.parent.glob("*.h"), toolchain.PRELUDE
        )
        flags = f"{_FLAGS} -DOD_FOR_TESTS {_ISA_FLAGS[self._isa]}".split()
        self.command = "gcc", *flags, "-include", toolchain.PRELUDE.name
        self.setting = f"{self._isa}, {_THREADS} threads"

    def opener(self, folder: Path, units: Collection[str], original: Path, *flags: str) -> Opener:
        objects = []
        for unit in self.units:
            code = assembly(self.command, folder if unit in units else original, unit)
            objects.append(toolchain.make(code.with_suffix(".o"), "gcc", "-c", code))
        library = folder / f"kernels_{self._isa}.native"
        toolchain.make(library, "gcc", "-shared", "-pthread", *flags, *objects, "-lm")
        return partial(_open, library)

    def environment(self) -> AbstractContextManager[object]:
        return nullcontext()


def _open(library: Path) -> Device:
    os.environ[native.ISA_VARIABLE] = str(library)
    return installed().open("cpu", threads=_THREADS, vet=False)
