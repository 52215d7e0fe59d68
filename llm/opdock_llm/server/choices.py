"""From a request to its choices: the prompt, sampler, grammar and reader of each."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from opdock import InputError
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.chat.reader import ReplyReader
from opdock_llm.chat.shaping import Shaping
from opdock_llm.chat.tokens import ReplyTokens
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_llm.model.viewer import length_of, text_ids
from opdock_llm.modeling.images import Image
from opdock_llm.server.chat_prompt import ChatPrompt, demands_of
from opdock_llm.server.deltas import Delta, Finish
from opdock_llm.server.errors import ApiError, ContextError
from opdock_llm.server.generation import GenerationParams, Piece
from opdock_llm.server.line_limits import LineLimits
from opdock_llm.server.raw_prompts import encode_infill, encode_raw, fim_tokens
from opdock_llm.server.request import Chat, GenerationRequest, Infill, OutputFormat
from opdock_llm.server.service import Service
from opdock_llm.server.stops import StopStrings
from opdock_llm.tokenizer import TextStream

MAX_HELD_LOGPROBS = 1 << 20
"""An unstreamed response holds its logprobs in memory, so it ends when it has this many."""


@dataclass(frozen=True)
class Choice:
    params: GenerationParams
    reader: ReplyReader | None = None
    """A chat's reply has one, which tells its thought and calls from its text."""

    def read(self, piece: Piece) -> Delta:
        delta = Delta(
            index=piece.index,
            usage=piece.usage,
            text=piece.text,
            tokens=piece.tokens,
            scored=piece.scored,
            prompt_scored=piece.prompt_scored,
        )
        if self.reader:
            parts = self.reader.push(piece.text, last=bool(piece.end), cut=piece.end == "length")
            delta.thought, delta.text, delta.calls = parts.thought, parts.content, parts.calls
        if piece.end:
            delta.finish = self._finish(piece)
        return delta

    def _finish(self, piece: Piece) -> Finish:
        if piece.end == "length":
            used_up = piece.usage.completion_tokens == self.params.max_tokens
            return Finish("context" if used_up and self.params.fills_context else "limit")
        if self.reader and self.reader.call_count:
            return Finish("tool_calls")
        return Finish("end_token") if piece.stop is None else Finish("stop_string", piece.stop)


@dataclass(frozen=True)
class _Form:
    """What shapes each choice of a request."""

    tokens: ReplyTokens
    grammar: GrammarConstraint | None
    shaping: Shaping
    reader: ReplyReader | None = None
    strip_space: bool = False


def choices_of(service: Service, request: GenerationRequest, held: ExitStack) -> list[Choice]:
    """The `n` choices of each prompt. Any images count against the server until `held` closes."""
    if (default := service.settings.shaping.grammar) and not request.output.params:
        request = replace(request, output=OutputFormat(pattern=default, params=["--grammar"]))
    if isinstance(request.input, Chat):
        return _chat_choices(service, request, request.input, held)
    prompts: Sequence[Sequence[int | Image]]
    if isinstance(request.input, Infill):
        prompts = [encode_infill(service, request.input, _limit(service, request))]
    else:
        prompts = encode_raw(service, request.input, held)
    output, tokens = request.output, service.prompter.reply_tokens(None)
    grammar = Demands(output.schema, output.strict, output.pattern).text_grammar()
    form = _Form(tokens, _constraint(tokens, request, grammar), service.settings.shaping)
    return list(map(Choice, _params(service, request, prompts, form)))


def _chat_choices(
    service: Service, request: GenerationRequest, chat: Chat, held: ExitStack
) -> list[Choice]:
    demands, prompt = demands_of(chat, request.output), ChatPrompt(service, chat, held)
    dialect, thought = prompt.dialect, prompt.thought
    shaping = service.settings.shaping.under(**chat.reasoning)
    reader = demands.reader(dialect, thought, shaping.reasoning_format)
    tokens = service.prompter.reply_tokens(dialect)
    grammar = _constraint(tokens, request, demands.grammar(dialect, thought))
    if prompt.prefill:  # It is read, and held to its grammar, as if it had written the prefill.
        reader.resume(prompt.prefill)
        if grammar and not grammar.resume(prompt.prefill):
            cause = "the assistant's last message does not start a reply of the form required"
            fields = " or ".join(request.grammar_params)
            raise ApiError(400, f"{cause} by {fields}", param=chat.param)
    # After a prefill, a space is part of the text.
    form = _Form(tokens, grammar, shaping, reader, strip_space=not prompt.prefill)
    return [
        Choice(each, reader.copy()) for each in _params(service, request, [prompt.tokens], form)
    ]


