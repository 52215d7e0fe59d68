"""Random models with the widths of published ones, as GGUF files with no vocabulary."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from cases import GRID_TYPES
from opdock import DType, dtypes

Shapes = dict[str, tuple[int, ...]]
Settings = dict[str, int | float | str | list[int]]

_DISTINCT_ROWS = 509
"""Of each matrix. The rest repeat them, so that a billion weights take seconds to make."""
_EXACT = (
    "ffn_gate_inp.weight",
    "ssm_conv1d.weight",
    "conv.weight",
    "position_embd.weight",
    ".bias",
)
_Q4_K, _Q5_K, _Q6_K, _MXFP4 = map(dtypes.named, ("q4_k", "q5_k", "q6_k", "mxfp4"))
_CODES = {_Q4_K: 16, _Q5_K: 32, _Q6_K: 64}


class Recipe(NamedTuple):
    architecture: str
    dtype: DType | Callable[[str], DType]
    """The type of its matrices, or of each by its name."""
    settings: Settings
    outside: Shapes
    layers: list[Shapes]


def _attention(
    width: int, heads: int, kv_heads: int, size: int, gated: bool = False, normed: bool = True
) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * size * (1 + gated), width),
        **{f"attn_{part}.weight": (kv_heads * size, width) for part in "kv"},
        **{f"attn_{part}_norm.weight": (size,) for part in "qk" if normed},
        "attn_output.weight": (width, heads * size),
    }


def _common(width: int, heads: int, kv_heads: int, size: int) -> Settings:
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size}
    attention = {f"attention.{key}": n for key, n in (sizes | {"value_length": size}).items()}
    return {"embedding_length": width, "context_length": 8192, **attention}


def _experts() -> Recipe:
    """Four of the 48 layers of Qwen3-30B-A3B, and a twelfth of its vocabulary."""
    sizes, width, experts, inner, vocabulary = (2048, 32, 4, 128), 2048, 128, 768, 12672
    layer = _attention(*sizes) | {
        "ffn_norm.weight": (width,),
        "ffn_gate_inp.weight": (experts, width),
        **{f"ffn_{part}_exps.weight": (experts, inner, width) for part in ("gate", "up")},
        "ffn_down_exps.weight": (experts, width, inner),
    }
    settings = _common(*sizes) | {"expert_count": experts, "expert_used_count": 8}
    settings |= {"expert_feed_forward_length": inner, "feed_forward_length": 6144}
    outside: Shapes = {f"{name}.weight": (vocabulary, width) for name in ("token_embd", "output")}
    return Recipe("qwen3moe", dtypes.q4_0, settings, outside, [layer] * 4)


def _deltanet() -> Recipe:
    """Qwen3.5-0.8B."""
    sizes, width, hidden, heads, size, taps = (1024, 8, 2, 256), 1024, 3584, 16, 128, 4
    inner = heads * size
    ffn: Shapes = {
        "post_attention_norm.weight": (width,),
        **{f"ffn_{part}.weight": (hidden, width) for part in ("gate", "up")},
        "ffn_down.weight": (width, hidden),
    }
    delta: Shapes = {
        "attn_norm.weight": (width,),
        "attn_qkv.weight": (3 * inner, width),
        "attn_gate.weight": (inner, width),
        "ssm_conv1d.weight": (3 * inner, taps),
        **{f"ssm_{part}.weight": (heads, width) for part in ("alpha", "beta")},
        **dict.fromkeys(("ssm_dt.bias", "ssm_a"), (heads,)),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (width, inner),
    }
    settings = _common(*sizes) | {"feed_forward_length": hidden, "full_attention_interval": 4}
    settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    settings |= {"ssm.conv_kernel": taps, "ssm.state_size": size, "ssm.inner_size": inner}
    settings |= {"ssm.group_count": heads, "ssm.time_step_rank": heads}
    layers = [*[delta | ffn] * 3, _attention(*sizes, gated=True) | ffn] * 6
    return Recipe("qwen35", dtypes.q8_0, settings, {"token_embd.weight": (248320, width)}, layers)


def _q4_k_m(name: str) -> DType:
    """As in that mix, the head has more bits, and so have half of the values and down matrices."""
    parts = name.split(".")
    if parts[0] != "blk":
        return _Q6_K
    if parts[2] in ("attn_v", "ffn_down", "ffn_down_exps") and int(parts[1]) % 2 == 0:
        return _Q6_K
    return _Q5_K if parts[2] == "attn_qkv" else _Q4_K


def _ffn(width: int, inner: int, *experts: int) -> Shapes:
    """A gated FFN, or so many of them with their router."""
    end = "_exps.weight" if experts else ".weight"
    shapes: Shapes = {f"ffn_{part}{end}": (*experts, inner, width) for part in ("gate", "up")}
    shapes[f"ffn_down{end}"] = *experts, width, inner
    return shapes | ({"ffn_gate_inp.weight": (*experts, width)} if experts else {})


def _untied(vocabulary: int, width: int) -> Shapes:
    return {f"{name}.weight": (vocabulary, width) for name in ("token_embd", "output")}


def _yarn(factor: float, context: int) -> Settings:
    scaling: Settings = {"type": "yarn", "factor": factor, "original_context_length": context}
    return {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _mistral(routed: bool = False) -> Recipe:
    """Three layers of Ministral 3 8B, which has Mistral 7B's widths, or two of Mixtral 8x7B."""
    sizes, width, inner = (4096, 32, 8, 128), 4096, 14336
    layer = _attention(*sizes, normed=False) | {"ffn_norm.weight": (width,)}
    settings = _common(*sizes) | {"feed_forward_length": inner}
    if routed:
        settings |= {"expert_count": 8, "expert_used_count": 2}
        layers = [layer | _ffn(width, inner, 8)] * 2
        return Recipe("llama", _q4_k_m, settings, _untied(2048, width), layers)
    settings |= _yarn(16.0, 16384) | {"attention.temperature_scale": 0.1}
    layers = [layer | _ffn(width, inner)] * 3
    return Recipe("mistral3", _q4_k_m, settings, _untied(11520, width), layers)


