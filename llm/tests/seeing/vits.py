"""Tiny random models with a CLIP or SigLIP tower: whole folders, and GGUF files with an mmproj."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from opdock_llm import Image, Model
from opdock_testing.cases import FAMILIES, changed
from opdock_testing.conversion import convert
from opdock_testing.folders import random_tensors, write_folder

from .models import picture, saved
from .prompts import turned

RECORD = Path(__file__).with_name("vit_logits.json")
"""The `summary` of each model's logits for its `chat`, by transformers in float64."""

MERGES = ("Ċ Ċ", "ĊĊ Ċ")
"""Newlines merge, so it matters where the text around an image is cut."""
_CELLS = [(row, column) for row in range(1, 7) for column in range(1, 7)]
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<image>", "<end_of_utterance>"]
CONTROLS += ["<start_of_image>", "<end_of_image>", "<fake_token_around_image>", "<global-img>"]
CONTROLS += ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
CONTROLS += [f"<|img_row_{row}_col_{column}|>" for row, column in _CELLS]
CONTROLS += [f"<row_{row}_col_{column}>" for row, column in _CELLS if row < 3]  # Others are text.
IDS = {text: 256 + len(MERGES) + at for at, text in enumerate(CONTROLS)}
PLACEHOLDER = IDS["<image>"]


class Seer(NamedTuple):
    config: dict
    images: dict
    """The settings of its image processor."""
    processor: dict
    keys: dict
    """What llama.cpp's converter for it adds to an mmproj file, after `clip.`."""

    def but(self, config=(), vision=(), images=(), processor=(), keys=()):
        config = changed(self.config, dict(config))
        config["vision_config"] = changed(config["vision_config"], dict(vision))
        rest = zip(self[1:], (images, processor, keys), strict=True)
        return Seer(config, *(changed(old, dict(new)) for old, new in rest))


