"""A model in GGUF form: one file, or several numbered shards."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opdock import InputError, Weight
from opdock_llm.files.disk import DiskFile
from opdock_llm.files.gguf_header import MAGIC, Header, read_header

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Mapping[str, Any] = field(repr=False)
    """Plain Python values. Arrays are lists, and a string that is not UTF-8 is bytes."""
    weights: Mapping[str, Weight] = field(repr=False)
    """Shapes are in NumPy's order, the reverse of the file's."""


def read_gguf(path: str | os.PathLike[str], *, weights: bool = True) -> GgufFile:
    """Read a GGUF model's header. Any one shard of a split model stands for all of them."""
    path = Path(path)
    header = read_header(DiskFile.at(path), weights=weights)
    if _split_key(path, header, "no"):
        path = _sibling(path, header, 0)  # Only the first shard has the model's metadata.
        header = _read_shard(path, 0, weights=weights)
    by_name: dict[str, Weight] = {}
    for weight in _gather(path, header) if weights else ():
        if by_name.setdefault(weight.name, weight) is not weight:
            raise InputError(f"{path}: duplicate tensor {weight.name!r}; the file is damaged")
    return GgufFile(path, header.metadata, by_name)


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` is part of, in order."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def _gather(path: Path, first: Header) -> list[Weight]:
    """The weights of all shards, wherever they are."""
    count, total = _split_key(path, first, "count"), _split_key(path, first, "tensors.count")
    file, weights, end = DiskFile.at(path), list(first.weights), first.end
    for number in range(1, count):
        if 0 < total <= len(weights):
            break  # Some tools merge the shards and leave the split keys in.
        if _has_header_at(file, end):  # The shards were joined with `cat`.
            shard = read_header(file, end)
            end = shard.end
        else:
            shard = _read_shard(_sibling(path, first, number), number)
        weights += shard.weights
    if count > 1 and total and len(weights) != total:
        raise InputError(f"{path}: its shards hold {len(weights)} tensors, not {total}")
    return weights


def _has_header_at(file: DiskFile, position: int) -> bool:
    with file.open() as stream:
        stream.seek(min(position, file.size))
        return stream.read(len(MAGIC)) == MAGIC


def _sibling(path: Path, header: Header, number: int) -> Path:
    """The path of another shard of the model that `header` is part of."""
    count, names = _split_key(path, header, "count"), shard_names(path.name)
    if len(names) != count or count < 2:
        raise InputError(
            f"{path}: this is only one shard of {count}; keep them all in one folder, "
            f"with names like model-00001-of-{count:05}.gguf"
        )
    sibling = path.with_name(names[number])
    if not sibling.exists():
        raise InputError(f"{sibling}: shard {number + 1} of {count} is missing")
    return sibling


def _read_shard(path: Path, number: int, *, weights: bool = True) -> Header:
    header = read_header(DiskFile.at(path), weights=weights)
    if (actual := _split_key(path, header, "no")) != number:
        raise InputError(f"{path}: this is really shard {actual + 1}; was it renamed?")
    return header


def _split_key(path: Path, header: Header, key: str) -> int:
    value = header.metadata.get(f"split.{key}", 0)
    if type(value) is not int or value < 0:
        raise InputError(f"{path}: split.{key} is {value!r:.40}; the file is damaged")
    return value
