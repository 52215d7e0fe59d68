"""What all routes share: the model, the user's settings, and the count of requests in flight."""

import asyncio
import time
from collections import abc
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opdock import InputError
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.shaping import Shaping
from opdock_llm.chat.template import CHATML
from opdock_llm.model import Model
from opdock_llm.modeling.lora import Scales
from opdock_llm.server.errors import ApiError, ContextError
from opdock_llm.server.generation import Generation
from opdock_llm.server.images import ImageMemory
from opdock_llm.server.metrics import Metrics
from opdock_llm.server.wire import LoraScale
from opdock_llm.tokenizer import TextStream

MAX_QUEUE = 128
"""The choices that may wait, beyond those that run."""
CHARACTERS_PER_TOKEN = 32
"""A prompt with more, for each token of the context, is refused without being tokenized."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: abc.Sequence[str]
    """The model's names. The first is the default."""
    sampling: abc.Mapping[str, Any] = field(default_factory=dict)
    """The sampling flags, which lie between a request's fields and the model's own defaults."""
    samplers: abc.Sequence[str] | None = None
    ignore_eos: bool = False
    max_tokens: int = -1
    template_options: abc.Mapping[str, Any] = field(default_factory=dict)
    """Fields of the ChatML template that a model with no template of its own gets."""
    shaping: Shaping = field(default_factory=Shaping)
    api_keys: abc.Sequence[str] = ()
    cache_prompt: bool = True
    cache_reuse: int = 0
    embeddings: bool = False
    """Whether to serve those of a model that states no pooling."""
    chat_page: bool = True
    slots: bool = True


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.engine = model, settings, model.engine
        self.tokenizer, self.created = model.tokenizer, int(time.time())
        self.prompter = model.prompter
        self.vocabulary = self.prompter.vocabulary
        chatml = ChatTemplate(CHATML, self.vocabulary, **settings.template_options)
        self.prompter.template = self.prompter.template or chatml
        self.metrics, self.image_memory = Metrics(model.engine), ImageMemory()
        self.generations: dict[Generation, int | None] = {}
        """The choices in flight, oldest first, each with the index of its API key."""
        self.embedding_turns = asyncio.Semaphore(model.embedder.window)
        """All requests' inputs share these, so a reply never queues behind more than a few."""
        self._controls = self.vocabulary.controls.texts
        self._in_flight = 0

    @property
    def template(self) -> ChatTemplate:
        """The model's chat template, or ChatML if it came with none."""
        assert self.prompter.template
        return self.prompter.template

    @property
    def embeds(self) -> bool:
        return self.model.embedder.pooling.stated or self.settings.embeddings

    def spelled(self, token: int) -> bytes:
        """A token's bytes, or a control token's name."""
        return self.tokenizer.piece(token) or self._controls.get(token, "").encode()

    def detokenize(self, tokens: abc.Iterable[int]) -> str:
        """The text of tokens, with control tokens spelled out."""
        text = TextStream(self.spelled, strip_space=self.vocabulary.space_prefix)
        return "".join(map(text.push, tokens)) + text.flush()

    @contextmanager
    def admit(self, count: int) -> abc.Iterator[None]:
        """Counts a request's choices against the queue for as long as it is in flight."""
        if self._in_flight + count > self.engine.parallel + MAX_QUEUE:
            cause = f"the queue is full: {MAX_QUEUE} choices may wait, beside those that run"
            raise ApiError(429, cause, code="queue_full")
        self._in_flight += count
        try:
            yield
        finally:
            self._in_flight -= count

    def ignores_eos(self, asked: bool | None) -> bool:
        return self.settings.ignore_eos if asked is None else asked

    def lora_scales(self, given: abc.Sequence[LoraScale]) -> Scales:
        """A request's scales. As in llama-server, an empty list asks for the server's."""
        if not given:
            return self.engine.lora
        by_id = {each.id: each.scale for each in given}
        try:
            return self.model.planned.parts.adapters.chosen({k: x for k, x in by_id.items() if x})
        except InputError as error:
            raise ApiError(400, f"lora: {error}", param="lora") from None

    def check_size(self, characters: int, param: str) -> None:
        if characters > CHARACTERS_PER_TOKEN * self.engine.context_length:
            raise ContextError(characters, "characters", self.engine.context_length, param)

    def check_known(self, token: int, param: str) -> None:
        if token >= (size := self.model.vocab_size):
            cause = f"{param}: token {token} is outside the vocabulary of {size}"
            raise ApiError(400, cause, param=param)
