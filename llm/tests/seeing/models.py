"""Tiny random models that see, as a Hugging Face folder or as a GGUF file with its mmproj."""

import functools
import io
import json
import re

import gguf
import numpy as np
import PIL.Image
import safetensors.numpy

from opdock_testing.cases import FAMILIES, changed
from opdock_testing.conversion import convert
from opdock_testing.folders import random_tensors, write_folder

from ..serving.models import CONTROLS, FIRST_ADDED

GEMMA_MARKERS = ["<|image>", "<|image|>", "<image|>"]
QWEN_MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
OPENING, PLACEHOLDER, CLOSING = (FIRST_ADDED + len(CONTROLS) + at for at in range(3))
VOCABULARY = CLOSING + 1

_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096}
_GEMMA_TEXT = _TEXT | {"vocab_size_per_layer_input": VOCABULARY, "sliding_window": 40}
_WHOLE = _GEMMA_TEXT | {"use_bidirectional_attention": "vision"}
_GEMMA_IDS = {"boi_token_id": OPENING, "image_token_id": PLACEHOLDER, "eoi_token_id": CLOSING}
_GEMMA_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "pooling_kernel_size": 3,
    "position_embedding_size": 1024,
}
_QWEN = {
    "vision_start_token_id": OPENING,
    "image_token_id": PLACEHOLDER,
    "vision_end_token_id": CLOSING,
    "vision_config": {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 64,
        "num_position_embeddings": 36,
    },
}


def _config(kind, text, **outer):
    tied = text["tie_word_embeddings"]
    return {"model_type": kind, "text_config": text, "tie_word_embeddings": tied, **outer}


CONFIGS = {
    "gemma4": _config(
        "gemma4",
        FAMILIES["gemma4"] | _GEMMA_TEXT,
        vision_config=_GEMMA_TOWER | {"use_clipped_linears": True},
        **_GEMMA_IDS,
    ),
    "gemma4moe": _config(
        "gemma4",
        FAMILIES["gemma4moe"] | _WHOLE,
        vision_config=_GEMMA_TOWER | {"standardize": True},
        **_GEMMA_IDS,
    ),
    "gemma4unified": _config(
        "gemma4_unified",
        changed(
            FAMILIES["gemma4moe"] | _WHOLE | {"model_type": "gemma4_unified_text"},
            dict.fromkeys(["enable_moe_block", "num_experts", "top_k_experts"]),
        ),
        vision_config={"patch_size": 4, "pooling_kernel_size": 3, "mm_posemb_size": 280}
        | {"mm_embed_dim": 32, "output_proj_dims": 32},
        **_GEMMA_IDS,
    ),
    "qwen35": _config("qwen3_5", FAMILIES["qwen35"] | _TEXT, **_QWEN),
    "qwen35moe": _config("qwen3_5_moe", FAMILIES["qwen35moe"] | _TEXT, **_QWEN),
}
"""As in the published models, the Gemma with an input for each layer clips and is causal."""

GEMMA_TOKENS = 70
"""The fewest that transformers' processor allows."""
QWEN_TOKENS = 4, 160


def _template(image):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
    )


def is_qwen(config):
    return config["model_type"].startswith("qwen")


def processor(config):
    vision = config["vision_config"]
    if not is_qwen(config):
        sizes = {key: vision[key] for key in ("patch_size", "pooling_kernel_size")}
        plain = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        kind = "Gemma4" + "Unified" * ("mm_embed_dim" in vision) + "ImageProcessor"
        return sizes | plain | {"max_soft_tokens": GEMMA_TOKENS, "image_processor_type": kind}
    least, most = (tokens * (2 * vision["patch_size"]) ** 2 for tokens in QWEN_TOKENS)
    return {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "patch_size": vision["patch_size"],
        "size": {"shortest_edge": least, "longest_edge": most},
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
    }


def folder_of(path, config, edit=dict):
    """As the published ones: the text model under `language_model`, and a processor's settings."""
    text = random_tensors(config["text_config"])
    tensors = {re.sub(r"^model\.", "model.language_model.", name): x for name, x in text.items()}
    write_folder(path, config, {})  # It would give the scalars an axis.
    tensors = edit(tensors | tower_tensors(config))
    safetensors.numpy.save_file(tensors, path / "model.safetensors", {"format": "pt"})
    if is_qwen(config):
        (path / "preprocessor_config.json").write_text(json.dumps(processor(config)))
    else:
        settings = {"image_processor": processor(config)}
        (path / "processor_config.json").write_text(json.dumps(settings))
    return path


