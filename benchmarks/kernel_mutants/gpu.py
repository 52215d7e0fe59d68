"""The shared GPU kernels, behind the CUDA emulator, where a missing barrier changes results."""

import functools
import json
import os
import re
import runpy
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from opdock import dtypes, installed
from opdock.backend import Device
from opdock_simt import planning
from opdock_simt.source import Kernel

from . import toolchain
from .targets import Opener, Target, assembly

_PACKAGE = toolchain.ROOT / "plugins" / "simt" / "opdock_simt"
_EMULATOR = _PACKAGE.with_name("emulator")
_ARCHITECTURE, _WARP = 90, 32
_MEMORY_MIB = 17 << 10
"""Enough for the suite's farthest offsets. Only the pages that are touched take any."""


class Gpu(Target):
    name, timeout, host_code = "gpu", 30.0, _PACKAGE

    def __init__(self) -> None:
        compiler = runpy.run_path(str(_EMULATOR / "compiler.py"))
        used = {f"{kernel.name}.c" for kernel in planning.KERNELS}
        files = toolchain.read(*(_PACKAGE / "kernels").glob("*.[ch]"))
        # `Kernel.source` includes a header once. At the end, the pragma moves no line.
        self.sources = {
            name: text if name in used else f"{text}#pragma once\n"
            for name, text in files.items()
            if name in used or name.endswith(".h")
        }
        support = toolchain.read(
            *(_PACKAGE / "preludes").glob("cuda*.h"),
            *(_PACKAGE / "preludes").glob("matrix*.h"),
            *_EMULATOR.glob("*.h"),
            toolchain.PRELUDE,
            *dtypes.HEADER.parent.glob("opdock_*.h"),
        )
        support = {name: compiler["without_ptx"](text) for name, text in support.items()}
        units = {_unit(kernel): _unit_text(kernel) for kernel in planning.KERNELS}
        self.support, self.units = support | units, list(units)
        self.command = (
            *("g++", *compiler["FLAGS"], "-ftree-vrp", "-include", toolchain.PRELUDE.name),
            *(f"-DEMULATED_WARP={_WARP}", f"-D__CUDA_ARCH__={_ARCHITECTURE}0"),
            "-D__global__=inline __attribute__((always_inline))",
        )
        self.setting = f"emulated sm_{_ARCHITECTURE}"

    def opener(self, folder: Path, units: Collection[str], original: Path, *flags: str) -> Opener:
        folders = {unit: folder if unit in units else original for unit in self.units}
        return partial(_open, self.command, folders, flags or ("-nostdlib",))

    @contextmanager
    def environment(self) -> Iterator[None]:
        variables = _emulator_variables()
        # A device's process is given this one's `sys.path` in place of the variable.
        path = [*variables["PYTHONPATH"].split(os.pathsep), *sys.path]
        with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", path):
            yield


def _unit(kernel: Kernel) -> str:
    return re.sub(r"\W", "_", str(kernel)) + ".cpp"


def _unit_text(kernel: Kernel) -> str:
    """What `Kernel.source` gives, but with its includes left in, so that lines keep their files."""
    return "\n".join(
        [
            '#include "builtins.h"',
            *kernel.macros(_WARP),
            '#include "cuda.h"',
            f'#include "{kernel.name}.c"',
            f"EXPORT_KERNEL({kernel.name})\n",
        ]
    )


@functools.cache
def _emulator_variables() -> dict[str, str]:
    tools = Path(os.environ.get("OPDOCK_GPU_TOOLS", toolchain.ROOT / "build" / "gpu-tools"))
    if not (cupy := tools / "cupy-cuda13").is_dir():
        raise toolchain.ToolError(f"{cupy} is missing; `. .ci/tools.sh` installs it")
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    options = "--cupy", cupy, "--target", f"sm_{_ARCHITECTURE}", "--memory", _MEMORY_MIB
    command = sys.executable, _EMULATOR / "run.py", *options, "--", sys.executable, "-IS", "-c"
    return dict(json.loads(toolchain.run(*command, show)))


def _open(command: Sequence[str], folders: dict[str, Path], flags: Sequence[str]) -> Device:
    """Open the emulated GPU. Each variant of a kernel is compiled when a case first needs it."""
    from opdock_simt.on_cupy import compiler

    def image(kernel: Kernel, target: object) -> bytes:
        code = assembly(command, folders[_unit(kernel)], _unit(kernel))
        library = toolchain.make(code.with_suffix(".so"), "gcc", "-shared", code, *flags)
        return bytes(library) + b"\0"

    mock.patch.object(compiler, "image", image).start()
    return installed().open("cuda", vet=False)