def _phi(heads: int, kv_heads: int, vocabulary: int) -> Recipe:
    """Four of the 32 layers of Phi-3.5-mini or Phi-4-mini, and an eighth of its vocabulary."""
    width, inner, turned = 3072, 8192, 96
    size = width // heads
    layer: Shapes = {
        **{f"{part}_norm.weight": (width,) for part in ("attn", "ffn")},
        "attn_qkv.weight": ((heads + 2 * kv_heads) * size, width),
        "attn_output.weight": (width, width),
        "ffn_up.weight": (2 * inner, width),
        "ffn_down.weight": (width, inner),
    }
    settings = _common(width, heads, kv_heads, size) | {"feed_forward_length": inner}
    settings |= {"rope.dimension_count": turned, "rope.scaling.original_context_length": 4096}
    outside: Shapes = {f"rope_factors_{kind}.weight": (turned // 2,) for kind in ("long", "short")}
    return Recipe("phi3", _q4_k_m, settings, outside | _untied(vocabulary, width), [layer] * 4)


def _lfm2moe() -> Recipe:
    """Six of the 24 layers of LFM2-8B-A1B, and a quarter of its vocabulary."""
    sizes, width, experts, inner, dense = (2048, 32, 8, 64), 2048, 32, 1792, 7168
    norm: Shapes = {"ffn_norm.weight": (width,)}
    convolution = norm | {
        "attn_norm.weight": (width,),
        "shortconv.in_proj.weight": (3 * width, width),
        "shortconv.conv.weight": (width, 3),
        "shortconv.out_proj.weight": (width, width),
    }
    routed = _ffn(width, inner, experts) | {"exp_probs_b.bias": (experts,)}
    layers = [convolution | _ffn(width, dense), norm | _attention(*sizes) | routed]
    layers += [convolution | routed] * 3 + layers[1:]
    settings = _common(*sizes) | {"attention.head_count_kv": [0, 8, 0, 0, 0, 8]}
    settings |= {"feed_forward_length": dense, "expert_feed_forward_length": inner}
    settings |= {"expert_count": experts, "expert_used_count": 4, "expert_gating_func": 2}
    settings |= {"leading_dense_block_count": 1, "shortconv.l_cache": 3}
    outside: Shapes = {"token_embd.weight": (16384, width), "token_embd_norm.weight": (width,)}
    return Recipe("lfm2moe", _q4_k_m, settings, outside, layers)


def _with_biases(shapes: Shapes) -> Shapes:
    biases = {name.replace("weight", "bias"): x[:-1] or x for name, x in shapes.items()}
    return shapes | biases


def _gpt_oss() -> Recipe:
    """Four of the 24 layers of gpt-oss-20b, and a sixth of its vocabulary."""
    sizes, width, experts = (2880, 64, 8, 64), 2880, 32
    layer = _with_biases(_attention(*sizes, normed=False) | _ffn(width, width, experts))
    del layer["attn_norm.bias"]
    layer |= {"attn_sinks.weight": (64,), "post_attention_norm.weight": (width,)}
    settings = _common(*sizes) | _yarn(32.0, 4096) | {"attention.sliding_window": 128}
    settings |= {"feed_forward_length": width, "expert_feed_forward_length": width}
    settings |= {"expert_count": experts, "expert_used_count": 4}

    def dtype(name: str) -> DType:
        return _MXFP4 if "_exps" in name else dtypes.q8_0

    return Recipe("gpt-oss", dtype, settings, _untied(33536, width), [layer] * 4)


def _gpt2() -> Recipe:
    """The whole of the smallest GPT-2."""
    width, inner, context = 768, 3072, 1024
    layer: Shapes = {
        **{f"{part}_norm.weight": (width,) for part in ("attn", "ffn")},
        "attn_qkv.weight": (3 * width, width),
        "attn_output.weight": (width, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    settings = _common(width, 12, 12, 64) | {"feed_forward_length": inner}
    settings |= {"context_length": context, "attention.layer_norm_epsilon": 1e-5}
    outside: Shapes = {
        "token_embd.weight": (50257, width),
        "position_embd.weight": (context, width),
    }
    outside["output_norm.bias"] = (width,)
    return Recipe("gpt2", dtypes.q8_0, settings, outside, [_with_biases(layer)] * 12)


def _grids(kind: str) -> Recipe:
    """Three layers of Ministral 3 8B, with every matrix in a type that has a grid."""
    return _mistral()._replace(dtype=dtypes.named(kind))


MODELS: dict[str, Callable[[], Recipe]] = {
    "experts-Q4_0": _experts,
    "deltanet-Q8_0": _deltanet,
    "family-mistral-Q4_K_M": _mistral,
    "family-mixtral-Q4_K_M": functools.partial(_mistral, routed=True),
    "family-phi3-Q4_K_M": functools.partial(_phi, 32, 32, 4008),
    "family-phi4-Q4_K_M": functools.partial(_phi, 24, 8, 25008),
    "family-lfm2moe-Q4_K_M": _lfm2moe,
    "family-gptoss-MXFP4": _gpt_oss,
    "family-gpt2-Q8_0": _gpt2,
    **{f"grid-{kind}": functools.partial(_grids, kind) for kind in GRID_TYPES},
}


def _k_quants(rng: np.random.Generator, dtype: DType, count: int, deviation: float) -> dtypes.Bytes:
    """Blocks of random codes around zero, in which every span has the scale 1."""
    blocks, codes = (
        rng.integers(256, size=(count, dtype.block_bytes), dtype=np.uint8),
        _CODES[dtype],
    )
    step = deviation * math.sqrt(12) / codes
    if dtype is _Q6_K:
        blocks[:, -18:-2], blocks[:, -2:] = 1, np.array([step], np.float16).view(np.uint8)
    else:
        blocks[:, :4] = np.array([step, step * (codes - 1) / 2], np.float16).view(np.uint8)
        blocks[:, 4:12], blocks[:, 12:16] = 1, 0x11
    return blocks


def _random_blocks(
    rng: np.random.Generator, dtype: DType, count: int, deviation: float
) -> dtypes.Bytes:
    """Random bytes, but for the f16 scale at the start of each block."""
    blocks = rng.integers(256, size=(count, dtype.block_bytes), dtype=np.uint8)
    blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
    scale = deviation / dtype.decode(blocks[:64]).std()
    blocks[:, :2] = np.array([scale], np.float16).view(np.uint8)
    return blocks


def write(path: Path) -> None:
    """The model that the file's name stands for."""
    recipe, rng = MODELS[path.stem](), np.random.default_rng(0)
    vocabulary, width = recipe.outside["token_embd.weight"]
    writer = gguf.GGUFWriter(partial := path.with_suffix(".part"), recipe.architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_block_count(len(recipe.layers))
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    for key, setting in recipe.settings.items():
        kind = (
            gguf.GGUFValueType.UINT32
            if type(setting) is int
            else gguf.GGUFValueType.get_type(setting)
        )
        writer.add_key_value(f"{recipe.architecture}.{key}", setting, kind)

    shapes = dict(recipe.outside)
    if "token_embd_norm.weight" not in shapes:  # That is LFM2's name for the last norm.
        shapes["output_norm.weight"] = (width,)
    for at, layer in enumerate(recipe.layers):
        shapes |= {f"blk.{at}.{name}": shape for name, shape in layer.items()}
    for name, (*outer, columns) in shapes.items():
        if not outer:
            value = -0.05 if "ssm_a" in name else 0.01 if name.endswith(".bias") else 1
            writer.add_tensor(name, np.full(columns, value, np.float32))
            continue
        rows = min(math.prod(outer), _DISTINCT_ROWS)
        values = rng.standard_normal((rows, columns), np.float32)
        values *= (deviation := 1 if name == "token_embd.weight" else columns**-0.5)
        if name.endswith(_EXACT):
            writer.add_tensor(name, np.resize(values, (*outer, columns)))
            continue
        dtype = recipe.dtype if isinstance(recipe.dtype, DType) else recipe.dtype(name)
        count = values.size // dtype.block
        if dtype in _CODES:
            data = _k_quants(rng, dtype, count, deviation)
        elif dtype.name.upper() in GRID_TYPES:
            data = _random_blocks(rng, dtype, count, deviation)
        else:
            data = dtype.encode(values)
        data = np.resize(data, (*outer, dtype.nbytes(columns)))
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType(dtype.id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)
