"""The binary layout of a GGUF header. Nothing is allocated until the file is known to hold it."""

import contextlib
import struct
from collections.abc import Iterator
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from opdock import InputError, Weight
from opdock_llm.files.disk import MAX_RANK, TRUNCATED, DiskFile, StoredType
from opdock_llm.files.gguf_types import stored_type

MAGIC = b"GGUF"
OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
HEAD_BYTES = 1 << 18
"""Enough of a file for its architecture's settings, which precede its vocabulary."""

# Real headers stay under 50 MB. Without a cap, one wrong count in a large file would pass the
# check against its size, and turn gigabytes of weights into Python objects.
MAX_HEADER_BYTES = 256 << 20
MAX_NESTING = 8
MAX_ELEMENTS = 1 << 48

# Value types by their number in the format: `struct` codes, then the two of variable size.
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9


class Header(NamedTuple):
    metadata: dict[str, Any]
    weights: list[Weight]
    end: int
    """The position just past the last tensor and its padding."""


def read_header(file: DiskFile, start: int = 0, *, weights: bool = True) -> Header:
    """Parse the header at `start`. With `weights=False`, stop before its table of tensors."""
    with file.open() as stream:
        stream.seek(start)
        if (magic := stream.read(len(MAGIC))) != MAGIC:
            file.reject_impostor()
            cause = "this is not a GGUF file"
            if magic in OLDER_MAGICS:
                cause += ", but in the GGML format that came before; convert the model again"
            elif file.path.suffix in (".safetensors", ".json"):
                cause += "; for a Hugging Face model, name its folder"
            raise file.error(TRUNCATED if file.size < len(MAGIC) else cause)
        reader = _Reader(file, stream)
        tensor_count, key_count = reader.preamble()
        metadata = dict(reader.metadata(key_count))
        table = reader.tensors(tensor_count if weights else 0, metadata.get("general.architecture"))
        header_end = stream.tell()

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    # The specification asks for a multiple of 8, and llama.cpp for a power of two.
    if type(alignment) is not int or alignment <= 0 or (alignment % 8 and 8 % alignment):
        cause = f"its alignment, {alignment!r:.40}, is neither a multiple of 8 nor a power of two"
        raise file.error(cause)
    data = header_end + (start - header_end) % alignment
    used = 0
    for tensor in sorted(table, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset % alignment:
            raise file.error(f"tensor {tensor.name!r} breaks the alignment of {alignment} bytes")
        if tensor.offset < used:
            raise file.error(f"tensor {tensor.name!r} overlaps another; the file is damaged")
        used = tensor.offset + tensor.nbytes
    if table and data + used > file.size:
        raise file.error(f"it has {file.size:,} bytes of {data + used:,}: {TRUNCATED}")
    stored = [file.weight(t.name, t.stored, t.shape, data + t.offset) for t in table]
    return Header(metadata, stored, data + used + -used % alignment)


def leading_metadata(head: bytes) -> dict[str, Any]:
    """The keys that lie whole within a file's first bytes. There are none if it is not a GGUF."""
    metadata: dict[str, Any] = {}
    stream = BytesIO(head)
    if stream.read(len(MAGIC)) == MAGIC:
        with contextlib.suppress(InputError):
            reader = _Reader(DiskFile(Path(), len(head), modified=0), stream)
            _, key_count = reader.preamble()
            metadata.update(reader.metadata(key_count))
    return metadata


def stored_metadata(file: DiskFile) -> dict[str, bytes]:
    """The type and value of each key of a sound file, as a little-endian one stores them."""
    with file.open() as stream:
        stream.seek(len(MAGIC))
        reader = _Reader(file, stream)
        _, key_count = reader.preamble()
        return dict(reader.stored_key() for _ in range(key_count))


def stored_string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return len(data).to_bytes(8, "little") + data


class _Tensor(NamedTuple):
    offset: int
    nbytes: int
    name: str
    stored: StoredType
    shape: tuple[int, ...]


class _Reader:
    """A cursor that knows how many bytes the header may still take."""

    def __init__(self, file: DiskFile, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self._left = min(file.size - stream.tell(), MAX_HEADER_BYTES)
        self._order = "<"

    def preamble(self) -> tuple[int, int]:
        """Checks the version, and gives the counts of tensors and of keys."""
        raw = self._take(4)
        if raw[:2] == bytes(2):  # Only the byte order of its version marks a big-endian file.
            self._order = ">"
        (version,) = struct.unpack(self._order + "I", raw)
        if version not in VERSIONS:
            advice = "convert the model again" if version == 1 else "it is too new, or damaged"
            raise self._file.error(f"opdock reads GGUF versions 2 and 3, not {version}; {advice}")
        return self._scalar("Q"), self._scalar("Q")

    def metadata(self, count: int) -> Iterator[tuple[str, Any]]:
        self._require(count * 13)  # At least a key's length, a type and one byte each.
        seen = set()
        for _ in range(count):
            if (key := self._name()) in seen:
                raise self._file.error(f"duplicate key {key!r:.80}; the file is damaged")
            seen.add(key)
            yield key, self._values(self._scalar("I"), 1)[0]

    def stored_key(self) -> tuple[str, bytes]:
        name, kind = self._name(), self._scalar("I")
        return name, struct.pack("<I", kind) + self._stored(kind, 1)

    def tensors(self, count: int, architecture: object) -> list[_Tensor]:
        self._require(count * 24)  # At least a name's length, a rank, a type and an offset each.
        return [self._tensor(architecture) for _ in range(count)]

    def _scalar(self, code: str) -> int:
        form = self._order + code
        value: int = struct.unpack(form, self._take(struct.calcsize(form)))[0]
        return value

    def _tensor(self, architecture: object) -> _Tensor:
        name = self._name()
        what = f"tensor {name!r:.80}"
        rank = self._scalar("I")
        if rank > MAX_RANK:
            raise self._file.error(f"{what} has {rank} axes; the file is damaged")
        shape = tuple(reversed([self._scalar("Q") for _ in range(rank)])) or (1,)
        number = self._scalar("I")
        try:
            stored = stored_type(number, self._order, architecture)
        except ValueError as error:
            raise self._file.error(f"{what} has {error}") from None
        if shape[-1] % stored.dtype.block or prod(filter(None, shape)) > MAX_ELEMENTS:
            raise self._file.error(f"{what} of {stored.dtype} cannot have the shape {shape}")
        return _Tensor(self._scalar("Q"), stored.nbytes(prod(shape)), name, stored, shape)

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind in SCALARS:
            dtype = np.dtype(self._order + SCALARS[kind])
            data = self._take(count * dtype.itemsize)
            if dtype.kind == "b" and data.strip(b"\0\1"):
                raise self._file.error("a boolean is neither 0 nor 1; the file is damaged")
            values: list[Any] = np.frombuffer(data, dtype).tolist()
            return values
        if kind != ARRAY:
            raise self._file.error(f"unknown value type {kind}; the file is damaged")
        if depth == MAX_NESTING:
            raise self._file.error("its arrays nest too deeply; the file is damaged")
        self._require(count * 12)
        return [self._values(self._scalar("I"), self._scalar("Q"), depth + 1) for _ in range(count)]

    def _stored(self, kind: int, count: int) -> bytes:
        if kind == STRING:
            return b"".join(map(stored_string, self._strings(count)))
        if kind in SCALARS:
            return np.array(self._values(kind, count), "<" + SCALARS[kind]).tobytes()
        heads = ((self._scalar("I"), self._scalar("Q")) for _ in range(count))
        return b"".join(struct.pack("<IQ", *head) + self._stored(*head) for head in heads)

    def _name(self) -> str:
        (name,) = self._strings(1)
        if isinstance(name, bytes):
            raise self._file.error(f"the name {name!r:.80} is not UTF-8; the file is damaged")
        return name

    def _strings(self, count: int) -> list[str | bytes]:
        """The next strings. One that breaks the format by not being UTF-8 stays bytes."""
        # A vocabulary passes through here 400,000 times, hence locals and no calls to `_take`.
        self._require(count * 8)
        read, to_int, left = self._stream.read, int.from_bytes, self._left
        order: Literal["little", "big"] = "little" if self._order == "<" else "big"
        strings: list[str | bytes] = []
        for _ in range(count):
            length = to_int(read(8), order)
            left -= 8 + length
            if left < 0:
                raise self._overrun()
            data = read(length)
            try:
                strings.append(data.decode())
            except UnicodeDecodeError:
                strings.append(data)
        self._left = left
        return strings

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._left -= size
        data = self._stream.read(size)
        if len(data) < size:
            raise self._file.error(TRUNCATED)
        return data

    def _require(self, size: int) -> None:
        if size > self._left:
            raise self._overrun()

    def _overrun(self) -> InputError:
        too_large = f"its header is over {MAX_HEADER_BYTES >> 20} MiB, or {TRUNCATED}"
        return self._file.error(too_large if self._file.size > MAX_HEADER_BYTES else TRUNCATED)
