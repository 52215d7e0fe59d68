"""The first step of loading: a description of a model, its drafter and its vision tower."""

import contextlib
import os
import warnings
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any

from opdock import DType, InputError, dtypes
from opdock_llm.architectures import gemma4_assistant, qwen35_mtp
from opdock_llm.architectures.vision.encoder import Encoder, ImageTokens
from opdock_llm.architectures.vision.projectors import Projector, open_encoder
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.modeling.architecture import (
    Architecture,
    DraftHead,
    architecture_of,
    check_generates,
    family_of,
)
from opdock_llm.modeling.cache_layout import PAGE_SIZE
from opdock_llm.modeling.lora import Adapters
from opdock_llm.modeling.lora_matching import Lora, open_adapters
from opdock_llm.modeling.model_file import QUANT_TYPES, ModelFile
from opdock_llm.modeling.pooling import Pooling
from opdock_llm.modeling.pooling_files import read_pooling
from opdock_llm.modeling.rope_overrides import RopeOverrides
from opdock_llm.planning.drafting import Drafting
from opdock_llm.tokenizer import list_same_tokens, read_vocabulary

KV_TYPES = tuple(dtype.name for dtype in dtypes.CACHE_TYPES)

_PADDING = 128
"""The sizes of one family pad their embeddings differently, by up to this many rows."""


@dataclass(frozen=True)
class ModelParts:
    """Parts that match each other. Their weights have been found, but not read."""

    file: GgufFile | Folder
    architecture: Architecture
    kv_type: DType
    encoder: Encoder | None = None
    drafting: Drafting = field(default_factory=Drafting)
    drafter: Architecture | None = None
    """A draft model, or a head that drafts from the model's own cache."""
    page_size: int = PAGE_SIZE
    pooling: Pooling | None = None
    adapters: Adapters = field(default_factory=Adapters)

    @property
    def head(self) -> DraftHead | None:
        return self.drafter if isinstance(self.drafter, DraftHead) else None

    @property
    def gguf_names(self) -> abc.Mapping[str, str]:
        return ModelFile(self.file, dialect=self.architecture.dialect).gguf_names


def open_parts(
    model: str | os.PathLike[str],
    *,
    kv_type: str = "f16",
    quant: str | None = None,
    drafting: Drafting | None = None,
    metadata: abc.Mapping[str, Any] | None = None,
    rope: RopeOverrides | None = None,
    context: int | None = None,
    mmproj: Projector = False,
    image_tokens: ImageTokens | None = None,
    pooling: str | None = None,
    embd_normalize: int | None = None,
    lora: Lora | None = None,
) -> ModelParts:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path or a hub name, not {model!r:.40}")
    if not isinstance(drafting := drafting or Drafting(), Drafting):
        raise InputError(f"drafting must be a Drafting, not {drafting!r:.40}")
    if not isinstance(rope := rope or RopeOverrides(), RopeOverrides):
        raise InputError(f"rope must be a RopeOverrides, not {rope!r:.40}")
    kv = type_among("kv_type", kv_type, KV_TYPES)
    weights = None if quant is None else type_among("quant", quant, QUANT_TYPES)
    # The checks refuse a model on the hub before its weights download.
    file = open_model(model, check=lambda settings: family_of(ModelFile(settings)))
    file = _with_metadata(file, metadata) if metadata else file
    architecture = architecture_of(ModelFile(file, weights, rope=rope, context=context))
    text_model = ModelFile(file, dialect=architecture.dialect)
    pooled = read_pooling(text_model, architecture, pooling, embd_normalize)
    if drafting.ngram or drafting.mtp or drafting.model is not None:
        check_generates(architecture)
    encoder = open_encoder(mmproj, architecture, image_tokens or ImageTokens())
    adapters = open_adapters(
        lora, text_model, architecture, sees=bool(encoder), scores_by_head=pooled.scores_by_head
    )
    drafter: Architecture | None = None
    if drafting.model is not None:
        draft = ModelFile(
            open_model(drafting.model, check=_check_drafter), weights, rope=rope, context=context
        )
        if draft.is_assistant:
            drafter = gemma4_assistant.assistant_of(draft, architecture)
        elif qwen35_mtp.is_head_alone(draft):
            drafter = qwen35_mtp.head_of(draft, architecture)
        else:
            check_generates(drafter := architecture_of(draft), "the drafter")
        _check_vocabulary(draft, drafter.vocab_size, file, architecture.vocab_size)
    elif drafting.mtp:
        drafter = qwen35_mtp.head_of(ModelFile(file, weights, rope=rope), architecture)
    return ModelParts(
        file, architecture, kv, encoder, drafting, drafter, pooling=pooled, adapters=adapters
    )


def type_among(option: str, name: str, choices: abc.Sequence[str]) -> DType:
    if str(name).lower() not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {name!r}")
    return dtypes.named(str(name))


def _with_metadata(file: GgufFile | Folder, overrides: abc.Mapping[str, Any]) -> GgufFile:
    if not isinstance(file, GgufFile):
        raise InputError(f"--override-kv is for GGUF files; edit config.json in {file.path}")
    prefixes = {key.partition(".")[0] for key in file.metadata}
    for key, value in overrides.items():
        if type(value) is not (kind := type(file.metadata.get(key, value))):
            raise InputError(f"--override-kv: {key} has the type {kind.__name__} in {file.path}")
        if key.partition(".")[0] not in prefixes:
            known = ", ".join(sorted(prefixes))
            cause = f"{key} has no effect, as this model's keys start with {known}"
            warnings.warn(f"--override-kv: {cause}", stacklevel=2)
    return replace(file, metadata={**file.metadata, **overrides})


def _check_drafter(settings: GgufFile | Folder) -> None:
    file = ModelFile(settings)
    (gemma4_assistant.check_kind if file.is_assistant else family_of)(file)


def _check_vocabulary(
    draft: ModelFile, size: int, model: GgufFile | Folder, model_size: int
) -> None:
    """The same ids must be the same text. Where a file has no tokenizer, the sizes must agree."""
    slack, pieces = 0, list[abc.Sequence[bytes]]()
    with contextlib.suppress(InputError):
        if not list_same_tokens(draft.file, model):
            pieces = [read_vocabulary(each).pieces for each in (draft.file, model)]
        slack = _PADDING
    needs = "a drafter needs the model's vocabulary"
    if abs(size - model_size) > slack:
        draft.fail(f"{needs} of {model_size} tokens, and it has {size}")
    for token, (ours, theirs) in enumerate(zip(*pieces, strict=False)):
        if ours != theirs and ours and theirs:  # Files differ in which tokens render as nothing.
            own, other = (text.decode(errors="backslashreplace") for text in (ours, theirs))
            draft.fail(
                f"{needs}, but its token {token} is {own!r:.40}, and the model's is {other!r:.40}"
            )
