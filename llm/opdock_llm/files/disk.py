"""Reading from disk, for every format. Whatever goes wrong is an `InputError` naming the file."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader, BytesIO, TextIOWrapper
from math import prod
from pathlib import Path
from typing import Self

import numpy as np

from opdock import DType, InputError, Weight
from opdock.dtypes import Bytes
from opdock_llm.files.finite import is_finite

MAX_RANK = 4
MAX_TEXT = 256 << 20
TRUNCATED = "the file is cut short or damaged; was its download interrupted?"

_CHANGED = "the file has changed since it was opened"
_WEB_PAGE = re.compile(rb"[^!-~]*<(!doctype|html|\?xml)", re.IGNORECASE)
_HEAD_BYTES = 256
_CHUNK_BYTES = 1 << 21
"""How much of a weight is read at a time, so that it is checked while it is in the CPU's cache."""
_MAY_BE_INFINITE = (".input_min", ".input_max", ".output_min", ".output_max", ".A_log")
"""Tensors that may be infinite: a clamp's bounds, and a logarithm. Their layers check them."""


@dataclass(frozen=True)
class StoredType:
    """How a file holds a tensor's elements."""

    dtype: DType
    block_bytes: int
    """The size in the file of one block of `dtype`."""
    convert: Callable[[Bytes], Bytes] | None = None
    """Converts the file's bytes to those of `dtype`, perhaps in place."""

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
            raise self.error(_CHANGED)

    def reject_impostor(self) -> None:
        """Raise if this is one of the things that a failed download leaves in a file's place."""
        with self.open() as stream:
            head = stream.read(_HEAD_BYTES)
        if not head:
            raise self.error("the file is empty; did its download fail?")
        self._reject_by_head(head)

    def read_text(self) -> str:
        """The file's text, with every kind of line end as a newline."""
        if self.size > MAX_TEXT:
            raise self.error(f"a text file may have at most {MAX_TEXT >> 20} MiB")
        with self.open() as stream:
            data = stream.read()
        try:
            text = TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()
        except UnicodeError as error:
            raise self.error(
                f"this is not Unicode text; save it as UTF-8, UTF-16 or UTF-32 ({error})"
            ) from None
        self._reject_by_head(text[:_HEAD_BYTES].encode())
        return text

    def weight(self, name: str, stored: StoredType, shape: tuple[int, ...], offset: int) -> Weight:
        """The tensor stored at `offset`, read and checked whenever its rows are asked for."""
        dtype, row = stored.dtype, prod(shape[1:])
        step = _CHUNK_BYTES - _CHUNK_BYTES % dtype.block_bytes

        def fill(chunk: Bytes, stream: BufferedReader) -> None:
            size = chunk.size // dtype.block_bytes * stored.block_bytes
            raw = np.empty(size, np.uint8) if stored.convert else chunk
            if stream.readinto(raw.data) < size:
                raise self.error(_CHANGED)
            if stored.convert:
                try:
                    chunk[:] = stored.convert(raw)
                except ValueError as error:
                    raise self.error(f"tensor {name!r} {error}") from None
            if not (is_finite(dtype, chunk) or name.endswith(_MAY_BE_INFINITE)):
                raise self.error(
                    f"tensor {name!r} has a NaN or an infinity; the file is damaged, "
                    "or was converted badly"
                )

        # Not mmap: mapped pages count as resident, and a file that shrinks raises SIGBUS.
        def source(start: int, stop: int) -> Bytes:
            data = np.empty(dtype.nbytes((stop - start) * row), np.uint8)
            with self.open() as stream:
                stream.seek(offset + stored.nbytes(start * row))
                for at in range(0, data.size, step):
                    fill(data[at : at + step], stream)
            return data

        return Weight(name, dtype, shape, source)

    def _reject_by_head(self, head: bytes) -> None:
        if head.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
        if _WEB_PAGE.match(head):
            raise self.error("this is a web page; download the file that the page links to")


@contextmanager
def _os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
