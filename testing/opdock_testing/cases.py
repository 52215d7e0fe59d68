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
_MISTRAL = _RMS | {"model_type": "mistral", "head_dim": 32, "tie_word_embeddings": False}
_SMOLLM3 = _RMS | {"model_type": "smollm3", "pad_token_id": 0}
_BRIEF = {"original_max_position_embeddings": 16}
"""A context that is shorter than the tests' prompts."""


def longrope(pairs: int) -> Config:
    short, long = (np.geomspace(1.1, most, pairs).round(2).tolist() for most in (2, 20))
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long, **_BRIEF}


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
    "phi3": _RMS
    | _BRIEF
    | {"model_type": "phi3", "sliding_window": 5, "pad_token_id": 0}
    | {"rope_parameters": PLAIN | longrope(6) | {"partial_rotary_factor": 0.75}},
    "mistral3": _MISTRAL
    | {"model_type": "ministral3"}
    | {
        "rope_parameters": PLAIN
        | {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8}
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
    },
    "gptoss": _RMS
    | {"model_type": "gpt_oss", "head_dim": 32, "tie_word_embeddings": False}
    | {"layer_types": [SLIDING, FULL], "sliding_window": 5, "attention_bias": True}
    | {"num_local_experts": 6, "num_experts_per_tok": 2}
    | {"rope_parameters": PLAIN | SCALINGS["yarn"] | {"truncate": False}},
    "lfm2moe": _BASE
    | _EXPERTS
    | {"model_type": "lfm2_moe", "norm_eps": 1e-4, "conv_L_cache": 3, "conv_bias": False}
    | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1}
    | {"num_experts_per_tok": 2, "use_expert_bias": True},
    "gpt2": {
        key: x for key, x in _BASE.items() if key.startswith(("vocab", "hidden", "max", "tie"))
    }
    | {"model_type": "gpt2", "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"layer_norm_epsilon": 1e-4},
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
    config = config | {"num_attention_heads": 2}
    if "num_key_value_heads" in config:
        config["num_key_value_heads"] = 1
    if "long_factor" in (rope := config.get("rope_parameters", {})):
        config["rope_parameters"] = rope | longrope(int(size * rope["partial_rotary_factor"]) // 2)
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
        "phi2, as published": _variant("phi2", num_key_value_heads=4),
        "phi2, normed heads": _variant("phi2", qk_layernorm=True, num_key_value_heads=4),
        "phi3, plain": _variant("phi3", rope_parameters=PLAIN) | {"sliding_window": None},
        "phi3, short": _variant(
            "phi3", max_position_embeddings=32, original_max_position_embeddings=32
        ),
        "smollm3": _SMOLLM3 | {"num_hidden_layers": 5},
        "mistral": _MISTRAL | {"sliding_window": None},
        "mixtral": _MISTRAL
        | {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 3},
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
    "lfm2moe, raw shares": _variant(
        "lfm2moe", norm_topk_prob=False, use_expert_bias=False, routed_scaling_factor=2.5
    ),
    "smollm3, own layers": _SMOLLM3 | _WINDOW | {"no_rope_layers": [0, 1]},
    "mistral, window": _MISTRAL | {"sliding_window": 5},
    "ministral": _MISTRAL
    | {"model_type": "ministral", "sliding_window": 5, "layer_types": [FULL, SLIDING]},
    "gptoss, own clamp": _variant("gptoss", swiglu_limit=1.0, swiglu_alpha=1.2),
    "gptoss, defaults": _variant(
        "gptoss",
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0}
        | {"original_max_position_embeddings": 4096, "truncate": False},
    ),
    "gpt2, own scales": _variant(
        "gpt2", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True
    ),
}
"""The models that are tested only as Hugging Face folders."""

MODELS = BOTH_FORMS | FOLDERS_ONLY

_OLDER: Config = {"rope_parameters": None, "rope_theta": 500.0}
_FACTORS = {key: x for key, x in longrope(6).items() if key.endswith("_factor")}
GPT2_AS_PUBLISHED: Config = dict.fromkeys(
    ["hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"]
) | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256}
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
    *(
        (
            "phi3",
            _OLDER | {"partial_rotary_factor": 0.75, "rope_scaling": _FACTORS | {"type": kind}},
        )
        for kind in ("longrope", "su", "yarn")
    ),
    ("llama", {"sliding_window": 5}),
    ("llama", {"model_type": "mistral"}),
    ("ministral", {"model_type": "mistral"}),
    ("gptoss", _OLDER | {"rope_scaling": SCALINGS["yarn"] | {"truncate": False}}),
    ("gptoss, defaults", dict.fromkeys(["rope_parameters", "layer_types", "rms_norm_eps"])),
    ("lfm2moe", _OLDER | {"use_expert_bias": None}),
    ("gpt2", GPT2_AS_PUBLISHED),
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
