"""What all routes share: the model, the user's settings, and the count of requests in hand."""

import math
import threading
import time
from collections import abc
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from opdock import InputError
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.dialects import MARKS
from opdock_llm.chat.grammar import GrammarConstraint, Grammars
from opdock_llm.chat.template import CHATML
from opdock_llm.engine.sampling import Sampler, Sampling
from opdock_llm.model import Model
from opdock_llm.model.viewer import length_of, text_ids
from opdock_llm.modeling.images import Image
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError
from opdock_llm.server.generation import GenerationParams
from opdock_llm.server.images import ImageMemory
from opdock_llm.server.metrics import Metrics
from opdock_llm.tokenizer import TextStream

MAX_QUEUE = 128
"""The choices that may wait, beyond those that run."""
CHARACTERS_PER_TOKEN = 32
"""A prompt with more, for each token of the context, is refused without being tokenized."""
MAX_HELD_LOGPROBS = 1 << 20
"""An unstreamed response holds its logprobs in memory, so it ends when it has this many."""

_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_PENALTIES = {"presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: abc.Sequence[str]
    """Of the model. The first is the default."""
    sampling: Sampling = field(default_factory=Sampling)
    api_keys: abc.Sequence[str] = ()
    cache_prompt: bool = True


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.engine = model, settings, model.engine
        self.tokenizer, self.created = model.tokenizer, int(time.time())
        self.prompter = model.prompter
        self.vocabulary = self.prompter.vocabulary
        self.prompter.template = self.prompter.template or ChatTemplate(CHATML, self.vocabulary)
        self.metrics, self.image_memory = Metrics(model.engine), ImageMemory()
        self._controls = self.vocabulary.controls.texts
        self._in_hand = 0
        self._indexed: Grammars | None = None
        self._indexing = threading.Lock()

    @property
    def template(self) -> ChatTemplate:
        """The model's chat template, or ChatML if it came with none."""
        assert self.prompter.template
        return self.prompter.template

    def spelled(self, token: int) -> bytes:
        """A token's bytes, or a control token's name."""
        return self.tokenizer.piece(token) or self._controls.get(token, "").encode()

    def shown(self, token: int) -> bytes:
        """A token's bytes in a reply."""
        return (
            self.spelled(token)
            if self._controls.get(token) in MARKS
            else self.tokenizer.piece(token)
        )

    def name_for(self, asked: str | None) -> str:
        """There is one model, which answers to any name."""
        return asked if asked and asked in self.settings.names else self.settings.names[0]

    @contextmanager
    def places(self, count: int) -> abc.Iterator[None]:
        if self._in_hand + count > self.engine.parallel + MAX_QUEUE:
            cause = f"the queue is full: {MAX_QUEUE} choices may wait, beside those that run"
            raise ApiError(429, cause, code="queue_full")
        self._in_hand += count
        try:
            yield
        finally:
            self._in_hand -= count

    def check_size(self, characters: int, param: str) -> None:
        if characters > CHARACTERS_PER_TOKEN * self.engine.context_length:
            raise self._too_long(f"{characters:,} characters", param)

    def orders(
        self,
        request: wire.Generating,
        prompts: abc.Sequence[abc.Sequence[int | Image]],
        *,
        grammar: str | None,
        top_logprobs: int | None,
        strip_space: bool,
    ) -> list[GenerationParams]:
        """The `n` choices of each prompt."""
        param = "messages" if isinstance(request, wire.ChatRequest) else "prompt"
        for prompt in prompts:
            if (length := length_of(prompt)) >= self.engine.context_length:
                raise self._too_long(f"{length:,} tokens", param)
            if not prompt:
                raise ApiError(400, "the prompt is empty", param=param)
            self.check_known(max(text_ids(prompt), default=0), param)
        limit = request.limit
        if top_logprobs is not None and not request.stream:
            most = MAX_HELD_LOGPROBS // (len(prompts) * request.n * (1 + top_logprobs))
            limit = most if limit < 0 else min(limit, most)
        sampling = self._sampling(request)
        end_ids = {id for id in self.tokenizer.end_ids if id < self.model.vocab_size}
        banned = self.prompter.suppressed | (
            end_ids if request.ignore_eos and not grammar else set()
        )
        end_ids |= set(request.stop_token_ids)
        seed, spaced = sampling.seed, self.vocabulary.space_prefix
        include_stop = request.include_stop_str_in_output
        self.check_known(max(request.stop_token_ids, default=0), "stop_token_ids")
        constraint = self._constraint(grammar, request) if grammar else None
        bytes_of = self.shown if request.skip_special_tokens else self.spelled

        def hidden_name(token: int) -> str:
            hidden = not bytes_of(token) or (token in end_ids and not include_stop)
            return self.spelled(token).decode(errors="replace") if hidden else ""

        def order(prompt: abc.Sequence[int | Image], choice: int) -> GenerationParams:
            room = self.engine.context_length - length_of(prompt)
            own = constraint and constraint.copy()
            seeded = replace(sampling, seed=None if seed is None else seed + choice)
            return GenerationParams(
                prompt=prompt,
                max_tokens=room if limit < 0 else min(limit, room),
                min_tokens=request.min_tokens,
                sampler=Sampler(seeded, text_ids(prompt), banned, own),
                constraint=own,
                text=TextStream(bytes_of, strip_space=strip_space and spaced),
                hidden_name=hidden_name,
                end_ids=end_ids,
                stops=[request.stop] if isinstance(request.stop, str) else request.stop,
                include_stop=include_stop,
                top_logprobs=top_logprobs,
                cache=self.settings.cache_prompt and request.cache_prompt is not False,
            )

        return [order(prompt, choice) for prompt in prompts for choice in range(request.n)]

    def _sampling(self, request: wire.Generating) -> Sampling:
        given = request.model_dump(include=_SAMPLING | _PENALTIES, exclude_none=True)
        if request.repetition_penalty is not None and request.repeat_penalty in (None, 1):
            # vLLM's penalty is llama-server's, but over the whole context.
            given = {"repeat_last_n": -1} | given | {"repeat_penalty": request.repetition_penalty}
        if request.top_k == -1:
            given["top_k"] = 0
        if request.seed is not None and request.seed != -1:
            given["seed"] = request.seed % 2**64
        pairs = dict(request.logit_bias).items()
        bias = {int(id): -math.inf if x is False or x == -100 else x for id, x in pairs}
        self.check_known(max(bias, default=0), "logit_bias")
        return replace(self.settings.sampling, **given, logit_bias=bias)

    def _constraint(self, grammar: str, request: wire.Generating) -> GrammarConstraint:
        try:
            return self._grammars().constraint(grammar)
        except InputError as error:
            fields = request.grammar_fields
            param = fields[0] if len(fields) == 1 else None
            raise ApiError(400, f"{' or '.join(fields)}: {error}", param=param) from None

    def _grammars(self) -> Grammars:
        with self._indexing:
            if self._indexed is None:
                pieces = list(map(self.shown, range(self.model.vocab_size)))
                self._indexed = Grammars(self.vocabulary, pieces)
            return self._indexed

    def check_known(self, token: int, param: str) -> None:
        if token >= (size := self.model.vocab_size):
            cause = f"{param}: token {token} is outside the vocabulary of {size}"
            raise ApiError(400, cause, param=param)

    def _too_long(self, size: str, param: str) -> ApiError:
        context = self.engine.context_length
        cause = (
            f"a prompt of {size} leaves no room for a reply in the context of {context:,} tokens"
        )
        return ApiError(400, cause, param=param, code="context_length_exceeded")
