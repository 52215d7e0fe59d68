"""Tiny random models for the soak: one with sliding windows, and one with recurrent layers."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

WIDTH, VOCAB, CONTEXT = 64, 259, 1024

Shapes = dict[str, tuple[int, ...]]

_SETTINGS = {
    "block_count": 2,
    "context_length": CONTEXT,
    "embedding_length": WIDTH,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "rope.freq_base": 1e4,
}
_FFN: Shapes = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    **{f"ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
}
_ATTENTION: Shapes = {
    **{f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "output")},
    **{f"attn_{name}.weight": (32, WIDTH) for name in "kv"},
    **{f"attn_{name}_norm.weight": (32,) for name in "qk"},
}


def write_sliding(path: Path, seed: int = 0) -> Path:
    layer = _FFN | _ATTENTION | {"ffn_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
    settings = {"attention.sliding_window": 96, "attention.sliding_window_pattern": 2}
    return _write(path, "gemma3", settings, [layer, layer], seed)


def write_recurrent(path: Path) -> Path:
    delta: Shapes = {
        "attn_qkv.weight": (3 * WIDTH, WIDTH),
        "ssm_conv1d.weight": (3 * WIDTH, 4),
        "ssm_norm.weight": (32,),
        **dict.fromkeys(["attn_gate.weight", "ssm_out.weight"], (WIDTH, WIDTH)),
        **dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight"], (2, WIDTH)),
        **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (2,)),
    }
    sizes = {"conv_kernel": 4, "state_size": 32, "group_count": 2, "time_step_rank": 2}
    settings = {f"ssm.{key}": x for key, x in (sizes | {"inner_size": WIDTH}).items()}
    gated = _FFN | _ATTENTION | {"attn_q.weight": (2 * WIDTH, WIDTH)}
    return _write(path, "qwen35", settings | {"full_attention_interval": 2}, [_FFN | delta, gated])


def _write(
    path: Path, family: str, settings: dict[str, int], layers: list[Shapes], seed: int = 0
) -> Path:
    alphabet = gguf.vocab.bytes_to_unicode()
    vocabulary: dict[str, Any] = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*map(alphabet.get, range(256)), "th", "<|im_start|>", "<|im_end|>"],
        "token_type": [1] * 257 + [3, 3],
        "merges": ["t h"],
        "eos_token_id": VOCAB - 1,
    }
    metadata = {f"{family}.{key}": value for key, value in (_SETTINGS | settings).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (VOCAB, WIDTH))
    shapes |= {"output_norm.weight": (WIDTH,)}
    shapes |= {f"blk.{at}.{name}": x for at, each in enumerate(layers) for name, x in each.items()}

    writer, rng = gguf.GGUFWriter(path, family), np.random.default_rng(seed)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in shapes.items():
        values = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        writer.add_tensor(name, values * np.float32(-0.02) if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
