"""Opens ggml's shared libraries in a folder, and sends their log to Python's."""

import atexit
import ctypes
import logging
import os
import sys
from pathlib import Path

from opdock import UnavailableError
from opdock_ggml.prototypes import LogCallback

_LOGGER = logging.getLogger("opdock_ggml")


class _SymbolInfo(ctypes.Structure):
    """What POSIX's `dladdr` fills in."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def open_libraries(folder: Path) -> list[ctypes.CDLL]:
    """The libraries in which ggml's functions are to be looked up."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises if the name is too long)
        raise UnavailableError("it is not a folder" if os.path.lexists(folder) else "it is absent")
    base, main = _find(folder, "ggml-base"), _find(folder, "ggml")
    try:
        if sys.platform == "win32":
            with os.add_dll_directory(str(folder)):
                return [ctypes.CDLL(str(base)), ctypes.CDLL(str(main))]
        # The loader binds ggml to any library of the same name that the process has already.
        _refuse_another(ctypes.CDLL(None), base)
        _refuse_another(library := _open_with_neighbours(main, base), base)
    except OSError as error:
        raise UnavailableError(f"its ggml does not load: {error}") from None
    return [library]


def _find(folder: Path, name: str) -> Path:
    patterns = f"lib{name}.so", f"lib{name}.so.*", f"lib{name}.dylib", f"lib{name}.*.dylib"
    for pattern in (f"{name}.dll", f"lib{name}.dll") if sys.platform == "win32" else patterns:
        if found := sorted(folder.glob(pattern)):
            return found[0]
    raise UnavailableError(
        f"it has no shared library named {name}; that is usually in a folder named lib or bin"
    )


def _open_with_neighbours(main: Path, base: Path) -> ctypes.CDLL:
    """A build that was moved may not find its own parts, unless those are loaded first."""
    try:
        return ctypes.CDLL(str(main))
    except OSError:
        for part in base, *sorted(main.parent.glob(main.name.replace("ggml", "ggml-*"))):
            ctypes.CDLL(str(part))
        return ctypes.CDLL(str(main))


def _refuse_another(library: ctypes.CDLL, base: Path) -> None:
    """Raise if `library` takes ggml's functions from another folder than that of `base`."""
    info, function = _SymbolInfo(), getattr(library, "ggml_init", None)
    if function and ctypes.CDLL(None).dladdr(function, ctypes.byref(info)):
        used = Path(os.fsdecode(info.file)).resolve()
        if used.parent != base.resolve().parent:
            raise UnavailableError(
                f"this process uses another ggml, {used}, and the two cannot be mixed"
            )


def _log(level: int, text: bytes | None, data: int | None) -> None:
    _LOGGER.debug("%s", (text or b"").decode(errors="replace").rstrip())


_CALLBACK = LogCallback(_log)


def capture_log(library: ctypes.CDLL) -> None:
    """Log what ggml would print. It may print again as the process ends, when Python is gone."""
    library.ggml_log_set(_CALLBACK, None)
    atexit.register(library.ggml_log_set, None, None)
