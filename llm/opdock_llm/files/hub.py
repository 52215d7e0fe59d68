"""From what a user calls a model to a local path, downloading from the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from opdock import InputError
from opdock_llm.files.folder import INDEX, QUANTIZED, SINGLE, Folder, read_folder, read_index
from opdock_llm.files.gguf import GgufFile, shard_names
from opdock_llm.files.gguf_header import leading_metadata
from opdock_llm.files.repository import Repository

Check: TypeAlias = Callable[[GgufFile | Folder], object]
"""Raises `InputError` to refuse a model before its weights download.

It sees no weights: only a folder's config.json, or the keys at the start of a GGUF file.
"""

_HUB_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*(?<!\.gguf))(/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?"
)
# GGUF files that are not models: vision towers, drafting heads and importance matrices.
_NO_MODEL = re.compile(r"mmproj|(^|/)mtp-|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")
_HEAD_BYTES = 1 << 18  # Enough of a GGUF file for its architecture, which precedes its vocabulary.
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
    """The local file or folder for a path, an `owner/name` or an `owner/name/file.gguf`."""
    name = os.path.expanduser(model)  # noqa: PTH111 - `Path` would drop a leading "./".
    if os.path.lexists(name):
        return Path(name)
    hub = _HUB_NAME.fullmatch(name)
    if not hub or os.path.lexists(hub["owner"]):
        raise InputError(
            f"{name or repr(name)}: no such file or folder "
            "(a model on the hub is named owner/name, or owner/name/file.gguf)"
        )
    # Many repositories hold the same weights in several forms, and only one is fetched.
    source, gguf = Repository(hub["repo"]), hub["file"]
    if hub["quant"]:
        gguf = _gguf_of_type(source, hub["quant"])
    markers = {SINGLE, INDEX} if weights else {SINGLE, INDEX, "tokenizer.json"}
    if gguf is None and markers & source.files:
        return _fetch_folder(source, weights, check)
    return _fetch_gguf(source, gguf, weights, check)


def is_hub_name(model: str) -> bool:
    hub = _HUB_NAME.fullmatch(model)
    return hub is not None and not os.path.lexists(hub["owner"])


def _gguf_of_type(source: Repository, quant: str) -> str:
    """The file that llama.cpp's `owner/name:Q4_K_M` means."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[.-]", re.IGNORECASE)
    ggufs = (name for name in source.files if name.endswith(".gguf") and not _NO_MODEL.search(name))
    if not (names := [shard_names(name)[0] for name in ggufs if pattern.search(name)]):
        raise source.error(f"no GGUF file has {quant} in its name")
    return min(names, key=lambda name: (len(name), name))


def _fetch_folder(source: Repository, weights: bool, check: Check | None) -> Path:
    settings, shards = [name for name in _SETTINGS if name in source.files], []
    if "tokenizer.json" not in source.files and "vocab.txt" in source.files:
        settings.append("vocab.txt")
    if not settings or (weights and _CONFIG not in settings):
        raise source.error(f"there is no {_CONFIG}")
    folder = source.fetch(settings[0]).parent
    config = read_folder(folder, weights=False).config if weights or check else {}
    if weights and config.get("quantization_config"):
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
    # A split model goes by the name of its first shard.
    ggufs = [name for name in source.files if name.endswith(".gguf") and not _NO_MODEL.search(name)]
    models = sorted({shard_names(name)[0] for name in ggufs})
    choices = "".join(f"\n  {source.name}/{model}" for model in models)
    if gguf is None:
        if not models:
            lack = "safetensors weights" if weights else "tokenizer.json"
            raise source.error(f"the repository has no {lack} and no GGUF file")
        if len(models) > 1:
            raise source.error(f"the repository has several models; name one:{choices}")
        gguf = models[0]
    shards = shard_names(gguf)[: None if weights else 1]
    if missing := [name for name in shards if name not in source.files]:
        raise source.error(f"there is no {missing[0]}{choices and '; it has:'}{choices}")
    if check:
        metadata = leading_metadata(source.peek(shards[0], _HEAD_BYTES))
        if "general.architecture" in metadata:
            check(GgufFile(Path(source.name, shards[0]), metadata, {}))
    first, *_ = map(source.fetch, shards)
    return first