def _config(kind, family, tower, outer, **vision):
    text = FAMILIES[family] | {"vocab_size": max(IDS.values()) + 1, "max_position_embeddings": 4096}
    vision |= {"model_type": tower, "hidden_size": 32, "intermediate_size": 48}
    vision = {"num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4} | vision
    placeholder = "image_token_id" if kind in ("idefics3", "lfm2_vl") else "image_token_index"
    config = {"model_type": kind, "text_config": text, "vision_config": vision, **outer}
    return config | {"tie_word_embeddings": text["tie_word_embeddings"], placeholder: PLACEHOLDER}


def _images(kind, **settings):
    colours = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
    return {"image_processor_type": f"{kind}ImageProcessor", **colours, **settings}


_SQUARE, _GRIDS = {"height": 16, "width": 16}, [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_CROP = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
_LLAVA = {"patch_size": 4, "num_additional_image_tokens": 1}
_LLAVA |= {"vision_feature_select_strategy": "default", "processor_class": "LlavaProcessor"}
_LEGACY = {"projector_type": "mlp", "has_llava_projector": True, "use_gelu": False}

MODELS = {
    "gemma3": Seer(
        _config(
            "gemma3",
            "gemma3",
            "siglip_vision_model",
            {"mm_tokens_per_image": 16, "boi_token_index": IDS["<start_of_image>"]},
            image_size=32,
            vision_use_head=False,
        ),
        _images("Gemma3", size={"height": 32, "width": 32}, image_seq_length=16),
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        {"projector_type": "gemma3", "use_gelu": True, "vision.projector.scale_factor": 2},
    ),
    "smolvlm": Seer(
        _config("idefics3", "llama", "idefics3_vision", {"scale_factor": 2}, image_size=16),
        _images("Idefics3", size={"longest_edge": 48}, max_image_size={"longest_edge": 16}),
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {"projector_type": "idefics3", "use_gelu": True, "vision.projector.scale_factor": 2}
        | {"vision.preproc_image_size": 48},
    ),
    "lfm2": Seer(
        _config(
            "lfm2_vl",
            "lfm2",
            "siglip2_vision_model",
            {"projector_hidden_size": 40},
            num_patches=36,
            vision_use_head=False,
        ),
        _images("Lfm2Vl", encoder_patch_size=4, tile_size=24, max_tiles=6)
        | {"min_image_tokens": 4, "max_image_tokens": 12},
        {"processor_class": "Lfm2VlProcessor"},
        {"projector_type": "lfm2", "use_gelu": True, "vision.projector.scale_factor": 2}
        | {"vision.preproc_tile_size": 24, "vision.preproc_max_tiles": 6}
        | {"vision.image_min_pixels": 4 * 64, "vision.image_max_pixels": 12 * 64},
    ),
    "llava": Seer(
        _config("llava", "llama", "clip_vision_model", {}, image_size=16),
        _images("Llava", do_pad=True, **_CROP),
        _LLAVA,
        _LEGACY,
    ),
    "llava 1.6": Seer(
        _config(
            "llava_next",
            "llama",
            "clip_vision_model",
            {"image_grid_pinpoints": _GRIDS},
            image_size=16,
        ),
        _images("LlavaNext", image_grid_pinpoints=_GRIDS, **_CROP),
        _LLAVA | {"processor_class": "LlavaNextProcessor"},
        _LEGACY
        | {"vision.image_grid_pinpoints": np.ravel(_GRIDS).tolist()}
        | {"vision.image_aspect_ratio": "anyres", "vision.mm_patch_merge_type": "spatial_unpad"},
    ),
    "tinyllava": Seer(  # As in the published SigLIP, the patches do not fill the square.
        _config(
            "llava",
            "qwen2",
            "siglip_vision_model",
            {"vision_feature_select_strategy": "full"},
            image_size=18,
            vision_use_head=False,
        ),
        _images("Siglip", size={"height": 18, "width": 18}),
        _LLAVA | {"vision_feature_select_strategy": "full", "num_additional_image_tokens": 0},
        _LEGACY | {"vision.image_aspect_ratio": "square"},
    ),
}


def template(model):
    image = "<start_of_image>" if model.config["model_type"] == "gemma3" else "<image>"
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
    )


def asking(*parts):
    """A chat of texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def parts():
    """Two images that touch, of which one lies on its side, and a small grey one among newlines."""
    grey = picture(2, 9, 5).convert("L")
    return [turned(picture(0, 131, 90)), saved(picture(1, 70, 23)), "\na\n", saved(grey), "\nb"]


def seen(path, items=None, device="cpu", **options):
    """A chat's prompt as transformers spells it, where each item of it ends, and their logits."""
    with Model.load(path, device, threads=1, **{"kv_type": "f32"} | options) as model:
        prompt, ids, ends = model.encode_chat(asking(*items or parts())), [], []
        for item in prompt:
            ids += item._ids.tolist() if isinstance(item, Image) else [item]
            ends.append(len(ids) - 1)
        return ids, ends, model.logits(prompt)


def recorded(name):
    return np.array(json.loads(RECORD.read_text())[name])


def folder_of(path, model, edit=dict):
    """In the layout of the published folders, which transformers 4 wrote."""
    config, kind = model.config, model.config["model_type"]
    stem = {"idefics3": "model.text_model.", "lfm2_vl": "model.language_model."}.get(kind)
    tensors = {
        name.replace("model.", stem, 1) if stem else f"language_model.{name}": x
        for name, x in random_tensors(config["text_config"]).items()
    }
    tensors |= {"model." * bool(stem) + name: x for name, x in tower_tensors(config).items()}
    write_folder(path, config, edit(tensors))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    settings |= {"eos_token": "</s>", "pad_token": "</s>"}
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    files = {
        "tokenizer": _tokenizer(),
        "tokenizer_config": settings
        | {"extra_special_tokens": special | {"image_token": "<image>"}},
        "preprocessor_config": model.images,
        "processor_config": model.processor,
        "chat_template": {"chat_template": template(model)},
    }
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def _tokenizer():
    alphabet = gguf.vocab.bytes_to_unicode()
    pieces = [alphabet[byte] for byte in range(256)] + [x.replace(" ", "") for x in MERGES]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": x, "special": True, **flags} for x, id in IDS.items()
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES},
    }


def text_gguf(write_gguf, byte_level_metadata, model, keys=(), tensors=()):
    text = model.config["text_config"]
    architecture, settings, own = convert(text, random_tensors(text))
    metadata = {f"{architecture}.{key}": x for key, x in (settings | dict(keys)).items()}
    metadata |= byte_level_metadata(MERGES, CONTROLS, add_bos_token=False)
    metadata["tokenizer.chat_template"] = template(model)
    own = {name: np.ascontiguousarray(x) for name, x in (own | dict(tensors)).items()}
    return write_gguf(metadata, own, architecture=architecture)


def vision_keys(model):
    vision = model.config["vision_config"]
    clip = vision["model_type"] == "clip_vision_model"
    return {
        "vision.image_size": vision.get("image_size", 256),
        "vision.patch_size": vision["patch_size"],
        "vision.embedding_length": vision["hidden_size"],
        "vision.feed_forward_length": vision["intermediate_size"],
        "vision.block_count": vision["num_hidden_layers"],
        "vision.attention.head_count": vision["num_attention_heads"],
        "vision.attention.layer_norm_epsilon": 1e-5 if clip else 1e-6,
    }


