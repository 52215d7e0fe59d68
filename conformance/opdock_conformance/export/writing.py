"""Puts exported calls in a folder, under names that replace no other file."""

import hashlib
import os
import re
from pathlib import Path

from opdock import InputError
from opdock_conformance import destinations
from opdock_conformance.export.sources import Source

_LONGEST_STEM = 80


def write(source: Source, data: bytes, folder: Path) -> Path:
    """Write a call's file, unless it is there already. Its name ends with a hash of its bytes."""
    stem = re.sub(r"\W+", "-", source.subject, flags=re.ASCII)[:_LONGEST_STEM]
    path = folder / f"{stem}-{source.number:04}-{hashlib.sha256(data).hexdigest()[:8]}.npz"
    try:
        if not os.path.lexists(path):
            destinations.write(path, data)
        elif not path.is_file() or path.read_bytes() != data:
            raise InputError(f"cannot write {path}: a different file has that name; move it away")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path
