"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import Field

from opdock_llm.server.apis.openai.chunks import ChunkOptions, ChunkWriter, finish_reason
from opdock_llm.server.apis.options import MAX_CHOICES, TopCount
from opdock_llm.server.deltas import Delta, Scored
from opdock_llm.server.errors import ApiError
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.request import GenerationRequest, RawPrompts
from opdock_llm.server.service import Service
from opdock_llm.server.wire import Some, Token
from opdock_llm.server.writer import Json, Prepared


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
        if self.echo and top is not None:
            raise ApiError(400, "echo is not supported with logprobs", param="echo")
        prompts = [[each] if isinstance(each, str) else each for each in self.prompts]
        given = RawPrompts(prompts, self.add_special_tokens)
        return self.request_for(given, n=self.n, top_logprobs=top)


class CompletionWriter(ChunkWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, prepared: Prepared) -> None:
        super().__init__(body, prepared)
        self._service, self._echo = prepared.service, body.echo
        decode = prepared.service.tokenizer.decode
        texts = [each if isinstance(each, str) else decode(each) for each in body.prompts]
        self._prompt_texts = [text for text in texts for _ in range(body.n)]

    def whole_choice(self, reply: Delta) -> Json:
        echo = self._prompt_texts[reply.index] if self._echo else ""
        finish = finish_reason(reply.finish)
        return self._choice(reply.index, echo + reply.text, reply.scored, finish)

    def opening_choices(self, index: int) -> Iterator[Json]:
        if self._echo:
            yield self._choice(index, self._prompt_texts[index], (), None)

    def streamed_choices(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.scored or delta.finish:
            yield self._choice(delta.index, delta.text, delta.scored, finish_reason(delta.finish))

    def _choice(self, index: int, text: str, scored: Sequence[Scored], finish: str | None) -> Json:
        asked = self.prepared.request.top_logprobs is not None
        logprobs = self._logprobs(scored, len(self._prompt_texts[index])) if asked else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, scored: Sequence[Scored], start: int) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [
                {self._name(id): x for id, x in [*each.top, (each.token, each.logprob)]}
                for each in scored
            ],
            "text_offset": [start + each.offset for each in scored],
        }

    def _name(self, token: int) -> str:
        data = self._service.spelled(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
