"""Loads the stand-in libraries into each Python that `run.py` starts, and into their children.

CuPy's CUDA builds link the CUDA runtime statically, so no search path can replace it. Instead each
of its entry points is made to jump to the stand-in, in this process's memory. No file changes.
"""

import ctypes
import json
import mmap
import os
import struct
from pathlib import Path

_FOLDER = Path(os.environ["STANDIN_LIBRARIES"])
_STANDIN = ctypes.CDLL(str(_FOLDER / "libstandin.so"), ctypes.RTLD_GLOBAL)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_size_t.from_buffer(library[name]).value


def _redirect(module: str, offsets: dict[str, int]) -> None:
    base = _address(ctypes.CDLL(module), "PyInit_runtime") - offsets.pop("PyInit_runtime")
    start = (base + min(offsets.values())) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = ctypes.c_size_t(start), ctypes.c_size_t(base + max(offsets.values()) + 16 - start)
    protect = ctypes.CDLL(None).mprotect
    if protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(f"cannot redirect the CUDA runtime in {module}")
    for name, offset in offsets.items():
        # `jmp [rip]`, and the address that it reads.
        jump = b"\xff\x25\0\0\0\0" + struct.pack("<Q", _address(_STANDIN, name))
        ctypes.memmove(base + offset, jump, len(jump))
    protect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)


for _module, _offsets in json.loads((_FOLDER / "static.json").read_text()).items():
    _redirect(_module, _offsets)
