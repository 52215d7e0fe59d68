"""Finds the build of `native/` for this processor."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

import opdock_cpu
from opdock import UnavailableError

ISA_VARIABLE = "OPDOCK_CPU_ISA"
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")
"""The instruction sets that the kernels are built for, the fastest first."""


def library() -> Path:
    """The fastest build that this processor runs, unless the environment names another.

    It may also give the path of a build, such as one that is emulated or has a sanitizer.
    """
    usable = instruction_sets()
    isa = os.environ.get(ISA_VARIABLE) or usable[0]
    if (path := Path(isa)).suffix == ".native":
        isa = path.stem.removeprefix("kernels_")
        if isa not in INSTRUCTION_SETS or isa in usable:
            return path
    if isa not in usable:
        raise UnavailableError(
            f"{ISA_VARIABLE} is {isa!r}, but here it can be {' or '.join(usable)}"
        )
    found = _find(isa)
    assert found is not None
    return found


def instruction_sets() -> list[str]:
    """The instruction sets that are built and that this processor has, the fastest first."""
    if (portable := _find("portable")) is None:
        raise UnavailableError(
            "no C compiler was found when opdock was installed, so its kernels were not built; "
            "install gcc or clang, or name one in CC, then install opdock again with pip's "
            "--force-reinstall --no-cache-dir"
        )
    can_run = _can_run(portable)
    return [isa for isa in INSTRUCTION_SETS if _find(isa) and can_run(isa.encode())]


def _find(isa: str) -> Path | None:
    # An editable install keeps the sources and the libraries in different folders.
    paths = (Path(folder, f"kernels_{isa}.native") for folder in opdock_cpu.__path__)
    return next((path for path in paths if path.is_file()), None)


@functools.cache
def _can_run(portable: Path) -> Callable[[bytes], bool]:
    try:
        function = ctypes.CDLL(str(portable)).od_can_run
    except OSError as error:
        raise UnavailableError(f"its kernels do not load: {error}") from None
    function.restype = ctypes.c_bool
    return function
