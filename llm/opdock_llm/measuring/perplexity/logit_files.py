"""llama-perplexity's files of a base model's log-probabilities.

After the header come all tokens, as i32, and then a row for each scored token: a scale and an
offset as f32, and a u16 for each token of the vocabulary, padded to an even count.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from opdock.backend import Array
from opdock_llm.files.disk import TRUNCATED, DiskFile
from opdock_llm.measuring.perplexity.scoring import scored

_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3I")
_ROW = struct.Struct("<2f")
_LEVELS = 65535
RANGE = 16
"""How far below the likeliest token's a stored log-probability reaches."""


def is_logit_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with DiskFile.at(path).open() as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


@dataclass(frozen=True)
class Shape:
    context: int
    vocab_size: int
    chunks: int

    @property
    def row_bytes(self) -> int:
        return _ROW.size + 2 * (self.vocab_size + self.vocab_size % 2)

    @property
    def rows(self) -> int:
        """How many each chunk has."""
        return len(scored(range(self.context)))

    def offset(self, chunk: int) -> int:
        """Where a chunk's rows start."""
        return _HEADER.size + 4 * self.context * self.chunks + chunk * self.rows * self.row_bytes


def stored_header(shape: Shape, chunks: Sequence[Array]) -> bytes:
    counts = _HEADER.pack(_MAGIC, shape.context, shape.vocab_size, shape.chunks)
    return counts + np.array(chunks, "<i4").tobytes()


def stored_row(log_probabilities: Array) -> bytes:
    highest = log_probabilities.max()
    lowest = max(log_probabilities.min(), highest - RANGE)
    scale = (highest - lowest) / _LEVELS
    levels = np.rint(np.maximum(log_probabilities - lowest, 0) / (scale or 1))
    levels = levels.clip(0, _LEVELS).astype("<u2")
    return _ROW.pack(scale, lowest) + bytes(levels.tobytes()) + bytes(len(levels) % 2 * 2)


@dataclass(frozen=True)
class LogitFile:
    file: DiskFile
    shape: Shape

    @classmethod
    def at(cls, path: Path) -> Self:
        file = DiskFile.at(path)
        with file.open() as stream:
            _, *counts = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        shape = Shape(*counts)
        if not (shape.rows and shape.chunks) or file.size != shape.offset(shape.chunks):
            raise file.error(TRUNCATED.replace("its download", "its writing"))
        return cls(file, shape)

    def tokens(self, chunk: int) -> list[int]:
        size = 4 * self.shape.context
        with self.file.open() as stream:
            stream.seek(_HEADER.size + chunk * size)
            tokens: list[int] = np.frombuffer(stream.read(size), "<u4").tolist()
        return tokens

    def predictions(self, chunk: int) -> Iterator[Array]:
        with self.file.open() as stream:
            stream.seek(self.shape.offset(chunk))
            for _ in range(self.shape.rows):
                row = stream.read(self.shape.row_bytes)
                scale, lowest = np.frombuffer(row, "<f4", 2)
                if not np.isfinite(scale + lowest):
                    raise self.file.error("it has a NaN or an infinity; the file is damaged")
                yield np.frombuffer(row, "<u2", self.shape.vocab_size, _ROW.size) * scale + lowest
