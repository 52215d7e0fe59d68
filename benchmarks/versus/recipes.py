"""Random models with the widths of published ones, as GGUF files with no vocabulary."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from opdock import DType, dtypes

Shapes = dict[str, tuple[int, ...]]

_DISTINCT_ROWS = 509
"""Of each matrix. The rest repeat them, so that a billion weights take seconds to make."""
_EXACT = ("ffn_gate_inp.weight", "ssm_conv1d.weight")


class Recipe(NamedTuple):
    architecture: str
    dtype: DType
    settings: dict[str, int | list[int]]
    outside: Shapes
    layers: list[Shapes]


def _attention(width: int, heads: int, kv_heads: int, size: int, gated: bool = False) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * size * (1 + gated), width),
        **{f"attn_{part}.weight": (kv_heads * size, width) for part in "kv"},
        **{f"attn_{part}_norm.weight": (size,) for part in "qk"},
        "attn_output.weight": (width, heads * size),
    }


def _common(width: int, heads: int, kv_heads: int, size: int) -> dict[str, int | list[int]]:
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


MODELS = {"experts-Q4_0": _experts, "deltanet-Q8_0": _deltanet}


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
    for key, value in recipe.settings.items():
        if isinstance(value, list):
            writer.add_array(f"{recipe.architecture}.{key}", value)
        else:
            writer.add_uint32(f"{recipe.architecture}.{key}", value)

    shapes = recipe.outside | {"output_norm.weight": (width,)}
    for at, layer in enumerate(recipe.layers):
        shapes |= {f"blk.{at}.{name}": shape for name, shape in layer.items()}
    for name, (*outer, columns) in shapes.items():
        if not outer:
            writer.add_tensor(name, np.full(columns, -0.05 if "ssm_a" in name else 1, np.float32))
            continue
        rows = min(math.prod(outer), _DISTINCT_ROWS)
        values = rng.standard_normal((rows, columns), np.float32)
        values *= 1 if name == "token_embd.weight" else columns**-0.5
        if name.endswith(_EXACT):
            writer.add_tensor(name, np.resize(values, (*outer, columns)))
        else:
            data = np.resize(recipe.dtype.encode(values), (*outer, recipe.dtype.nbytes(columns)))
            kind = gguf.GGMLQuantizationType[recipe.dtype.name.upper()]
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)
