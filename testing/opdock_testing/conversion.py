"""Converts a Hugging Face model to GGUF's keys and tensors, with the `gguf` package's names."""

import functools
import re
from typing import Any

import gguf
import numpy as np

from opdock_testing.folders import Array, Config, Tensors, head_size, layer_setting

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "phi": "phi2",
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
}
_COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_feed_forward_length": "moe_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
    "yarn_truncate": "truncate",
}
_RESPELLED = {
    "dt_bias": "dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "feed_forward.experts.down_proj": "mlp.experts.down_proj.weight",
    "feed_forward.experts.gate_up_proj": "mlp.experts.gate_up_proj.weight",
    "experts.down_proj": "experts.down_proj.weight",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "_proj_bias": "_proj.bias",
    "expert_bias": "expert_bias.bias",
    "sinks": "sinks.weight",
}
"""Endings of tensor names that the `gguf` package's table knows only in another spelling."""


def convert(config: Config, tensors: Tensors) -> tuple[str, dict[str, Any], Tensors]:
    """The GGUF architecture, its keys without the architecture's prefix, and its tensors."""
    kind: str = config["model_type"]
    architecture = ARCHITECTURES.get(kind, kind)
    keys, converted = _keys(architecture, config), {}
    for name, x in tensors.items():
        name = _name(architecture, config, name)
        converted[name] = _values(architecture, config, name, x)
    if architecture in ("qwen3moe", "llama", "gpt-oss", "lfm2moe"):
        converted = split_experts(converted)
    if "rope_parameters" in config:
        divisors = _rope(keys, config).items()
        converted |= {f"{name}.weight": np.asarray(x, np.float32) for name, x in divisors}
    return architecture, {key: each for key, each in keys.items() if each is not None}, converted


def split_experts(tensors: Tensors) -> Tensors:
    """The same GGUF tensors, with the experts' gate and up projections stored apart."""
    result = dict(tensors)
    for name in filter(lambda name: "gate_up_exps" in name, tensors):
        for part, x in zip(("gate", "up"), np.split(result.pop(name), 2, axis=1), strict=True):
            result[name.replace("gate_up", part)] = x
    return result


def fuse_qkv(tensors: Tensors) -> Tensors:
    """The same GGUF tensors, with each layer's Q, K and V projections stored as one."""
    result = dict(tensors)
    for name in filter(re.compile(r"attn_v\.").search, tensors):
        parts = [result.pop(name.replace("attn_v", f"attn_{part}")) for part in "qkv"]
        result[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)
    return result


def _keys(architecture: str, config: Config) -> dict[str, Any]:
    keys = {key: config.get(source) for key, source in _COPIED.items()}
    keys["attention.layer_norm_rms_epsilon"] = config.get("rms_norm_eps", config.get("norm_eps"))
    keys["attention.layer_norm_epsilon"] = config.get(
        "layer_norm_eps", config.get("layer_norm_epsilon")
    )
    keys["expert_count"] = config.get("num_experts", config.get("num_local_experts"))
    keys["expert_gating_func"] = 2 if architecture == "lfm2moe" else None
    keys["expert_used_count"] = config.get("num_experts_per_tok", config.get("top_k_experts"))
    kinds = config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])
    heads = [
        0 if kind == "conv" else layer_setting(config, at, "num_key_value_heads")
        for at, kind in enumerate(kinds)
    ]
    keys["attention.head_count_kv"] = heads if len(set(heads)) > 1 else heads[0]
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds) + 1
    if architecture.startswith("qwen35"):
        keys["full_attention_interval"] = period
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_sections"] = [*config["rope_parameters"]["mrope_section"], 0]
    if architecture == "gemma3" and period != 6:
        keys["attention.sliding_window_pattern"] = period
    if architecture == "gemma4":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {key: head_size(config, period - 1), f"{key}_swa": config["head_dim"]}
    return keys


def _rope(keys: dict[str, Any], config: Config) -> Tensors:
    """Adds the keys of RoPE, and gives any tensors of divisors for its frequencies."""
    rope = config["rope_parameters"]
    if "full_attention" in rope:
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
    if rope["rope_theta"] != 10000:
        keys["rope.freq_base"] = rope["rope_theta"]
    if kind == "proportional":
        pairs = keys["rope.dimension_count"] // 2
        return {"rope_freqs": np.where(np.arange(pairs) < share * pairs, 1, 1e30)}
    width = keys.get("rope.dimension_count") or int(head_size(config, 0) * share)
    if share != 1:
        keys["rope.dimension_count"] = width
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
        keys |= {f"rope.scaling.{key}": rope.get(source) for key, source in _SCALING.items()}
    keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if kind == "longrope":
        context = keys["rope.scaling.original_context_length"] = config[
            "original_max_position_embeddings"
        ]
        growth = np.log(keys["context_length"] / context) / np.log(context)
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + growth))
        return {f"rope_factors_{each}": rope[f"{each}_factor"] for each in ("long", "short")}
    if kind != "llama3":
        return {}
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    fast = np.clip((turns - low) / (high - low), 0, 1)
    return {"rope_freqs": rope["factor"] / (1 + fast * (rope["factor"] - 1))}


@functools.cache
def _table(architecture: str, layers: int) -> gguf.TensorNameMap:
    family = next(each for each, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    return gguf.get_tensor_name_map(family, layers)


def _name(architecture: str, config: Config, name: str) -> str:
    for old, new in _RESPELLED.items():
        if name.endswith(old):
            name = name.removesuffix(old) + new
            break
    # Only the table of qwen35moe has both fused experts and norms on the heads.
    tables = (_table(each, config["num_hidden_layers"]) for each in (architecture, "qwen35moe"))
    return next(filter(None, (t.get_name(name, (".weight", ".bias", ".scale")) for t in tables)))


def _values(architecture: str, config: Config, name: str, x: Array) -> Array:
    part = name.split(".", 2)[-1]
    if name.endswith(("conv.weight", "conv1d.weight", "inp_shexp.weight")):
        x = x.squeeze()
    if architecture == "gpt2" and name.startswith("blk."):
        x = x.T
    if architecture == "gpt-oss" and "_exps" in part:
        x = x.swapaxes(1, -1)
        x = np.concatenate((x[:, 0::2], x[:, 1::2]), axis=1) if "gate_up" in part else x
    if architecture in ("llama", "mistral3", "smollm3") and part.startswith(("attn_q.", "attn_k.")):
        x = (
            x.reshape(-1, 2, head_size(config, 0) // 2, *x.shape[1:])
            .swapaxes(1, 2)
            .reshape(x.shape)
        )
    if architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!ssm_)norm.weight", name):
        x = x + 1
    if architecture.startswith("qwen35"):
        x = _value_heads_reordered(config, part, -np.exp(x) if part == "ssm_a" else x)
    return x


def _value_heads_reordered(config: Config, part: str, x: Array) -> Array:
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    order = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.reshape(-1)
    if part in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
        return x[order]
    channels = (order[:, None] * size + np.arange(size)).reshape(-1)
    if part in ("attn_qkv.weight", "ssm_conv1d.weight", "attn_gate.weight"):
        before = len(x) - len(channels)
        return np.concatenate((x[:before], x[before + channels]))
    return x[:, channels] if part == "ssm_out.weight" else x
