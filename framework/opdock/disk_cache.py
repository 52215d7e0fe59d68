"""Compiled code that a backend keeps between processes."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from opdock import home

_DIGEST_BYTES = hashlib.sha256().digest_size
LARGEST_ENTRY, _FOLDER_BYTES = 64 << 20, 1 << 30
_FILE_BYTES = 4096
"""The least that a file takes on disk."""


class DiskCache:
    """Entries of up to 64 MiB in `folder`, under `$OPDOCK_HOME` or else the user's cache folder.

    Those that were used longest ago make way once the folder holds about 1 GiB.

    A key is any text, and must stand for all that its entry depends on. An entry that is damaged
    or cannot be written is just missing, so a driver is never handed bytes that would crash it.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def load(self, key: str) -> bytes | None:
        """The entry, if there is a sound one."""
        try:
            with self._path(key).open("rb") as file:
                digest, data = file.read(_DIGEST_BYTES), file.read(LARGEST_ENTRY)
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self._path(key))
        return data if hashlib.sha256(data).digest() == digest else None

    def store(self, key: str, data: bytes) -> None:
        """Replace the entry atomically, so that other processes may use the cache too."""
        if len(data) <= LARGEST_ENTRY:
            with suppress(OSError):
                home.write(path := self._path(key), hashlib.sha256(data).digest() + data)
                # Listing the folder is slow, so the name draws a lot that wins about once for each
                # `LARGEST_ENTRY` bytes that are stored.
                if int(path.name, 16) % LARGEST_ENTRY < max(len(data), _FILE_BYTES):
                    _trim(path.parent)

    def _path(self, key: str) -> Path:
        return home.cache_folder() / self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def _trim(folder: Path) -> None:
    entries = {path: path.stat() for path in folder.iterdir() if path.is_file()}
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if (total := total + max(entries[path].st_size, _FILE_BYTES)) > _FOLDER_BYTES:
            path.unlink(missing_ok=True)
