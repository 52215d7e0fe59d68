"""The tiny models, as config.json files that leave nothing to a default, and their logits."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdock_testing.conversion import convert
from opdock_testing.folders import Array, Config, Tensors, random_tensors, write_folder

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
PLAIN: Config = {"rope_type": "default", "rope_theta": 500.0}
_SHORT = {"original_max_position_embeddings": 64}
SCALINGS: dict[str, Config] = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 4.0, **_SHORT},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **_SHORT},
    "tuned yarn": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3}
    | {"beta_fast": 4.0, "beta_slow": 2.0, **_SHORT},
}

_BASE: Config = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "rope_parameters": PLAIN,
}
_RMS = _BASE | {"rms_norm_eps": 1e-4}
_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 32}
_QWEN35 = _RMS | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": PLAIN | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_GEMMA = _RMS | {"head_dim": 32, "sliding_window": 5, "num_hidden_layers": 3}
_LOCAL = {SLIDING: PLAIN | {"rope_theta": 100.0}}
_GEMMA4: Config = _GEMMA | {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 3.0,
    "rope_parameters": _LOCAL
    | {FULL: PLAIN | {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}

FAMILIES: dict[str, Config] = {
    "llama": _RMS | {"model_type": "llama"},
    "qwen2": _RMS | {"model_type": "qwen2", "tie_word_embeddings": False},
    "qwen3": _RMS | {"model_type": "qwen3", "head_dim": 32},
    "qwen3moe": _RMS
    | _EXPERTS
    | {"model_type": "qwen3_moe", "head_dim": 32, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen35": _QWEN35 | {"model_type": "qwen3_5_text"},
    "qwen35moe": _QWEN35
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "tie_word_embeddings": False}
    | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    "gemma3": _GEMMA
    | {"model_type": "gemma3_text", "query_pre_attn_scalar": 32}
    | {"layer_types": [SLIDING, FULL, SLIDING], "rope_parameters": _LOCAL | {FULL: PLAIN}},
    "gemma4": _GEMMA4
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 96}
    | {"per_layer_config": {at: {"head_dim": 64} for at in "24"}},
    "gemma4moe": _GEMMA4
    | _EXPERTS
    | {"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True}
    | {"per_layer_config": {"2": {"head_dim": 64, "num_key_value_heads": 1}}},
    "lfm2": _BASE
    | {"model_type": "lfm2", "norm_eps": 1e-4, "block_auto_adjust_ff_dim": False}
    | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
    | {"conv_L_cache": 3, "conv_bias": False},
    "phi2": _BASE
    | {"model_type": "phi", "layer_norm_eps": 1e-4, "tie_word_embeddings": False}
    | {"rope_parameters": PLAIN | {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}},
}
"""One model of each family, by a short name."""


def changed(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `settings` with `changes` applied. A value of None removes its key."""
    return {key: value for key, value in {**settings, **changes}.items() if value is not None}


def scaled(config: Config, scaling: Config) -> Config:
    """The same model with a RoPE scaling, which sliding layers do not get."""
    rope = config["rope_parameters"]
    if FULL in rope:
        return config | {"rope_parameters": rope | {FULL: PLAIN | scaling}}
    return config | {"rope_parameters": rope | scaling}


