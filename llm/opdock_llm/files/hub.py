"""From what a user calls a model to a local path, downloading from the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from opdock import InputError
from opdock_llm.files import fp8, mxfp4
from opdock_llm.files.folder import INDEX, QUANTIZED, SINGLE, Folder, read_folder, read_index
from opdock_llm.files.gguf import GgufFile, shard_names
from opdock_llm.files.gguf_choice import DRAFTING_HEAD, best_companion, best_model, models_among
from opdock_llm.files.gguf_header import HEAD_BYTES, leading_metadata
from opdock_llm.files.repository import Repository

Check: TypeAlias = Callable[[GgufFile | Folder], object]
"""Raises `InputError` to refuse a model before its weights download.

It sees no weights: only a folder's config.json, or the keys at the start of a GGUF file.
"""

_HUB_NAME = re.compile(
    r"(?P<scheme>hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*(?<!\.gguf))"
    r"(/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?"
)
_CONFIG = "config.json"
_SETTINGS = (
    _CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_MODULES = re.compile(
    r"modules\.json|(sentence_[\w-]+_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/config\.json|\d+_Dense/model\.safetensors"
)
"""sentence-transformers' files, which say how a model pools."""


def locate(
    model: str | os.PathLike[str], *, weights: bool = True, check: Check | None = None
) -> Path:
    """The local file or folder for a path or a hub name.

    A hub name is `owner/name`, `owner/name:QUANT` or `owner/name/file.gguf`. After `hf://` it is
    never a path, and a bare `owner/name` is the GGUF that llama.cpp would choose, if there is one.
    """
    name = os.path.expanduser(model)  # noqa: PTH111 - `Path` would drop a leading "./".
    if os.path.lexists(name):
        return Path(name)
    if not (hub := _parsed(name)):
        raise InputError(
            f"{name or repr(name)}: no such file or folder "
            "(a model on the hub is named owner/name, or owner/name/file.gguf)"
        )
    # Many repositories hold the same weights in several forms, and only one is fetched.
    source = Repository(hub["repo"])
    gguf = _chosen(source, hub)
    markers = {SINGLE, INDEX} if weights else {SINGLE, INDEX, "tokenizer.json"}
    if gguf is None and _quant(hub):
        raise source.error(f"no GGUF file is of the type {hub['quant']}{_choices(source)}")
    if gguf is None and markers & source.files:
        return _fetch_folder(source, weights, check)
    return _fetch_gguf(source, gguf, weights, check)


def is_hub_name(model: str) -> bool:
    return _parsed(model) is not None


def companion_of(model: str, kind: str) -> str | None:
    """The hub name of the projector or drafting head that llama.cpp's `-hf` takes with a model."""
    if os.path.lexists(model) or not (hub := _parsed(model)) or not (hub["scheme"] or hub["quant"]):
        return None
    source = Repository(hub["repo"])
    quant = _quant(hub) if kind == DRAFTING_HEAD else ""
    file = best_companion(source.files, _chosen(source, hub) or "", kind, quant)
    return file and f"hf://{source.name}/{file}"


def _parsed(name: str) -> re.Match[str] | None:
    hub = _HUB_NAME.fullmatch(name)
    return hub if hub and (hub["scheme"] or not os.path.lexists(hub["owner"])) else None


def _quant(hub: re.Match[str]) -> str:
    return "" if hub["quant"] in (None, "latest") else hub["quant"]


def _chosen(source: Repository, hub: re.Match[str]) -> str | None:
    if hub["file"] or not (hub["scheme"] or hub["quant"]):
        return hub["file"]
    return best_model(models_among(source.files), _quant(hub))


def _choices(source: Repository, opening: str = "; it has:") -> str:
    lines = "".join(f"\n  {source.name}/{model}" for model in models_among(source.files))
    return lines and opening + lines


def _fetch_folder(source: Repository, weights: bool, check: Check | None) -> Path:
    settings, shards = [name for name in _SETTINGS if name in source.files], []
    if "tokenizer.json" not in source.files and "vocab.txt" in source.files:
        settings.append("vocab.txt")
    if not settings or (weights and _CONFIG not in settings):
        raise source.error(f"there is no {_CONFIG}")
    folder = source.fetch(settings[0]).parent
    config = read_folder(folder, weights=False).config if weights or check else {}
    is_readable = mxfp4.is_used_by(config) or fp8.is_used_by(config)
    if weights and config.get("quantization_config") and not is_readable:
        raise InputError(f"{source.name}: {QUANTIZED}")
    if check:
        check(Folder(Path(source.name), config, {}))
    if weights and SINGLE in source.files:
        shards = [SINGLE]
    elif weights:
        shards = sorted({*read_index(source.fetch(INDEX)).values()})
        if missing := [name for name in shards if name not in source.files]:
            raise source.error(f"there is no {missing[0]}, which its index names")
    modules = sorted(filter(_MODULES.fullmatch, source.files)) if weights else []
    for name in *settings[1:], *modules, *shards:
        source.fetch(name)
    return folder


def _fetch_gguf(source: Repository, gguf: str | None, weights: bool, check: Check | None) -> Path:
    if gguf is None:
        if not (models := models_among(source.files)):
            lack = "safetensors weights" if weights else "tokenizer.json"
            raise source.error(f"the repository has no {lack} and no GGUF file")
        if len(models) > 1:
            raise source.error(_choices(source, "the repository has several models; name one:"))
        gguf = models[0]
    shards = shard_names(gguf)[: None if weights else 1]
    if missing := [name for name in shards if name not in source.files]:
        raise source.error(f"there is no {missing[0]}{_choices(source)}")
    if check:
        metadata = leading_metadata(source.peek(shards[0], HEAD_BYTES))
        if "general.architecture" in metadata:
            check(GgufFile(Path(source.name, shards[0]), metadata, {}))
    first, *_ = map(source.fetch, shards)
    return first