def mmproj(write_gguf, model, edit=dict):
    """As llama.cpp's converters write it. LLaVA's drops the last layer, and swaps FFN names."""
    keys = vision_keys(model) | {"has_vision_encoder": True}
    keys |= {f"vision.{name}": model.images[name] for name in ("image_mean", "image_std")}
    legacy = model.config["model_type"].startswith("llava")
    tensors = dict(_converted(*each, legacy) for each in tower_tensors(model.config).items())
    if legacy:
        features = model.keys.get("vision.feature_layer", [keys["vision.block_count"] - 1])
        keys["vision.block_count"] = count = max(features)
        unused = re.compile(rf"v\.(post_ln|blk\.[{count}-9])\.")
        tensors = swapped({name: x for name, x in tensors.items() if not unused.match(name)})
    metadata = {f"clip.{key}": x for key, x in (keys | model.keys).items()}
    tensors = {name: np.ascontiguousarray(x) for name, x in edit(tensors).items()}
    return write_gguf(metadata, tensors, architecture="clip")


def swapped(tensors):
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("|".join(other), lambda x: other[x[0]], k): x for k, x in tensors.items()}


_NAMES = {
    r"^.*vision_model\.(embeddings\.)?": "v.",
    r"encoder\.layers": "blk",
    "_embedding": "_embd",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    "layer_norm(?=[12])|laye?rnorm": "ln",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"connector\.modality_projection\.proj": "mm.model.fc",
    r"multi_modal_projector\.(mm_)?": "mm.",
    "_weight": ".weight",
    r"mm\.layer_norm": "mm.input_norm",
    "^image_newline": "model.image_newline",
}


def _converted(name, x, legacy):
    name = name.replace("linear_1", "0" if legacy else "1").replace("linear_2", "2")
    for old, new in _NAMES.items():
        name = re.sub(old, new, name)
    if name == "v.patch_embd.weight" and x.ndim == 2:
        x = x.reshape(len(x), side := int((x.shape[1] / 3) ** 0.5), side, 3).transpose(0, 3, 1, 2)
    return name, x + ("soft_emb_norm" in name)


def tower_tensors(config):
    """Matrices keep the size of what they multiply, and no norm or bias is neutral."""
    rng, tensors = np.random.RandomState(5), {}
    for name, shape in sorted(_shapes(config).items()):
        x = rng.standard_normal(shape)
        if len(shape) > 1:
            x /= 2 if "position" in name else np.sqrt(x[0].size)
        else:
            x = 0.2 * x + (name.endswith("weight") and "soft_emb" not in name)
        tensors[name] = x.astype(np.float32)
    return tensors


def _affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _shapes(config):
    kind, vision = config["model_type"], config["vision_config"]
    width, inner, patch = (vision[x] for x in ("hidden_size", "intermediate_size", "patch_size"))
    layer = _affine("layer_norm1", width) | _affine("layer_norm2", width)
    layer |= _affine("mlp.fc1", inner, width) | _affine("mlp.fc2", width, inner)
    for part in "q", "k", "v", "out":
        layer |= _affine(f"self_attn.{part}_proj", width, width)
    kernel = (3 * patch**2,) if kind == "lfm2_vl" else (3, patch, patch)
    shapes = _affine("embeddings.patch_embedding", width, *kernel) | _affine(
        "post_layernorm", width
    )
    places = vision.get("num_patches") or (vision["image_size"] // patch) ** 2
    if clip := vision["model_type"] == "clip_vision_model":
        del shapes["embeddings.patch_embedding.bias"]
        shapes |= {"embeddings.class_embedding": (width,)} | _affine("pre_layrnorm", width)
    shapes["embeddings.position_embedding.weight"] = places + clip, width
    for at in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{at}.{name}": shape for name, shape in layer.items()}
    stem = "vision_model" if kind == "idefics3" else "vision_tower.vision_model"
    return {f"{stem}.{name}": shape for name, shape in shapes.items()} | _projector(config, width)


def _projector(config, width):
    kind, text = config["model_type"], config["text_config"]["hidden_size"]
    if kind == "idefics3":
        return {"connector.modality_projection.proj.weight": (text, 4 * width)}
    if kind == "gemma3":
        shapes = {"mm_input_projection_weight": (width, text), "mm_soft_emb_norm.weight": (width,)}
    elif kind == "lfm2_vl":
        inner = config["projector_hidden_size"]
        shapes = _affine("linear_1", inner, 4 * width) | _affine("linear_2", text, inner)
        if config.get("projector_use_layernorm", True):
            shapes |= _affine("layer_norm", 4 * width)
    else:
        features = np.size(config.get("vision_feature_layer", -2))
        shapes = _affine("linear_1", text, features * width) | _affine("linear_2", text, text)
    shapes = {f"multi_modal_projector.{name}": shape for name, shape in shapes.items()}
    return shapes | ({"image_newline": (text,)} if kind == "llava_next" else {})