def with_heads_of(config: Config, size: int) -> Config:
    """The same model with heads of `size`. Gemma 4's sliding layers get heads of half that."""
    config = config | {"num_attention_heads": 2, "num_key_value_heads": 1}
    if "head_dim" not in config:
        return config | {"hidden_size": 2 * size}
    if "per_layer_config" in config:
        overrides = {at: {"head_dim": size} for at in config["per_layer_config"]}
        return config | {"head_dim": size // 2, "per_layer_config": overrides}
    keys = "head_dim", "query_pre_attn_scalar", "linear_key_head_dim", "linear_value_head_dim"
    return config | {key: size for key in keys if key in config}


def _variant(family: str, **changes: Any) -> Config:
    return changed(FAMILIES[family], changes)


def _gemma3(layers: int, **changes: Any) -> Config:
    kinds = [SLIDING if (at + 1) % 6 else FULL for at in range(layers)]
    return _variant("gemma3", num_hidden_layers=layers, layer_types=kinds, **changes)


BOTH_FORMS = (
    FAMILIES
    | {f"llama, {name}": scaled(FAMILIES["llama"], each) for name, each in SCALINGS.items()}
    | {
        "llama, biases": _variant("llama", attention_bias=True, mlp_bias=True, head_dim=32),
        "qwen35, yarn": scaled(FAMILIES["qwen35"], SCALINGS["yarn"]),
        "qwen35, no attention": _variant("qwen35", layer_types=[LINEAR] * 3),
        "qwen35, wider values": _variant("qwen35", linear_value_head_dim=32),
        "gemma3, linear": scaled(_gemma3(7, final_logit_softcapping=2.0), SCALINGS["linear"]),
        "gemma3, 27B": _gemma3(62, query_pre_attn_scalar=16),
        "gemma4, untied": _variant("gemma4", tie_word_embeddings=False, attention_k_eq_v=True),
        "lfm2, adjusted": _variant("lfm2", block_auto_adjust_ff_dim=True, block_multiple_of=40),
        "lfm2, biases": _variant("lfm2", conv_bias=True, conv_L_cache=5),
        "phi2, normed heads": _variant("phi2", qk_layernorm=True, num_key_value_heads=4),
    }
)
"""The models that can be written both as a Hugging Face folder and as a GGUF file."""

_WINDOW: Config = {"use_sliding_window": True, "sliding_window": 5}
_DEFAULT_ROPE = {SLIDING: PLAIN | {"rope_theta": 1e4}}
FOLDERS_ONLY = {
    "llama, yarn by mscale": scaled(
        FAMILIES["llama"],
        SCALINGS["yarn"] | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
    ),
    "qwen2, window": _variant("qwen2", layer_types=[FULL, SLIDING], **_WINDOW),
    "qwen3moe, window": _variant("qwen3moe", **_WINDOW),
    "qwen3moe, raw shares": _variant("qwen3moe", norm_topk_prob=False),
    "qwen3moe, dense layers": _variant(
        "qwen3moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]
    ),
    "gemma3, defaults": _gemma3(
        6,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        rms_norm_eps=1e-6,
        rope_parameters=_DEFAULT_ROPE | {FULL: PLAIN | SCALINGS["linear"] | {"rope_theta": 1e6}},
    ),
    "gemma3, own scale": _variant("gemma3", query_pre_attn_scalar=11),
    "gemma4, defaults": _variant(
        "gemma4",
        num_hidden_layers=7,
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=256,
        layer_types=[SLIDING] * 5 + [FULL] * 2,
        per_layer_config={at: {"head_dim": 512} for at in ("05", "06")},
        rope_parameters=_DEFAULT_ROPE
        | {FULL: _GEMMA4["rope_parameters"][FULL] | {"rope_theta": 1e6}},
    ),
    "lfm2, defaults": _variant("lfm2", norm_eps=1e-5, rope_parameters=PLAIN | {"rope_theta": 1e6}),
}
"""The models that are tested only as Hugging Face folders."""

MODELS = BOTH_FORMS | FOLDERS_ONLY

_OLDER: Config = {"rope_parameters": None, "rope_theta": 500.0}
SPELLINGS: list[tuple[str, Config]] = [
    ("llama", _OLDER),
    ("llama, linear", _OLDER | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ("llama, llama3", _OLDER | {"rope_scaling": SCALINGS["llama3"]}),
    ("llama, yarn", _OLDER | {"rope_scaling": {"type": "yarn", "factor": 4.0, **_SHORT}}),
    (
        "llama, yarn",
        _OLDER | {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 64},
    ),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 5, "max_window_layers": 1}),
    ("qwen2, window", {"layer_types": None, "max_window_layers": 1}),
    ("qwen3moe", {"num_experts": None, "num_local_experts": 6}),
    ("qwen3moe, raw shares", {"norm_topk_prob": None}),
    ("qwen35", _OLDER | {"layer_types": None, "full_attention_interval": 2}),
    (
        "gemma3",
        _OLDER | {"rope_local_base_freq": 100.0, "layer_types": None, "sliding_window_pattern": 2},
    ),
    (
        "gemma3, defaults",
        dict.fromkeys(["num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"])
        | dict.fromkeys(["query_pre_attn_scalar", "layer_types", "tie_word_embeddings"])
        | {"rope_parameters": None, "rope_scaling": SCALINGS["linear"]},
    ),
    ("gemma4", {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}),
    (
        "gemma4moe",
        {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1},
    ),
    (
        "gemma4, defaults",
        dict.fromkeys(["layer_types", "per_layer_config", "rope_parameters"])
        | {"hidden_size_per_layer_input": None},
    ),
    (
        "lfm2",
        _OLDER
        | {"layer_types": None, "full_attn_idxs": [1], "intermediate_size": None}
        | {"block_ff_dim": 96, "tie_word_embeddings": None, "tie_embedding": True},
    ),
    ("lfm2, defaults", dict.fromkeys(["rope_parameters", "norm_eps", "conv_L_cache"])),
    ("phi2", {"rope_parameters": None, "tie_word_embeddings": None}),
]
"""Changes to a model's config.json that keep its meaning, as models on the hub spell them."""

RECORD = Path(__file__).with_name("logits.json")
"""The `summary` of each model's logits, as transformers computed them in float64."""


def summary(logits: Array) -> Array:
    """A random projection of the logits to eight numbers, each of which depends on every logit."""
    return np.random.RandomState(2).standard_normal((8, logits.size)) @ logits.reshape(-1)


def recorded(name: str) -> Array:
    return np.array(json.loads(RECORD.read_text("utf-8"))[name])


def folder_of(
    path: Path,
    config: Config,
    changes: Config | None = None,
    edit: Callable[[Tensors], Tensors] = dict,
) -> Path:
    """Writes a model as a folder, after `changes` to its settings and an `edit` of its tensors."""
    return write_folder(path, changed(config, changes or {}), edit(random_tensors(config)))


def gguf_of(
    write_gguf: Callable[..., Path],
    config: Config,
    changes: Config | None = None,
    edit: Callable[[Tensors], dict[str, Any]] = dict,
) -> Path:
    """As `folder_of`, but as a GGUF file, through `write_gguf(keys, tensors, architecture=...)`."""
    architecture, keys, tensors = convert(config, random_tensors(config))
    keys = {f"{architecture}.{key}": each for key, each in changed(keys, changes or {}).items()}
    stored = {
        name: x if isinstance(x, tuple) else np.ascontiguousarray(x)
        for name, x in edit(tensors).items()
    }
    return write_gguf(keys, stored, architecture=architecture)