def text_gguf(write_gguf, byte_level_metadata, config, template=None):
    """It has a vocabulary with its family's markers, and a template that writes them."""
    text, markers = config["text_config"], QWEN_MARKERS if is_qwen(config) else GEMMA_MARKERS
    kind = text["model_type"].replace("_unified", "")
    architecture, keys, tensors = convert(text | {"model_type": kind}, random_tensors(text))
    keys["feed_forward_length"] = text["intermediate_size"]
    if text.get("use_double_wide_mlp"):
        gates = (tensors[f"blk.{at}.ffn_gate.weight"] for at in range(keys["block_count"]))
        keys["feed_forward_length"] = list(map(len, gates))
    if shared := text.get("shared_expert_intermediate_size"):
        keys["expert_shared_feed_forward_length"] = shared
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= byte_level_metadata(controls=CONTROLS + markers)
    own = _template("".join(markers) if is_qwen(config) else markers[1])
    metadata["tokenizer.chat_template"] = template or own
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    return write_gguf(metadata, tensors, architecture=architecture)


def mmproj(write_gguf, config, changes=(), edit=dict):
    """With the keys, names and layouts that llama.cpp's converter gives it."""
    vision, settings = config["vision_config"], processor(config)
    layers = vision.get("depth") or vision.get("num_hidden_layers", 0)
    keys = {
        "image_size": 224,
        "patch_size": vision["patch_size"],
        "embedding_length": vision.get("hidden_size") or vision["mm_embed_dim"],
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": layers,
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": config["text_config"]["hidden_size"],
        "image_mean": settings["image_mean"],
        "image_std": settings["image_std"],
    }
    metadata = {"general.type": "mmproj", "clip.has_vision_encoder": True}
    if is_qwen(config):
        side = int(vision["num_position_embeddings"] ** 0.5) * vision["patch_size"]
        keys |= {"image_size": side, "spatial_merge_size": 2}
        keys["is_deepstack_layers"] = [False] * layers
        metadata |= {"clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
    else:
        keys["projector_type"] = "gemma4v" if layers else "gemma4uv"
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items()}
    tensors = {}
    for name, x in tower_tensors(config).items():
        tensors |= _converted(name, np.atleast_1d(x), vision["patch_size"], layers)
    tensors = {
        name: x if isinstance(x, tuple) else np.ascontiguousarray(x)
        for name, x in edit(tensors).items()
    }
    return write_gguf(changed(metadata, dict(changes)), tensors, architecture="clip")


def seeing_model(write_gguf, byte_level_metadata, name, template=None):
    """The paths of one of `CONFIGS` as a GGUF file, and of its mmproj."""
    config = CONFIGS[name]
    return text_gguf(write_gguf, byte_level_metadata, config, template), mmproj(write_gguf, config)


def sizes(name):
    """An mmproj file does not hold these, so `Model.load` needs them to equal the folder's."""
    least, most = QWEN_TOKENS if is_qwen(CONFIGS[name]) else (None, GEMMA_TOKENS)
    return {"image_min_tokens": least, "image_max_tokens": most}


