"""Random models in Hugging Face form, from their config.json alone."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Array = NDArray[Any]
Config = dict[str, Any]
"""The contents of a config.json."""
Tensors = dict[str, Array]
_Shapes = dict[str, tuple[int, ...]]

PARTS = "gate", "up", "down"


def layer_setting(config: Config, at: int, key: str) -> Any:
    """A setting of the layer `at`, which `per_layer_config` may override."""
    overrides = {int(layer): each for layer, each in config.get("per_layer_config", {}).items()}
    return overrides.get(at, {}).get(key, config.get(key))


def head_size(config: Config, at: int) -> int:
    usual = config["hidden_size"] // config["num_attention_heads"]
    return int(layer_setting(config, at, "head_dim") or usual)


def random_tensors(config: Config) -> Tensors:
    """Seeded weights, scaled so that activations keep their size. No norm or bias is neutral."""
    # NumPy promises that the stream of RandomState never changes, so the recorded logits hold.
    rng, kind = np.random.RandomState(1), config["model_type"]
    tensors = {}
    for name, shape in sorted(_shapes(config).items()):
        x = rng.standard_normal(shape)
        if name.endswith(("sinks", "gate_up_proj_bias")):  # Some reach gpt-oss's clamp.
            x *= 2 * len(shape)
        elif len(shape) > 1:
            x /= np.sqrt(shape[-1])
        elif name.endswith(("bias", "A_log")):
            x *= 0.5
        else:
            offset = kind.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
            x = 0.2 * x + (not offset)
        if kind.startswith("gemma4") and "q_norm" in name:  # Gemma 4 does not scale its scores.
            x *= 2 / np.sqrt(shape[0])
        tensors[name] = x.astype(np.float32)
    return tensors


def write_folder(folder: Path, config: Config, tensors: Tensors) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    return folder


def one_by_one(tensors: Tensors) -> Tensors:
    """The same tensors, with each stack of experts split into a matrix for each expert.

    gpt-oss, whose experts have biases, has no such form.
    """
    result: Tensors = {}
    for name, x in tensors.items():
        found = re.fullmatch(r"(.*experts)\.(\w+)_proj", name)
        if found and f"{name}_bias" not in tensors:
            parts = found[2].split("_")
            for part, stack in zip(parts, np.split(x, len(parts), axis=1), strict=True):
                result |= {f"{found[1]}.{n}.{part}_proj.weight": m for n, m in enumerate(stack)}
        else:
            result[name] = x
    return result


def numbered(tensors: Tensors) -> Tensors:
    """The same tensors as Mixtral and LFM2 are published, with experts of `w1`, `w2` and `w3`."""
    result = {}
    for name, x in one_by_one(tensors).items():
        for part, number in zip(PARTS, "132", strict=True):
            name = re.sub(rf"(?<=\d\.){part}_proj", f"w{number}", name)
        result[name.replace(".mlp.", ".block_sparse_moe.")] = x
    return result


def in_mxfp4(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """gpt-oss with random experts in MXFP4: as it is published, and with the same values in f32."""
    rng, published, plain = np.random.RandomState(6), dict(tensors), dict(tensors)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        count, inputs, outputs = published.pop(name).shape
        codes = rng.randint(16, size=(count, outputs, inputs // 32, 32)).astype(np.uint8)
        exponents = rng.randint(121, 124, size=codes.shape[:3]).astype(np.uint8)
        published[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        published[f"{name}_scales"] = exponents
        values = np.ldexp(np.r_[levels, -levels][codes], exponents[..., None].astype(int) - 127)
        plain[name] = values.reshape(count, outputs, inputs).swapaxes(1, 2)
    return published, plain


def _gpt2_shapes(config: Config) -> _Shapes:
    """Its matrices are [inputs, outputs]."""
    width = config["hidden_size"]
    matrices = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    layer = _norms(width, "ln_1", "ln_2", bias=True)
    for name, (inputs, outputs) in matrices.items():
        layer |= {
            f"{name}.weight": (inputs * width, outputs * width),
            f"{name}.bias": (outputs * width,),
        }
    shapes = _norms(width, "ln_f", bias=True) | _linear("wte", config["vocab_size"], width)
    shapes |= _linear("wpe", config["max_position_embeddings"], width)
    for at in range(config["num_hidden_layers"]):
        shapes |= {f"h.{at}.{name}": shape for name, shape in layer.items()}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def _shapes(config: Config) -> _Shapes:
    kind, width, vocab = _kind(config), config["hidden_size"], config["vocab_size"]
    if kind == "gpt2":
        return _gpt2_shapes(config)
    layers, norm = config["num_hidden_layers"], {"phi": "final_layernorm", "lfm2": "embedding_norm"}
    shapes: _Shapes = {"embed_tokens.weight": (vocab, width)}
    shapes |= _norms(width, norm.get(kind, "norm"), bias=kind == "phi")
    if size := config.get("hidden_size_per_layer_input"):
        shapes["embed_tokens_per_layer.weight"] = vocab, layers * size
        shapes |= _linear("per_layer_model_projection", layers * size, width)
        shapes |= _norms(size, "per_layer_projection_norm")
    for at in range(layers):
        layer = _mixer(config, at) | _feed_forward(config, at) | _layer_norms(config)
        shapes |= {f"layers.{at}.{name}": shape for name, shape in layer.items()}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    if not config["tie_word_embeddings"]:
        shapes |= _linear("lm_head", vocab, width, kind == "phi")
    return shapes


def _kind(config: Config) -> str:
    """The model's type, where LFM2's mixture counts as LFM2."""
    return str(config["model_type"]).replace("lfm2_moe", "lfm2")


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> _Shapes:
    weight: _Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if bias else weight


def _norms(size: int, *names: str, bias: bool = False) -> _Shapes:
    return {f"{name}.{part}": (size,) for name in names for part in ("weight", "bias")[: 1 + bias]}


def _layer_norms(config: Config) -> _Shapes:
    kind, width = _kind(config), config["hidden_size"]
    if kind == "phi":
        return _norms(width, "input_layernorm", bias=True)
    if kind == "lfm2":
        return _norms(width, "operator_norm", "ffn_norm")
    names = ["input_layernorm", "post_attention_layernorm"]
    if kind.startswith("gemma"):
        names += "pre_feedforward_layernorm", "post_feedforward_layernorm"
    return _norms(width, *names) | ({"layer_scalar": (1,)} if kind.startswith("gemma4") else {})


def _mixer(config: Config, at: int) -> _Shapes:
    kind = config["layer_types"][at] if "layer_types" in config else "full_attention"
    if kind == "conv":
        width, bias = config["hidden_size"], config["conv_bias"]
        shapes = _linear("conv.conv", width, 1, bias)
        shapes["conv.conv.weight"] = width, 1, config["conv_L_cache"]
        shapes |= _linear("conv.in_proj", 3 * width, width, bias)
        return shapes | _linear("conv.out_proj", width, width, bias)
    if kind == "linear_attention":
        return {f"linear_attn.{name}": shape for name, shape in _delta_net(config).items()}
    return {f"self_attn.{name}": shape for name, shape in _attention(config, at, kind).items()}


def _delta_net(config: Config) -> _Shapes:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    inner = heads * config["linear_value_head_dim"]
    channels = inner + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    shapes: _Shapes = {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"])}
    shapes |= {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (inner // heads,)}
    for part, outputs in {"qkv": channels, "z": inner, "a": heads, "b": heads}.items():
        shapes |= _linear(f"in_proj_{part}", outputs, width)
    return shapes | _linear("out_proj", width, inner)


def _attention(config: Config, at: int, layer_kind: str) -> _Shapes:
    kind, width, size = _kind(config), config["hidden_size"], head_size(config, at)
    query = config["num_attention_heads"] * size
    key_value = layer_setting(config, at, "num_key_value_heads") * size
    parts = {"q": query * (2 if kind.startswith("qwen3_5") else 1)}
    if at < config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
        v_is_k = config.get("attention_k_eq_v") and layer_kind == "full_attention"
        parts |= dict.fromkeys("k" if v_is_k else "kv", key_value)
    bias = config.get("attention_bias", kind == "phi")
    shapes = _linear({"phi": "dense", "lfm2": "out_proj"}.get(kind, "o_proj"), width, query, bias)
    if kind == "phi3":
        parts = {"qkv": sum(parts.values())}
    if kind == "gpt_oss":
        shapes["sinks"] = (config["num_attention_heads"],)
    for part, outputs in parts.items():
        shapes |= _linear(f"{part}_proj", outputs, width, bias or kind == "qwen2")
        if part != "v" and config.get("qk_layernorm", kind.startswith(("gemma", "lfm2", "qwen3"))):
            norm = "layernorm" if kind in ("phi", "lfm2") else "norm"
            shapes |= _norms(size, f"{part}_{norm}", bias=kind == "phi")
    return shapes


def _gated(names: Sequence[str], width: int, inner: int, bias: bool = False) -> _Shapes:
    gate, up, down = names
    shapes = _linear(gate, inner, width, bias) | _linear(up, inner, width, bias)
    return shapes | _linear(down, width, inner, bias)


def _experts(name: str, config: Config) -> _Shapes:
    count = config.get("num_local_experts") or config["num_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    return {
        f"{name}.gate_up_proj": (count, 2 * inner, config["hidden_size"]),
        f"{name}.down_proj": (count, config["hidden_size"], inner),
    }


def _feed_forward(config: Config, at: int) -> _Shapes:
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    if kind == "phi":
        return _linear("mlp.fc1", inner, width, True) | _linear("mlp.fc2", width, inner, True)
    if kind == "phi3":
        return _linear("mlp.gate_up_proj", 2 * inner, width) | _linear(
            "mlp.down_proj", width, inner
        )
    if kind == "mixtral":
        return _experts("mlp.experts", config) | _linear(
            "mlp.gate", config["num_local_experts"], width
        )
    if kind == "gpt_oss":
        shapes = _linear("mlp.router", config["num_local_experts"], width, True)
        for name, (count, outputs, inputs) in _experts("mlp.experts", config).items():
            shapes |= {name: (count, inputs, outputs), f"{name}_bias": (count, outputs)}
        return shapes
    if kind == "lfm2_moe" and at >= config["num_dense_layers"]:
        count = config["num_experts"]
        shapes = _experts("feed_forward.experts", config) | _linear(
            "feed_forward.gate", count, width
        )
        return shapes | (
            {"feed_forward.expert_bias": (count,)} if config["use_expert_bias"] else {}
        )
    if kind.startswith("lfm2"):
        if config.get("block_auto_adjust_ff_dim"):
            step = config["block_multiple_of"]
            inner = -(-(2 * inner // 3) // step) * step
        return _gated([f"feed_forward.w{n}" for n in (1, 3, 2)], width, inner)
    sparse = (at + 1) % config.get("decoder_sparse_step", 1) == 0
    if "moe" in kind and sparse and at not in config.get("mlp_only_layers", ()):
        shapes = _experts("mlp.experts", config) | _linear("mlp.gate", config["num_experts"], width)
        if shared := config.get("shared_expert_intermediate_size"):
            shapes |= _gated([f"mlp.shared_expert.{part}_proj" for part in PARTS], width, shared)
            shapes |= _linear("mlp.shared_expert_gate", 1, width)
        return shapes
    if config.get("use_double_wide_mlp"):
        inner *= 1 + (at >= config["num_hidden_layers"] - config["num_kv_shared_layers"])
    bias = config.get("mlp_bias", False)
    shapes = _gated([f"mlp.{part}_proj" for part in PARTS], width, inner, bias)
    if size := config.get("hidden_size_per_layer_input"):
        shapes |= _linear("per_layer_input_gate", size, width)
        shapes |= _linear("per_layer_projection", width, size)
        shapes |= _norms(width, "post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        count = config["num_experts"]
        shapes |= _experts("experts", config) | _linear("router.proj", count, width)
        shapes |= {"router.scale": (width,), "router.per_expert_scale": (count,)}
        shapes |= _norms(width, "pre_feedforward_layernorm_2")
        shapes |= _norms(width, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    return shapes
