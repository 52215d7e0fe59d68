"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import Field

from opdock_llm.server.apis.openai.chunks import ChunkOptions, ChunkWriter, finish_reason
from opdock_llm.server.apis.options import MAX_CHOICES, TopCount
from opdock_llm.server.deltas import Delta, Scored
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.request import GenerationRequest, RawPrompts
from opdock_llm.server.service import Service
from opdock_llm.server.wire import Some, Token
from opdock_llm.server.writer import Json, Prepared
from opdock_llm.tokenizer import TextStream


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return Exchange(service, body.request(), partial(CompletionWriter, body))


class CompletionBody(ChunkOptions):
    prompt: str | Some[Token] | Annotated[Some[str | Some[Token]], Field(max_length=MAX_CHOICES)]
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        return list(given) if several else [given]

    def request(self) -> GenerationRequest:
        top = max(self.logprobs or 0, self.n_probs) if self.n_probs else self.logprobs
        prompts = [[each] if isinstance(each, str) else each for each in self.prompts]
        given = RawPrompts(prompts, self.add_special_tokens)
        request = self.request_for(given, n=self.n, top_logprobs=top)
        return replace(request, scores_prompt=self.echo and top is not None)


class CompletionWriter(ChunkWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, prepared: Prepared) -> None:
        super().__init__(body, prepared)
        self._service, self._echo = prepared.service, body.echo
        decode = prepared.service.tokenizer.decode
        texts = [each if isinstance(each, str) else decode(each) for each in body.prompts]
        self._prompt_texts = [text for text in texts for _ in range(body.n)]

    def whole_choice(self, reply: Delta) -> Json:
        return self._choice(reply, echo=self._echo)

    def opening_choices(self, index: int) -> Iterator[Json]:
        if self._echo and not self.prepared.request.scores_prompt:
            text = self._prompt_texts[index]
            yield {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def streamed_choices(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.scored or delta.prompt_scored or delta.finish:
            yield self._choice(delta, echo=bool(delta.prompt_scored))

    def _choice(self, delta: Delta, *, echo: bool) -> Json:
        prompt, asked = self._prompt_texts[delta.index], self.prepared.request.top_logprobs
        return {
            "index": delta.index,
            "text": prompt + delta.text if echo else delta.text,
            "logprobs": None if asked is None else self._logprobs(delta, prompt),
            "finish_reason": finish_reason(delta.finish),
        }

    def _logprobs(self, delta: Delta, prompt: str) -> Json:
        scored = [*delta.prompt_scored, *delta.scored]
        unknown = [None] * bool(delta.prompt_scored)  # Nothing comes before the first token.
        known = scored[len(unknown) :]
        tops = ([*each.top, (each.token, each.logprob)] for each in known)
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [*unknown, *(each.logprob for each in known)],
            "top_logprobs": [*unknown, *map(self._by_name, tops)],
            "text_offset": [
                *self._offsets(delta.prompt_scored, prompt),
                *(len(prompt) + each.offset for each in delta.scored),
            ],
        }

    def _offsets(self, scored: Sequence[Scored], prompt: str) -> Iterator[int]:
        """Where each token starts in a prompt's text, which may lack a BOS and a first space."""
        stream, at = TextStream(self._service.spelled, strip_space=False), 0
        for each in scored:
            yield at
            text = stream.push(each.token)
            at += next((len(x) for x in (text, text.lstrip()) if prompt.startswith(x, at)), 0)

    def _by_name(self, top: list[tuple[int, float]]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest stands."""
        named: dict[str, float] = {}
        for token, logprob in top:
            named.setdefault(self._name(token), logprob)
        return named

    def _name(self, token: int) -> str:
        data = self._service.spelled(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