def _params(
    service: Service,
    request: GenerationRequest,
    prompts: Sequence[Sequence[int | Image]],
    form: _Form,
) -> list[GenerationParams]:
    tokens, grammar, reader = form.tokens, form.grammar, form.reader
    for prompt in prompts:
        _check_prompt(service, request, prompt)
    held = request.n * sum(map(len, prompts)) * (1 + (request.top_logprobs or 0))
    if request.scores_prompt and held > MAX_HELD_LOGPROBS:
        cause = f"the prompts would have {held:,} logprobs, and the most is {MAX_HELD_LOGPROBS:,}"
        raise _refusal("echo", cause)
    limit, sampling = _limit(service, request), _sampling(service, request)
    end_ids = set(tokens.end_ids)
    if isinstance(request.input, Infill):
        end_ids |= fim_tokens(service).end_ids
    end_ids = {id for id in end_ids if id < service.model.vocab_size}
    cache = service.settings.cache_prompt and request.cache_prompt
    ignore_eos = service.ignores_eos(request.ignore_eos) and not grammar
    banned = service.prompter.suppressed.union(end_ids if ignore_eos else ())
    service.check_known(max(request.stop_token_ids, default=0), "stop_token_ids")
    if grammar and any(map(tokens.shown, set(request.stop_token_ids) - end_ids)):
        fields = " or ".join(request.grammar_params)
        raise _refusal("stop_token_ids", f"a token with text may break {fields}")
    end_ids |= set(request.stop_token_ids)
    seed, spaced, reuse = sampling.seed, service.vocabulary.space_prefix, request.cache_reuse
    lora = service.lora_scales(request.lora)
    bytes_of = tokens.shown if request.skip_special_tokens else service.spelled

    def hidden_name(token: int) -> str:
        hidden = not bytes_of(token) or (token in end_ids and not request.include_stop)
        return service.spelled(token).decode(errors="replace") if hidden else ""

    def params(prompt: Sequence[int | Image], choice: int) -> GenerationParams:
        room = service.engine.context_length - length_of(prompt)
        own = grammar and grammar.copy()
        constraint = form.shaping.constraint(reader, tokens, own) if reader else own
        seeded = replace(sampling, seed=None if seed is None else seed + choice)
        return GenerationParams(
            prompt=prompt,
            max_tokens=room if limit < 0 else min(limit, room),
            fills_context=not 0 <= limit <= room,
            min_tokens=request.min_tokens,
            sampler=Sampler(seeded, text_ids(prompt), banned, constraint, spell=service.spelled),
            constraint=own,
            text=TextStream(bytes_of, strip_space=form.strip_space and spaced),
            hidden_name=hidden_name,
            end_ids=end_ids,
            stops=StopStrings(request.stops, reader),
            include_stop=request.include_stop,
            top_logprobs=request.top_logprobs,
            scores_prompt=request.scores_prompt,
            cache_reuse=service.settings.cache_reuse if reuse is None else reuse,
            lora=lora,
            lines=LineLimits(request.min_indent, request.line_seconds),
            cache=cache,
            warms_cache=cache and request.warms_cache,
        )

    return [params(prompt, choice) for prompt in prompts for choice in range(request.n)]


def _check_prompt(
    service: Service, request: GenerationRequest, prompt: Sequence[int | Image]
) -> None:
    param, context = request.input.param, service.engine.context_length
    if (length := length_of(prompt)) >= context:
        raise ContextError(length, "tokens", context, param)
    if 0 <= request.truncate_prompt_tokens < length:
        raise _refusal("truncate_prompt_tokens", f"the prompt has {length:,} tokens")
    if not prompt:
        raise ApiError(400, "the prompt is empty", param=param)
    service.check_known(max(text_ids(prompt), default=0), param)


def _limit(service: Service, request: GenerationRequest) -> int:
    """The most tokens that a choice may have, whatever the context, or -1."""
    limit = service.settings.max_tokens if request.max_tokens < 0 else request.max_tokens
    if request.top_logprobs is None or request.stream:
        return limit
    most = MAX_HELD_LOGPROBS // (request.choices * (1 + request.top_logprobs))
    return most if limit < 0 else min(limit, most)


def _sampling(service: Service, request: GenerationRequest) -> Sampling:
    defaults = service.model.planned.sampling_defaults
    biases = dict(request.sampling.get("logit_bias", {}))
    for text, bias in request.text_bias.items():
        for token in service.tokenizer.encode(text, add_special=False, parse_special=False):
            biases[token] = biases.get(token, 0) + bias
    sampling = defaults.under({**request.sampling, "logit_bias": biases}, service.settings.sampling)
    service.check_known(max(sampling.logit_bias, default=0), "logit_bias")
    chain = service.settings.samplers if request.samplers is None else request.samplers
    if chain is not None:
        sampling = sampling.with_only(chain)
    active = sampling.active_samplers
    if chain is not None and not sampling.agrees_with(chain):
        raise _refusal("samplers", f"it must have {', '.join(active)}, in that order")
    if request.min_keep > 1 and (cuts := {"typ_p", "top_p", "min_p", "xtc"} & {*active}):
        raise _refusal("min_keep", f"it would change {min(cuts)}")
    return sampling


def _constraint(
    tokens: ReplyTokens, request: GenerationRequest, grammar: str | None
) -> GrammarConstraint | None:
    try:
        return tokens.constraint(grammar) if grammar else None
    except InputError as error:
        fields = request.grammar_params
        param = fields[0] if len(fields) == 1 else None
        raise ApiError(400, f"{' or '.join(fields)}: {error}", param=param) from None


def _refusal(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported in this request: {reason}", param=param)
