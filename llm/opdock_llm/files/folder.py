"""A model in Hugging Face form: JSON settings beside safetensors weights."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from opdock import InputError, Weight, dtypes
from opdock_llm.files import fp8, mxfp4
from opdock_llm.files.disk import MAX_RANK, TRUNCATED, DiskFile, StoredType
from opdock_llm.files.gguf_types import plain

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANTIZED = "its weights are quantized (see quantization_config); use the original model or a GGUF"
IS_AN_ADAPTER = "this is a LoRA adapter, which runs only on its model; give it with --lora"

_FLOATS = {"F32": dtypes.f32, "F16": dtypes.f16, "BF16": dtypes.bf16}
_TYPES = {name: StoredType(dtype, dtype.block_bytes) for name, dtype in _FLOATS.items()}
_TYPES["F64"] = plain(np.dtype("<f8"))
_TYPES["I64"] = plain(np.dtype("<i8"))  # A drafter keeps a table of token ids in it.
_EXPONENTS = StoredType(dtypes.i32, 1, lambda data: data.astype(np.int32).view(np.uint8))


@dataclass(frozen=True)
class Folder:
    path: Path
    config: Mapping[str, Any] = field(repr=False)
    weights: Mapping[str, Weight] = field(repr=False)
    """The tensors of the types that opdock reads. A scalar has one axis; any past four join."""

    def read_text(self, name: str) -> str | None:
        """The text of one of the folder's files, or None if there is no such file."""
        return DiskFile.at(path).read_text() if os.path.lexists(path := self.path / name) else None

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the folder's files. It is empty if there is no such file."""
        return _read_json(self.path / name)


def read_folder(path: str | os.PathLike[str], *, weights: bool = True) -> Folder:
    """Read a folder's settings and list its weights. With `weights=False`, neither need exist."""
    path = Path(path)
    if not path.is_dir():
        raise InputError(f"{path}: no such folder")
    config = _read_json(path / "config.json")
    if not weights:
        return Folder(path, config, {})
    if not config and (path / "adapter_config.json").exists():
        raise InputError(f"{path}: {IS_AN_ADAPTER}")
    if not config:
        raise InputError(f"{path}: config.json is missing or empty{_hint(path)}")

    tensors = _read_tensors(path)
    unreadable = {name: kind for name, kind in tensors.items() if isinstance(kind, str)}
    if config.get("quantization_config") and unreadable:
        raise InputError(f"{path}: {QUANTIZED}")
    for name, kind in unreadable.items():
        # A mask can be left out, but the model would run without a head or a bias, and be wrong.
        if kind.startswith("F") or name.endswith(".weight"):
            raise InputError(f"{path}: tensor {name!r} has the type {kind}, which opdock lacks")
    readable = {name: x for name, x in tensors.items() if isinstance(x, Weight)}
    return Folder(path, config, fp8.joined(path, config, mxfp4.joined(path, readable)))


def read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor, which is a file beside the index."""
    homes = _read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(map(_is_file_name, homes.values())):
        raise InputError(f"{path}: weight_map must map tensors to files of this folder")
    return homes


def _read_tensors(folder: Path) -> dict[str, Weight | str]:
    if (folder / SINGLE).exists():
        return read_safetensors(folder / SINGLE, with_fp8=True)
    if not (folder / INDEX).exists():
        raise InputError(f"{folder}: there is no {SINGLE} or {INDEX}{_hint(folder)}")

    homes, shards = read_index(folder / INDEX), {}
    for shard in sorted(set(homes.values())):
        if not os.path.lexists(folder / shard):
            raise InputError(f"{folder / shard}: this shard is missing; is the download complete?")
        shards[shard] = read_safetensors(folder / shard, with_fp8=True)
    for name, shard in homes.items():
        if name not in shards[shard]:
            raise InputError(f"{folder / shard}: it lacks {name!r}, which the index puts there")
    return {name: shards[shard][name] for name, shard in homes.items()}


def read_safetensors(path: Path, *, with_fp8: bool = False) -> dict[str, Weight | str]:
    """Every tensor in a file. One that cannot be a weight gives the name of its type.

    With `with_fp8`, FP8 tensors are `fp8.Unscaled` weights, which the caller must scale.
    """
    file = DiskFile.at(path)
    file.reject_impostor()
    # The library checks the header against the file, but keeps the offsets to itself.
    try:
        safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise file.error(f"{TRUNCATED} ({error})") from None
    with file.open() as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    header.pop("__metadata__", None)

    def weight(name: str, entry: Mapping[str, Any]) -> Weight | str:
        stored, shape = _TYPES.get(entry["dtype"]), tuple(entry["shape"] or [1])
        if entry["dtype"] == "F8_E4M3" and with_fp8:
            stored = fp8.E4M3
        elif entry["dtype"] == "U8" and name.endswith("_proj_scales"):
            stored = _EXPONENTS
        elif entry["dtype"] == "U8" and name.endswith("_proj_blocks"):
            if shape[3:] != (mxfp4.CODE_BYTES,):
                raise file.error(f"tensor {name!r} is U8{list(shape)}, not blocks of MXFP4")
            stored, shape = mxfp4.CODES, (*shape[:2], shape[2] * mxfp4.CODES.dtype.block)
        if not stored:
            return str(entry["dtype"])
        if len(shape) > MAX_RANK:
            shape = (*shape[: MAX_RANK - 1], math.prod(shape[MAX_RANK - 1 :]))
        found = file.weight(name, stored, shape, data + entry["data_offsets"][0])
        return fp8.Unscaled(name, found.dtype, shape, found.source) if stored is fp8.E4M3 else found

    return {name: weight(name, entry) for name, entry in header.items()}


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


def _hint(folder: Path) -> str:
    """What to do about a folder whose weights are in some other form."""
    if gguf := min(folder.glob("*.gguf"), default=None):
        return f"; to use a GGUF file, name it: {gguf}"
    if any(folder.glob("pytorch_model*.bin")):
        return "; opdock does not read PyTorch's .bin files, so convert them to safetensors"
    return ""


def _read_json(path: Path) -> dict[str, Any]:
    text = DiskFile.at(path).read_text() if os.path.lexists(path) else "{}"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: this must be a JSON object, not {value!r:.40}")
    return value
