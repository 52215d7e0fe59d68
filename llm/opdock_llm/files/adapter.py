"""A LoRA adapter on disk: llama.cpp's GGUF, or PEFT's folder. Its tensors keep the file's names."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from opdock import InputError, Weight, dtypes
from opdock_llm.files.folder import Folder, read_safetensors
from opdock_llm.files.gguf import GgufFile, read_gguf
from opdock_llm.files.hub import locate
from opdock_llm.files.repository import Repository

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_REPOSITORY = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?<!\.gguf)")
_GGUF_FACTOR = re.compile(r"(?P<matrix>.+)\.lora_(?P<side>[ab])")
_PEFT_FACTOR = re.compile(
    r"(?P<matrix>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.default)?(?:\.weight)?"
)
_VARIANT = re.compile(
    r"use_(?!rslora$)\w+|(?!runtime_|eva_|corda_|astra_|loftq_|lora_ga_)\w+_config"
    r"|alora_invocation_tokens|invocation_string|layer_replication|lora_bias|target_parameters"
    r"|trainable_token_indices"
)
"""The settings that, if set, make it more than `B @ A` on some matrices."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights`, such as PiSSA's, change the model's own weights too."""


class Factors(NamedTuple):
    """The update `factor * b @ a` of one matrix. An embedding's `a` is transposed in GGUF."""

    a: Weight
    b: Weight
    factor: float


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    architecture: str | None
    """GGUF's name for the models that it fits. A folder has none."""
    factors: Mapping[str, Factors]
    """By the name of the matrix in the model's file of the same form."""
    copies: Mapping[str, Weight]
    """The whole tensors of the model that it holds, by the same names."""


def open_adapter(adapter: str | os.PathLike[str]) -> AdapterFile:
    """Open a GGUF file, a PEFT folder or a hub name."""
    name = os.path.expanduser(adapter)  # noqa: PTH111 - `Path` would drop a leading "./".
    hub = _REPOSITORY.fullmatch(name)
    if hub and not os.path.lexists(hub[1]) and CONFIG in (source := Repository(name)).files:
        _read_settings(path := source.fetch(CONFIG).parent)  # It may be refused by those.
        if WEIGHTS not in source.files:
            raise source.error(f"there is no {WEIGHTS}")
        source.fetch(WEIGHTS)
    else:
        path = locate(name, check=_check_gguf)
    path = path.parent if path.name in (CONFIG, WEIGHTS) else path
    return _read_peft(path) if path.is_dir() else _read_gguf(path)


def _read_gguf(path: Path) -> AdapterFile:
    file = read_gguf(path)
    _check_gguf(file)
    keys = file.metadata
    if keys.get("adapter.alora.invocation_tokens"):
        _fail(path, "it is an activated LoRA (adapter.alora.invocation_tokens), which opdock lacks")
    if (kind := keys.get("adapter.type")) != "lora":
        _fail(path, f"adapter.type: {kind!r:.40} is not supported, only 'lora'")
    alpha = _number(path, "adapter.lora.alpha", keys.get("adapter.lora.alpha", 0))
    factors, copies = _paired(path, file.weights, _GGUF_FACTOR, lambda _, r: alpha / r or 1.0)
    return AdapterFile(path, str(keys.get("general.architecture")), factors, copies)


def _check_gguf(file: GgufFile | Folder) -> None:
    if isinstance(file, Folder):
        _fail(file.path, f"this is no LoRA adapter, as it has no {CONFIG}")
    if (kind := file.metadata.get("general.type", "model")) != "adapter":
        _fail(file.path, f"this is no LoRA adapter, as its general.type is {kind!r:.40}")


def _read_peft(path: Path) -> AdapterFile:
    config = _read_settings(path)
    if not os.path.lexists(path / WEIGHTS):
        pickled = (path / "adapter_model.bin").exists()
        _fail(path, f"there is no {WEIGHTS}" + "; convert adapter_model.bin to it" * pickled)
    weights = {}
    for name, weight in read_safetensors(path / WEIGHTS).items():
        if isinstance(weight, str):
            _fail(path, f"tensor {name!r} has the type {weight}, which opdock lacks")
        weights[name.removeprefix("base_model.model.").replace(".base_layer.", ".")] = weight

    def factor(module: str, rank: int) -> float:
        if (stated := _by_pattern(path, config, "rank_pattern", module, "r")) != rank:
            _fail(path, f"{module} has rank {rank}, but {stated:g} by {CONFIG}")
        alpha = _by_pattern(path, config, "alpha_pattern", module, "lora_alpha")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    factors, copies = _paired(path, weights, _PEFT_FACTOR, factor)
    trained = listed if isinstance(listed := config.get("modules_to_save"), list) else []
    for name, weight in copies.items():
        if any(f".{each}." in f".{name}" for each in trained):
            _fail(path, f"tensor {weight.name} is of modules_to_save, which is not supported")
    return AdapterFile(path, None, {f"{k}.weight": x for k, x in factors.items()}, copies)


def _read_settings(path: Path) -> dict[str, Any]:
    if not (config := Folder(path, {}, {}).read_json(CONFIG)):
        _fail(path, f"this is no LoRA adapter, as {CONFIG} is missing or empty")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        _fail(path, f"peft_type: {kind!r:.40} is not supported, only 'LORA'")
    if config.get("use_dora"):
        _fail(path, f"it is a DoRA adapter (use_dora in {CONFIG}), which opdock lacks; merge it")
    for key in (key for key, value in config.items() if value and _VARIANT.fullmatch(key)):
        _fail(path, f"{key} in {CONFIG} is not supported; merge the adapter into its model")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        _fail(path, f"init_lora_weights: {start!r:.40} is not supported, as it changes the model")
    return config


def _by_pattern(path: Path, config: Mapping[str, Any], key: str, module: str, usual: str) -> float:
    """A setting for one module. As in PEFT, the first regex that ends its name decides."""
    try:
        for pattern, value in (config.get(key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return _number(path, f"{key} in {CONFIG}", value)
    except (AttributeError, re.error):
        _fail(path, f"{key} in {CONFIG} must map regular expressions to numbers")
    return _number(path, f"{usual} in {CONFIG}", config.get(usual, 8))


def _paired(
    path: Path,
    weights: Mapping[str, Weight],
    naming: re.Pattern[str],
    factor: Callable[[str, int], float],
) -> tuple[dict[str, Factors], dict[str, Weight]]:
    sides: defaultdict[str, dict[str, Weight]] = defaultdict(dict)
    factors, copies = {}, {}
    for name, weight in weights.items():
        if found := naming.fullmatch(name):
            sides[found["matrix"]][found["side"].lower()] = weight
        else:
            copies[name] = weight
    for matrix, pair in sides.items():
        for each in pair.values():
            if len(pair) < 2:
                _fail(path, f"tensor {each.name} lacks the other of its pair")
            if len(each.shape) != 2 or not all(each.shape) or each.dtype is dtypes.i32:
                kind = f"{each.dtype}{list(each.shape)}"
                _fail(path, f"tensor {each.name} is {kind}, but only a matrix can be adapted")
        factors[matrix] = Factors(pair["a"], pair["b"], factor(matrix, pair["b"].shape[1]))
    if not factors:
        _fail(path, "it has no pair of LoRA tensors")
    return factors, copies


def _number(path: Path, name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 2**63:
        _fail(path, f"{name} must be a number, not {value!r:.40}")
    return float(value)


def _fail(path: Path, cause: str) -> NoReturn:
    raise InputError(f"{path}: {cause}")
