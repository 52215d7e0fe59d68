"""Finds the kernel library for this processor, and mirrors the structures of `native/task.h`."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any, TypeAlias

import opdock_cpu
from opdock import UnavailableError

ISA_VARIABLE = "OPDOCK_CPU_ISA"
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")
"""The instruction sets that the kernels are built for, the fastest first."""


class View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", c_int64 * 4),
        ("stride", c_int64 * 4),
        ("type", c_int32),
        ("packed", c_int32),
    )


class Table(ctypes.Structure):
    _fields_ = (("segments", POINTER(View)), ("count", c_int64))


class Task(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("tables", Table * 2),
        ("inputs", View * 6),
        ("outputs", View * 2),
        ("scratch", c_void_p),
        ("prepared", c_void_p),
        ("scratch_bytes", c_int64),
        ("prepared_bytes", c_int64),
        ("chunks", c_int64),
        ("rounds", c_int64),
        ("round", c_int32),
        ("threads", c_int32),
        ("barrier", c_int32),
        ("kind", c_int32),
        ("page_size", c_int32),
        ("eps", c_float),
        ("scale", c_float),
        ("softcap", c_float),
    )


Tasks: TypeAlias = "ctypes.Array[Task]"


class Library:
    """One build of the kernels. ctypes releases the GIL for each call."""

    def __init__(self, isa: str, path: Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"its kernels do not load: {error}") from None

        stale = f"{path} is from another version of opdock; install it again"

        def bind(name: str, result: Any, *arguments: Any) -> Any:
            if not hasattr(library, name):
                raise UnavailableError(stale)
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))

        if bind("od_task_size", c_int64)() != ctypes.sizeof(Task):
            raise UnavailableError(stale)
        self.isa = isa
        self.can_run = bind("od_can_run", c_bool, c_char_p)
        self.prepare = bind("od_prepare", None, POINTER(Task))
        self.packed_bytes = bind("od_packed_bytes", c_int64, c_int32, c_int64, c_int64)
        self.open_pool = bind("od_pool_open", c_void_p, c_int32)
        self.close_pool = bind("od_pool_close", None, c_void_p)
        self.run = bind("od_run", None, c_void_p, POINTER(Task), c_int64)
        self.run_timed = bind(
            "od_run_timed",
            None,
            c_void_p,
            POINTER(Task),
            POINTER(c_int64),
            c_int64,
            POINTER(c_double),
        )
        constant = bind("od_constant", c_int32, c_char_p)
        kernel = bind("od_find_kernel", c_void_p, c_char_p)
        self.constant = functools.cache(lambda name: constant(name.encode()))
        self.kernel = functools.cache(lambda name: kernel(name.encode()))


def load() -> Library:
    """The fastest build that this processor runs, unless the environment names another.

    It may also give the path of a build, such as one that is emulated or has a sanitizer.
    """
    usable = instruction_sets()
    isa = os.environ.get(ISA_VARIABLE) or usable[0]
    if (path := Path(isa)).suffix == ".native":
        isa = path.stem.removeprefix("kernels_")
        if isa not in INSTRUCTION_SETS or isa in usable:
            return Library(isa, path.absolute())
    if isa not in usable:
        raise UnavailableError(
            f"{ISA_VARIABLE} is {isa!r}, but here it can be {' or '.join(usable)}"
        )
    return _library(isa)


def instruction_sets() -> list[str]:
    """The instruction sets that are built and that this processor has, the fastest first."""
    if _find("portable") is None:
        raise UnavailableError(
            "no C compiler was found when opdock was installed, so its kernels were not built; "
            "install gcc or clang, or name one in CC, then install opdock again with pip's "
            "--force-reinstall --no-cache-dir"
        )
    can_run = _library("portable").can_run
    return [isa for isa in INSTRUCTION_SETS if _find(isa) and can_run(isa.encode())]


def _find(isa: str) -> Path | None:
    # An editable install keeps the sources and the libraries in different folders.
    paths = (Path(folder, f"kernels_{isa}.native") for folder in opdock_cpu.__path__)
    return next((path for path in paths if path.is_file()), None)


@functools.cache
def _library(isa: str) -> Library:
    path = _find(isa)
    assert path is not None
    return Library(isa, path)