def picture(seed, width=50, height=37):
    """Coarse blots under fine noise, so that both the place and the filter of a resize matter."""
    rng = np.random.RandomState(seed)
    blots = rng.randint(0, 192, (4, 4, 3))[np.arange(height) * 4 // height]
    pixels = blots[:, np.arange(width) * 4 // width] + rng.randint(0, 64, (height, width, 3))
    return PIL.Image.fromarray(pixels.astype(np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tower_tensors(config):
    """Matrices keep the size of what they multiply, no norm is neutral, and every clip bites."""
    rng, tensors = np.random.RandomState(4), {}
    shapes = _SHAPES[config["model_type"]](config["vision_config"], config["text_config"])
    for name, shape in sorted(shapes.items()):
        x = rng.standard_normal(shape)
        if not shape:
            x = (1.5 + 0.2 * x) * (1 if name.endswith("max") else -1)
        elif len(shape) == 1:
            x = 0.2 * x + (not name.endswith("bias"))
        else:
            x /= 2 if "pos" in name else np.sqrt(x[0].size)
        tensors[f"model.{name}"] = np.array(x / 2 if "q_norm" in name else x, np.float32)
    return tensors


def _affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _gemma_shapes(vision, text):
    width, inner, size = vision["hidden_size"], vision["intermediate_size"], vision["head_dim"]
    query, key_value = (vision[f"num_{x}_heads"] * size for x in ("attention", "key_value"))
    linears = {"self_attn.q": (query, width), "self_attn.o": (width, query)}
    linears |= {"self_attn.k": (key_value, width), "self_attn.v": (key_value, width)}
    linears |= {"mlp.gate": (inner, width), "mlp.up": (inner, width), "mlp.down": (width, inner)}
    layer = {f"{name}_proj.linear.weight": shape for name, shape in linears.items()}
    if vision.get("use_clipped_linears"):
        bounds = "input_min", "input_max", "output_min", "output_max"
        layer |= {f"{name}_proj.{bound}": () for name in linears for bound in bounds}
    norms = "input", "post_attention", "pre_feedforward", "post_feedforward"
    layer |= {f"{name}_layernorm.weight": (width,) for name in norms}
    layer |= {f"self_attn.{part}_norm.weight": (size,) for part in "qk"}
    shapes = {
        "patch_embedder.input_proj.weight": (width, 3 * vision["patch_size"] ** 2),
        "patch_embedder.position_embedding_table": (2, vision["position_embedding_size"], width),
    }
    for at in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{at}.{name}": shape for name, shape in layer.items()}
    if vision.get("standardize"):
        shapes |= {"std_bias": (width,), "std_scale": (width,)}
    shapes = {f"vision_tower.{name}": shape for name, shape in shapes.items()}
    return shapes | {"embed_vision.embedding_projection.weight": (text["hidden_size"], width)}


def _unified_shapes(vision, text):
    width, inputs = vision["mm_embed_dim"], 3 * (3 * vision["patch_size"]) ** 2
    shapes = _affine("patch_ln1", inputs) | _affine("patch_dense", width, inputs)
    shapes |= _affine("patch_ln2", width) | _affine("pos_norm", width)
    shapes["pos_embedding"] = vision["mm_posemb_size"], 2, width
    shapes = {f"vision_embedder.{name}": shape for name, shape in shapes.items()}
    return shapes | {"embed_vision.embedding_projection.weight": (text["hidden_size"], width)}


def _qwen_shapes(vision, _):
    width, inner, side = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    layer = _affine("norm1", width) | _affine("norm2", width)
    layer |= _affine("attn.qkv", 3 * width, width) | _affine("attn.proj", width, width)
    layer |= _affine("mlp.linear_fc1", inner, width) | _affine("mlp.linear_fc2", width, inner)
    shapes = _affine("patch_embed.proj", width, 3, 2, side, side) | _affine("merger.norm", width)
    shapes |= _affine("merger.linear_fc1", 4 * width, 4 * width)
    shapes |= _affine("merger.linear_fc2", vision["out_hidden_size"], 4 * width)
    shapes["pos_embed.weight"] = vision["num_position_embeddings"], width
    for at in range(vision["depth"]):
        shapes |= {f"blocks.{at}.{name}": shape for name, shape in layer.items()}
    return {f"visual.{name}": shape for name, shape in shapes.items()}


_SHAPES = {"gemma4": _gemma_shapes, "gemma4_unified": _unified_shapes}
_SHAPES |= dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _qwen_shapes)

_OWN_NAMES = {
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "visual.merger.norm": "v.post_ln",
    "vision_embedder.patch_ln1": "v.patch_norm.1",
    "vision_embedder.patch_ln2": "v.patch_norm.2",
    "vision_embedder.pos_norm": "v.patch_norm.3",
    "vision_embedder.patch_dense": "v.patch_embd",
    "vision_embedder.pos_embedding": "v.position_embd",
}
"""Those that the `gguf` package's table lacks."""
_SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
_name_map = functools.cache(gguf.get_tensor_name_map)


def _converted(name, x, patch, layers):
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    name = re.sub(r"^model\.(?=visual|vision_embedder)|\.linear(?=\.weight)", "", name)
    name += ".weight" * name.endswith(("embedding_table", "pos_embedding"))
    stem, _, suffix = name.rpartition(".")
    table = _name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    new = f"{_OWN_NAMES[stem]}.{suffix}" if stem in _OWN_NAMES else table.get_name(name, _SUFFIXES)
    if x.ndim == 5:  # A kernel for each frame.
        return {new: x[:, :, 0], f"{new}.1": x[:, :, 1]}
    if name.endswith("input_proj.weight"):
        x = x.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
    if "patch_ln1" in name or name.endswith("patch_dense.weight"):
        x = x.reshape(*x.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(x.shape)
    return {new: x.swapaxes(0, 1) if "pos_embedding" in name else x}
