"""Reading from disk, for every format. Whatever goes wrong is an `InputError` naming the file."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Self

import numpy as np

from opdock import DType, InputError, Weight
from opdock.dtypes import Bytes

MAX_RANK = 4
MAX_TEXT = 256 << 20
TRUNCATED = "the file is cut short or damaged; was its download interrupted?"


@dataclass(frozen=True)
class StoredType:
    """How a file holds a tensor's elements."""

    dtype: DType
    block_bytes: int
    """What a block of `dtype` takes in the file."""
    convert: Callable[[Bytes], Bytes] | None = None
    """From the file's bytes to those of `dtype`. It may work in place."""

    def nbytes(self, elements: int) -> int:
        return elements // self.dtype.block * self.block_bytes


@dataclass(frozen=True)
class DiskFile:
    """A file as it was when first seen. It holds no descriptor, so there is nothing to close."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> Self:
        with _os_errors(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise InputError(f"{path}: this is {kind}, not a file")
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}")

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """The file's bytes. Leaving the block checks that they were still the original's."""
        with _os_errors(self.path), self.path.open("rb") as stream:
            yield stream
            status = os.fstat(stream.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self.error("the file has changed since it was opened")

    def reject_impostor(self) -> None:
        """Raise if this is one of the things that a failed download leaves in a file's place."""
        with self.open() as stream:
            head = stream.read(256).lower()
        if not head:
            raise self.error("the file is empty; did its download fail?")
        if head.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<!doctype", b"<html", b"<?xml")):
            raise self.error("this is a web page; download the file that the page links to")

    def read_text(self) -> str:
        if self.size > MAX_TEXT:
            raise self.error(f"a text file may have at most {MAX_TEXT >> 20} MiB")
        if self.size:
            self.reject_impostor()
        with self.open() as stream:
            data = stream.read()
        try:
            # Editors on Windows add a byte order mark, and PowerShell writes UTF-16.
            return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(f"this is not Unicode text: {error}") from None

    def weight(self, name: str, stored: StoredType, shape: tuple[int, ...], offset: int) -> Weight:
        """The tensor stored at `offset`, read whenever its rows are asked for."""
        row = prod(shape[1:])

        # Not mmap: mapped pages count as resident, and a file that shrinks raises SIGBUS.
        def source(start: int, stop: int) -> Bytes:
            data = np.empty(stored.nbytes((stop - start) * row), np.uint8)
            with self.open() as stream:
                stream.seek(offset + stored.nbytes(start * row))
                count = stream.readinto(data.data)
            try:
                return stored.convert(data[:count]) if stored.convert else data[:count]
            except ValueError as error:
                raise self.error(f"tensor {name!r} {error}") from None

        return Weight(name, stored.dtype, shape, source)


@contextmanager
def _os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
