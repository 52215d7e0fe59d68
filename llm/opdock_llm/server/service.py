"""What all routes share: the model, the user's settings, and the count of requests in flight."""

import threading
import time
from collections import abc
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opdock import InputError
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.dialects import MARKS
from opdock_llm.chat.grammar import GrammarConstraint, Grammars
from opdock_llm.chat.template import CHATML
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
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


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: abc.Sequence[str]
    """The model's names. The first is the default."""
    sampling: abc.Mapping[str, Any] = field(default_factory=dict)
    """The sampling flags, which lie between a request's fields and the model's own defaults."""
    max_tokens: int = -1
    template_options: abc.Mapping[str, Any] = field(default_factory=dict)
    """Fields of the ChatML template that a model with no template of its own gets."""
    api_keys: abc.Sequence[str] = ()
    cache_prompt: bool = True
    chat_page: bool = True


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.engine = model, settings, model.engine
        self.tokenizer, self.created = model.tokenizer, int(time.time())
        self.prompter = model.prompter
        self.vocabulary = self.prompter.vocabulary
        chatml = ChatTemplate(CHATML, self.vocabulary, **settings.template_options)
        self.prompter.template = self.prompter.template or chatml
        self.metrics, self.image_memory = Metrics(model.engine), ImageMemory()
        self._controls = self.vocabulary.controls.texts
        self._in_flight = 0
        self._grammars: Grammars | None = None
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
        """A token's bytes in a reply, which spells out only the marks of thoughts and calls."""
        is_mark = self._controls.get(token) in MARKS
        return self.spelled(token) if is_mark else self.tokenizer.piece(token)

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

    def check_size(self, characters: int, param: str) -> None:
        if characters > CHARACTERS_PER_TOKEN * self.engine.context_length:
            raise self._too_long(f"{characters:,} characters", param)

    def generation_params(
        self,
        request: wire.Generating,
        prompts: abc.Sequence[abc.Sequence[int | Image]],
        *,
        grammar: str | None,
        top_logprobs: int | None,
        strip_space: bool,
    ) -> list[GenerationParams]:
        """The parameters of each of the `n` choices of each prompt."""
        param = "messages" if isinstance(request, wire.ChatRequest) else "prompt"
        for prompt in prompts:
            if (length := length_of(prompt)) >= self.engine.context_length:
                raise self._too_long(f"{length:,} tokens", param)
            if 0 <= request.truncate_prompt_tokens < length:
                raise _refusal("truncate_prompt_tokens", f"the prompt has {length:,} tokens")
            if not prompt:
                raise ApiError(400, "the prompt is empty", param=param)
            self.check_known(max(text_ids(prompt), default=0), param)
        limit = self.settings.max_tokens if request.limit < 0 else request.limit
        if top_logprobs is not None and not request.stream:
            most = MAX_HELD_LOGPROBS // (len(prompts) * request.n * (1 + top_logprobs))
            limit = most if limit < 0 else min(limit, most)
        sampling = self._sampling(request)
        end_ids = {id for id in self.tokenizer.end_ids if id < self.model.vocab_size}
        ignore_eos = request.ignore_eos and not grammar
        banned = self.prompter.suppressed.union(end_ids if ignore_eos else ())
        self.check_known(max(request.stop_token_ids, default=0), "stop_token_ids")
        if grammar and any(map(self.shown, set(request.stop_token_ids) - end_ids)):
            fields = " or ".join(request.grammar_fields)
            raise _refusal("stop_token_ids", f"a token with text may break {fields}")
        end_ids |= set(request.stop_token_ids)
        seed, spaced = sampling.seed, self.vocabulary.space_prefix
        include_stop = request.include_stop_str_in_output
        constraint = self._constraint(grammar, request) if grammar else None
        bytes_of = self.shown if request.skip_special_tokens else self.spelled

        def hidden_name(token: int) -> str:
            hidden = not bytes_of(token) or (token in end_ids and not include_stop)
            return self.spelled(token).decode(errors="replace") if hidden else ""

        def params(prompt: abc.Sequence[int | Image], choice: int) -> GenerationParams:
            room = self.engine.context_length - length_of(prompt)
            own = constraint and constraint.copy()
            seeded = replace(sampling, seed=None if seed is None else seed + choice)
            return GenerationParams(
                prompt=prompt,
                max_tokens=room if limit < 0 else min(limit, room),
                min_tokens=request.min_tokens,
                sampler=Sampler(seeded, text_ids(prompt), banned, own, spell=self.spelled),
                constraint=own,
                text=TextStream(bytes_of, strip_space=strip_space and spaced),
                hidden_name=hidden_name,
                end_ids=end_ids,
                stops=[request.stop] if isinstance(request.stop, str) else request.stop,
                include_stop=include_stop,
                top_logprobs=top_logprobs,
                cache=self.settings.cache_prompt and request.cache_prompt is not False,
            )

        return [params(prompt, choice) for prompt in prompts for choice in range(request.n)]

    def _sampling(self, request: wire.Generating) -> Sampling:
        defaults = self.model.planned.sampling_defaults
        sampling = defaults.under(request.sampling, self.settings.sampling)
        self.check_known(max(sampling.logit_bias, default=0), "logit_bias")
        active = sampling.active_samplers
        if request.samplers is not None and not sampling.agrees_with(request.samplers):
            raise _refusal("samplers", f"it must have {', '.join(active)}, in that order")
        if request.min_keep > 1 and (
            cuts := {"typ_p", "top_p", "min_p", "xtc"}.intersection(active)
        ):
            raise _refusal("min_keep", f"it would change {min(cuts)}")
        return sampling

    def _constraint(self, grammar: str, request: wire.Generating) -> GrammarConstraint:
        with self._indexing:
            if self._grammars is None:
                pieces = list(map(self.shown, range(self.model.vocab_size)))
                self._grammars = Grammars(self.vocabulary, pieces)
        try:
            return self._grammars.constraint(grammar)
        except InputError as error:
            fields = request.grammar_fields
            param = fields[0] if len(fields) == 1 else None
            raise ApiError(400, f"{' or '.join(fields)}: {error}", param=param) from None

    def check_known(self, token: int, param: str) -> None:
        if token >= (size := self.model.vocab_size):
            cause = f"{param}: token {token} is outside the vocabulary of {size}"
            raise ApiError(400, cause, param=param)

    def _too_long(self, size: str, param: str) -> ApiError:
        context = f"the context of {self.engine.context_length:,} tokens"
        cause = f"a prompt of {size} leaves no room for a reply in {context}"
        return ApiError(400, cause, param=param, code="context_length_exceeded")


def _refusal(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported in this request: {reason}", param=param)
