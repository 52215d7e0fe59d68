"""Random assistants for the tiny Gemma 4 models, in both forms."""

from pathlib import Path

import numpy as np

from opdock_testing.cases import FULL, SLIDING, changed
from opdock_testing.conversion import convert
from opdock_testing.folders import head_size, layer_setting, random_tensors, write_folder

RECORD = Path(__file__).with_name("assistants.json")
"""The `summary` of each assistant's logits, by transformers in float64."""
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}

_WIDTH = 32


def text_config(target):
    """Its heads are the target's last ones, as it reads their keys and values."""
    last = target["num_hidden_layers"] - 1
    heads = layer_setting(target, last, "num_key_value_heads")
    return target | {
        "hidden_size": _WIDTH,
        "intermediate_size": 64,
        "num_attention_heads": 2 * target["num_key_value_heads"],
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "per_layer_config": {
            "2": {"head_dim": head_size(target, last), "num_key_value_heads": heads}
        },
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
        "tie_word_embeddings": True,
    }


def _projections(target):
    rng, width = np.random.RandomState(4), target["hidden_size"]
    shapes = {
        "pre_projection.weight": (_WIDTH, 2 * width),
        "post_projection.weight": (width, _WIDTH),
    }
    return {
        name: (rng.standard_normal(shape) / np.sqrt(shape[1])).astype(np.float32)
        for name, shape in shapes.items()
    }


def assistant_folder(path, target, outer=(), edit=dict):
    text, rng = text_config(target), np.random.RandomState(5)
    config = {"model_type": "gemma4_assistant", "text_config": text, "tie_word_embeddings": True}
    config = changed(config | {"backbone_hidden_size": target["hidden_size"]}, dict(outer))
    tensors = random_tensors(text) | _projections(target)
    if count := config.get("num_centroids"):
        tensors["masked_embedding.centroids.weight"] = rng.randn(count, _WIDTH).astype(np.float32)
        tensors["masked_embedding.token_ordering"] = rng.permutation(text["vocab_size"])
    return write_folder(path, config, edit(tensors))


def assistant_gguf(write_gguf, target, metadata=()):
    """As llama.cpp's converter writes it: every block counts as one that predicts further."""
    text, name = text_config(target), "gemma4-assistant"
    _, keys, tensors = convert(text, random_tensors(text))
    keys |= {"embedding_length_out": target["hidden_size"], "nextn_predict_layers": 3}
    keys = {f"{name}.{key}": each for key, each in keys.items()} | dict(metadata)
    tensors |= {f"nextn.{key}": x for key, x in _projections(target).items()}
    return write_gguf(keys, tensors, architecture=name)
