"""From a user's wishes to drafters that match the model."""

import contextlib
import functools
import math
from collections import abc
from dataclasses import replace

from opdock import DType, InputError, OutOfMemoryError
from opdock_llm.architectures.gemma4_assistant import Gemma4Assistant
from opdock_llm.drafting.assistant import Assistant
from opdock_llm.drafting.draft_model import DraftModel
from opdock_llm.drafting.drafter import Drafter
from opdock_llm.drafting.lookup import Lookup
from opdock_llm.drafting.settings import Drafting
from opdock_llm.drafting.speculator import Speculator
from opdock_llm.engine.decoder import Decoder
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.loading.limits import ALL_FREE, Limits
from opdock_llm.loading.opening import decoder_beside
from opdock_llm.modeling.architecture import Architecture, architecture_of, family_of
from opdock_llm.modeling.checkpoint import Checkpoint
from opdock_llm.tokenizer import read_vocabulary

_PADDING = 128
"""The sizes of one family pad their embeddings differently, by up to this many rows."""
_RECURRENT_WEIGHT = 16
"""A recurrent state is in f32, and a draft has one for each of its tokens."""


class DrafterLoader:
    """Reads the drafter's file once, for all the placements of the model that are tried."""

    def __init__(self, settings: Drafting, quant: DType | None) -> None:
        self._settings, self._quant = settings, quant
        self._architecture: Architecture | None = None
        self._speculator: Speculator | None = None

    def equip(self, target: Decoder) -> None:
        """Set room aside in `target` for the drafters, whose weights are not loaded yet."""
        settings = self._settings
        drafters: list[Drafter] = [Lookup(target.architecture.vocab_size)] if settings.ngram else []
        if settings.model is not None:
            try:
                drafters.append(self._model(target))
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"with the drafter {settings.model}, {error}") from None
        if drafters:
            self._speculator = Speculator(target, drafters, settings)

    def speculator(self, model: GgufFile | Folder, vocab_size: int) -> Speculator | None:
        """That of the decoder that was equipped last."""
        if self._architecture:
            _check_vocabulary(self._checkpoint, self._architecture.vocab_size, model, vocab_size)
        return self._speculator

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        assert self._settings.model is not None
        return Checkpoint(open_model(self._settings.model, check=_check_drafter), self._quant)

    def _model(self, target: Decoder) -> Drafter:
        own = self._architecture or _drafter_of(self._checkpoint, target.architecture)
        self._architecture, confidence = own, self._settings.min_probability
        if isinstance(own, Gemma4Assistant):
            return Assistant(own, target, confidence)
        decoder = decoder_beside(target, own, _share_budget(target, own))
        return DraftModel(decoder, target.architecture.vocab_size, confidence)


def _check_drafter(file: GgufFile | Folder) -> None:
    """Refuse a drafter of a kind that opdock does not run. Its weights need not be there."""
    c = Checkpoint(file)
    if not c.is_assistant:
        family_of(c)
    elif c.kind not in Gemma4Assistant.names:
        c.fail(f"unknown drafter {c.kind!r}; opdock runs {', '.join(Gemma4Assistant.names)}")


def _drafter_of(c: Checkpoint, target: Architecture) -> Architecture:
    if not c.is_assistant:
        return architecture_of(c)
    _check_drafter(c.file)
    c = replace(c, dialect=Gemma4Assistant.dialect)
    assistant = Gemma4Assistant(c, target)
    c.refuse_unused()
    return assistant


def _check_vocabulary(c: Checkpoint, size: int, model: GgufFile | Folder, model_size: int) -> None:
    """The same ids must be the same text. Where a file has no tokenizer, the sizes must do."""
    slack, pieces = 0, list[abc.Sequence[bytes]]()
    with contextlib.suppress(InputError):
        pieces = [read_vocabulary(each).pieces for each in (c.file, model)]
        slack = _PADDING
    if abs(size - model_size) > slack:
        c.fail(f"a drafter needs the model's vocabulary of {model_size} tokens, and it has {size}")
    for token, (ours, theirs) in enumerate(zip(*pieces, strict=False)):
        if ours != theirs and ours and theirs:  # Files differ in which tokens render as nothing.
            own, other = (text.decode(errors="backslashreplace") for text in (ours, theirs))
            c.fail(
                f"a drafter needs the model's vocabulary, but its token {token} is {own!r:.40}, "
                f"and the model's is {other!r:.40}"
            )


def _share_budget(target: Decoder, draft: Architecture) -> Limits:
    """The limits of a draft model. A budget that the user gave in bytes is for the two together."""
    memory = target.memory
    limits = replace(memory.limits, cache_ram=0, fit=True, context=memory.sizing.tokens)
    if limits.context and limits.state_budget is None:
        return limits
    length = min(memory.longest(), draft.context_length)
    own, targets = (_values(each, length) for each in (draft, target.architecture))
    stated = None if limits.state_budget == ALL_FREE else limits.state_budget
    share = (stated or memory.budget) * own // (own + targets)
    memory.cede(share)
    return replace(limits, state_budget=share)


def _values(architecture: Architecture, length: int) -> int:
    """The size of a sequence's state, near enough, in the values of a cache."""
    caches, states = architecture.caches.values(), architecture.recurrences.values()
    paged = (
        x.heads * (x.key_size + x.value_size) * min(length, x.window or length) for x in caches
    )
    return sum(paged) + _RECURRENT_WEIGHT * sum(map(math.prod, states))
