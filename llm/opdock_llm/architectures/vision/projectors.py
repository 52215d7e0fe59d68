"""Finding the vision encoder for a text model, in an mmproj file or a Hugging Face folder."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from opdock import InputError, Weight
from opdock_llm.architectures.vision.encoder import Encoder, ImageTokens
from opdock_llm.architectures.vision.gemma3 import Gemma3Vision
from opdock_llm.architectures.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from opdock_llm.architectures.vision.idefics3 import Idefics3Vision
from opdock_llm.architectures.vision.lfm2 import Lfm2Vision
from opdock_llm.architectures.vision.llava import LlavaVision
from opdock_llm.architectures.vision.qwen35 import Qwen35Vision
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import Transformer
from opdock_llm.modeling.weights import reshaped

ENCODERS: tuple[type[Encoder], ...] = (
    Gemma3Vision,
    Gemma4Vision,
    Gemma4UnifiedVision,
    Idefics3Vision,
    Lfm2Vision,
    LlavaVision,
    Qwen35Vision,
)

_NO_ENCODER = "this is no projector, as it has no vision encoder"

Projector: TypeAlias = str | os.PathLike[str] | bool
"""A path or a hub name. True is the model's own, if it has one that opdock can run."""


def open_encoder(projector: Projector, text: Architecture, sizes: ImageTokens) -> Encoder | None:
    if not isinstance(projector, str | os.PathLike | bool):
        raise InputError(f"mmproj is a path, a hub name, True or False, not {projector!r:.40}")
    if not isinstance(text, Transformer) and not isinstance(projector, bool):
        raise InputError(f"{projector}: no projector matches a model of {text.names[0]}")
    if not isinstance(text, Transformer) or projector is False:
        return None
    model, encoder = text.scope.checkpoint.file, None
    if projector is not True:
        file = open_model(projector, check=lambda settings: _matching_family(settings, text))
        if not (encoder := _encoder(file, text, sizes)):
            raise InputError(f"{file.path}: {_NO_ENCODER}")
    elif has_tower(model):
        try:
            encoder = _encoder(model, text, sizes)
        except InputError as error:
            warnings.warn(f"{error}; so the model loads without its vision tower", stacklevel=2)
    if encoder and encoder.output_width != text.scope.width:
        name = "its vision tower (see --no-mmproj)" if projector is True else projector
        widths = f"{encoder.output_width} wide, and the model's are {text.scope.width}"
        raise InputError(f"{model.path}: {name} does not match it: its embeddings are {widths}")
    return encoder


def has_tower(model: GgufFile | Folder) -> bool:
    """Whether a model's own settings name a tower of a kind that opdock runs."""
    return _family(model) is not None


def _encoder(file: GgufFile | Folder, text: Transformer[Any], sizes: ImageTokens) -> Encoder | None:
    """The file's vision encoder, or None if it has no weights for one."""
    family = _matching_family(file, text)
    if not (own := _vision_part(file, family)).weights:
        return None
    own = family.adapt(own)
    part = ModelFile(replace(own, weights=_flattened(own.weights)))
    encoder = family(part, text.scope.checkpoint, sizes)
    part.refuse_unused()
    return encoder


def _matching_family(file: GgufFile | Folder, text: Transformer[Any]) -> type[Encoder]:
    """The family of a projector, which must be one for `text`. Its weights need not be there."""
    family, kind, model = _family(file), _kind(file), text.scope.checkpoint
    if not isinstance(kind, str):
        raise InputError(f"{file.path}: {_NO_ENCODER}")
    if family is None:
        known = ", ".join(
            x.projector if isinstance(file, GgufFile) else x.model_types[0] for x in ENCODERS
        )
        raise InputError(f"{file.path}: unknown projector {kind!r:.40}; opdock runs {known}")
    if not isinstance(text, family.family):
        names = f"{family.family.names[0]}, and not {model.architecture}"
        raise InputError(f"{file.path}: it does not match {model.file.path}: it is for {names}")
    return family


def _family(file: GgufFile | Folder) -> type[Encoder] | None:
    return next((x for x in ENCODERS if _kind(file) in (x.projector, *x.model_types)), None)


def _kind(file: GgufFile | Folder) -> object:
    if isinstance(file, Folder):
        return file.config.get("model_type") if file.config.get("vision_config") else None
    if "gemma3.vision.block_count" in file.metadata:  # ollama's model, with its tower inside.
        return Gemma3Vision.projector
    # A file with no audio encoder has this key, except for the first ones, which were all LLaVA's.
    oldest = LlavaVision.projector if file.metadata.get("clip.has_llava_projector") else None
    only = file.metadata.get("clip.projector_type", oldest)
    return file.metadata.get("clip.vision.projector_type", only)


def _vision_part(file: GgufFile | Folder, family: type[Encoder]) -> GgufFile | Folder:
    """The encoder as if it were a model of its own, without any audio encoder beside it."""
    if isinstance(file, GgufFile):
        own = (x for x in file.weights if x.startswith(("v.", "mm.", "model.image_newline")))
        named = {x.removeprefix("v.").removeprefix("model."): file.weights[x] for x in own}
        metadata = {**file.metadata, "general.architecture": "clip.vision"}
        return replace(file, metadata=metadata, weights=named)
    named = {}
    for pattern, name in family.names.items():
        whole = re.compile(rf"(?:model\.)?{pattern}(?P<suffix>\.\w+)?")
        found = ((whole.fullmatch(key), weight) for key, weight in file.weights.items())
        named |= {match.expand(rf"{name}\g<suffix>"): weight for match, weight in found if match}
    if not isinstance(given := file.config["vision_config"], Mapping):
        raise InputError(f"{file.path}: vision_config in config.json must be an object")
    config = {key: file.config.get(key) for key in family.outer_settings}
    config |= {**family.defaults, **given, "model_type": family.projector}
    config["outer_model_type"] = file.config["model_type"]
    if "depth" in config:
        config["num_hidden_layers"] = config["depth"]
    config["processor"] = _processor(file) if named else None
    return replace(file, config=config, weights={f"model.{k}": x for k, x in named.items()})


def _processor(folder: Folder) -> object:
    """The processor's settings. Older folders keep those for images in a file of their own."""
    outer = folder.read_json("processor_config.json")
    inner = outer.get("image_processor") or folder.read_json("preprocessor_config.json")
    return outer | inner if isinstance(inner, dict) else inner


def _flattened(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The patch embedding as a matrix, which a convolution whose stride is its size amounts to."""
    return {
        name: reshaped(x, x.shape[0], math.prod(x.shape[1:])) if "patch_embd.weight" in name else x
        for name, x in weights.items()
    }
