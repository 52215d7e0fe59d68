"""The text model within a Hugging Face folder: its settings, and its tensors by GGUF's names."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opdock import InputError, Weight
from opdock_llm.files import Folder
from opdock_llm.modeling.weights import stacked

LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
"""GGUF's name for each module that is named as in Llama."""

_EMBEDDING = "embed_tokens.weight"
_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_HOLDERS = re.compile(r"^((model|language_model|text_model)\.)*")
_EXPERTS = re.compile(
    r"(?:(?:mlp|feed_forward|block_sparse_moe)\.)?experts\.(?:(\d{1,9})\.)?"
    r"(?:(gate|up|gate_up|down)_proj|(w[123]))(?:\.weight)?"
)
_NUMBERED_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}


@dataclass(frozen=True)
class Dialect:
    """How a family's folders, and other converters' files, differ from llama.cpp's GGUF files."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    names: Mapping[str, str] = field(default_factory=dict)
    """GGUF's names for tensors not named as in Llama, without the layer, `.weight` or `.bias`."""
    convert: Callable[[str, Weight], Weight] = lambda name, weight: weight
    """Gives a tensor, by its GGUF name, the values that GGUF would store."""
    outer_names: Mapping[str, str] = field(default_factory=dict)
    """GGUF's whole names for tensors that it needs from outside the text model."""
    outer_settings: tuple[str, ...] = ()
    """The settings that it needs from outside `text_config`."""
    respell: Callable[[str], str] = lambda key: key
    """Gives a tensor's whole name the layout of Llama's: `model.embed_tokens`, `model.layers.N`."""
    setting_names: Mapping[str, str] = field(default_factory=dict)
    """Llama's names for the settings that config.json names otherwise."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """llama.cpp's names for the tensors that another converter names otherwise, as in `names`."""
    corrections: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda keys: {}
    """Given a GGUF's keys without their prefix, those that its converter left out or got wrong."""
    regroup: Callable[[dict[str, Weight]], dict[str, Weight]] = dict
    """Splits or drops tensors of either form, once they have GGUF's names."""


def renamed(name: str, names: Mapping[str, str]) -> str:
    """A tensor's name by a table that has it whole, or without its last part."""
    stem, _, suffix = name.rpartition(".")
    return f"{names[stem]}.{suffix}" if stem in names else names.get(name, name)


def text_settings(folder: Folder, dialect: Dialect) -> dict[str, Any]:
    """The text model's settings, from `text_config` if there is one, over the family's defaults."""
    outer = folder.config
    text = outer.get("text_config") or outer
    if not isinstance(text, Mapping):
        raise InputError(f"{folder.path}: text_config in config.json must be an object")
    settings = {"model_type": outer.get("model_type"), **dialect.defaults, **text}
    settings |= {usual: text[own] for own, usual in dialect.setting_names.items() if own in text}
    settings |= {key: outer.get(key) for key in dialect.outer_settings}
    if outer.get("tie_word_embeddings"):
        settings["tie_word_embeddings"] = True
    if not text.get("rope_parameters"):
        usual = dialect.defaults.get("rope_parameters")
        settings["rope_parameters"] = None if text.get("rope_scaling") else usual
    return settings


def text_weights(folder: Folder, dialect: Dialect) -> dict[str, Weight]:
    """The text model's weights, without any vision tower, audio tower or multi-token head."""
    folder = replace(folder, weights={dialect.respell(k): x for k, x in folder.weights.items()})
    prefix, names = _text_prefix(folder), LLAMA_NAMES | dict(dialect.names)
    weights = _head(folder, prefix)
    weights |= {n: folder.weights[k] for k, n in dialect.outer_names.items() if k in folder.weights}
    experts: defaultdict[str, dict[int, Weight]] = defaultdict(dict)
    for key, weight in folder.weights.items():
        if not key.startswith(prefix) or key.endswith("rotary_emb.inv_freq"):
            continue
        block, name = "", key.removeprefix(prefix)
        if layer := _LAYER.fullmatch(name):
            block, name = f"blk.{layer[1]}.", layer[2]
        if expert := _EXPERTS.fullmatch(name):
            name = f"ffn_{expert[2] or _NUMBERED_PARTS[expert[3]]}_exps.weight"
            if expert[1]:
                experts[block + name][int(expert[1])] = weight
                continue
        name = renamed(name, names)
        weights[block + name] = dialect.convert(name, weight)
    stacks = {name: stack_experts(folder.path, name, parts) for name, parts in experts.items()}
    return dialect.regroup(weights | stacks)


def gguf_name(key: str, dialect: Dialect) -> str:
    """GGUF's name for one tensor of the text model, whatever model holds that."""
    name = _HOLDERS.sub("", dialect.respell(key))
    layer = _LAYER.fullmatch(name)
    stem, _, suffix = (layer[2] if layer else name).rpartition(".")
    stem = (LLAMA_NAMES | {"lm_head": "output"} | dict(dialect.names)).get(stem, stem)
    return f"blk.{layer[1]}.{stem}.{suffix}" if layer else f"{stem}.{suffix}"


def _text_prefix(folder: Folder) -> str:
    """What precedes the text model's tensor names, such as `model.language_model.`."""
    prefixes = [key.removesuffix(_EMBEDDING) for key in folder.weights if key.endswith(_EMBEDDING)]
    return min(
        prefixes, key=lambda each: ("language_model" not in each, len(each)), default="model."
    )


def _head(folder: Folder, prefix: str) -> dict[str, Weight]:
    """The weights of `lm_head`, which lies beside the text model or a module that contains it."""
    parts = prefix.split(".")
    for depth in reversed(range(len(parts))):
        stem = ".".join([*parts[:depth], "lm_head"])
        keys = {f"output.{suffix}": f"{stem}.{suffix}" for suffix in ("weight", "bias")}
        if found := {n: folder.weights[key] for n, key in keys.items() if key in folder.weights}:
            return found
    return {}


def stack_experts(path: Path, name: str, experts: Mapping[int, Weight]) -> Weight:
    first = experts[min(experts)]
    for index in range(len(experts)):
        if index not in experts:
            raise InputError(f"{path}: it has {first.name}, but not that of expert {index}")
        each = experts[index]
        if len(each.shape) != 2 or (each.dtype, each.shape) != (first.dtype, first.shape):
            raise InputError(
                f"{path}: experts must be matrices of one type and shape, "
                f"but {each.name} is {each.dtype}{list(each.shape)}"
            )
    return stacked(name, [experts[index] for index in range(len(experts))])
