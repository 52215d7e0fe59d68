"""Libraries that the environment names, as plugins. They need no package."""

import functools
import os
import re
from pathlib import Path

from opdock.c_interface.backend import LibraryBackend
from opdock.errors import InputError
from opdock.hooks import hookimpl
from opdock.interface import Backend

VARIABLE = "OPDOCK_LIBRARIES"


class LibraryPlugin:
    def __init__(self, entry: str) -> None:
        self._entry = entry

    @hookimpl
    def opdock_backends(self) -> list[Backend]:
        if not (found := re.fullmatch(r"([\w-]+)=(.+)", self._entry)):
            raise InputError(
                f"{VARIABLE} must be NAME=PATH, or several with {os.pathsep!r} between them"
            )
        return [_backend_class(found[1], Path(found[2]).expanduser().absolute())()]


@functools.cache
def _backend_class(name: str, library: Path) -> type[LibraryBackend]:
    """A forked child knows its parent's drivers by their class, so each library has just one."""
    members = {"name": name, "library": library, "__module__": __name__}
    return type("NamedLibrary", (LibraryBackend,), members)


def named_libraries() -> dict[str, LibraryPlugin]:
    """A plugin for each entry of the variable, under the entry's own text."""
    entries = filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(os.pathsep)))
    return {entry: LibraryPlugin(entry) for entry in entries}
