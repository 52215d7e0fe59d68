"""`/completion` and `/infill`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Response

from opdock_llm.model.viewer import text_ids
from opdock_llm.server.apis.llama.completion_body import InfillBody, NativeBody, NativeOptions
from opdock_llm.server.apis.llama.properties import sampling_fields
from opdock_llm.server.apis.llama.timings import timings
from opdock_llm.server.apis.logprobs import logprobs
from opdock_llm.server.deltas import Delta, Finish
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError, llama_error
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json, Prepared, Writer

_STOP_TYPES = {"end_token": "eos", "stop_string": "word", "limit": "limit", "context": "limit"}
_NO_SLOT = -1
"""A request has no slot that a later one could ask for: the cache is shared."""


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/completion")
    @app.post("/completions", include_in_schema=False)
    async def complete_natively(body: NativeBody) -> Response:
        return Exchange(service, body.request(), partial(NativeWriter, body))

    @app.post("/infill")
    async def infill(body: InfillBody) -> Response:
        return Exchange(service, body.request(), partial(NativeWriter, body))


class NativeWriter(Writer):
    def __init__(self, options: NativeOptions, prepared: Prepared) -> None:
        self._options, self._prepared = options, prepared
        service, firsts = prepared.service, prepared.choices[:: prepared.request.n]
        self._prompts = [service.detokenize(text_ids(params.prompt)) for params in firsts]
        self._with_newline: set[int] = set()
        """The choices that have had a newline."""

    def whole(self, replies: Sequence[Sequence[Delta]]) -> bytes:
        results = [encoded(self._whole_result(Delta.joined(reply))) for reply in replies]
        return results[0] if len(results) == 1 else b"[%s]" % b",".join(results)

    def events(self, delta: Delta) -> Iterator[Json]:
        self._note_newline(delta)
        if delta.tokens:
            timed = {"timings": timings(delta.usage)} if self._options.timings_per_token else {}
            yield self._result(delta) | timed
        if delta.finish:
            yield self._last_result(Delta(index=delta.index, usage=delta.usage), delta.finish)

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield llama_error(error)

    def _whole_result(self, reply: Delta) -> Json:
        assert reply.finish
        self._note_newline(reply)
        reply.tokens = reply.tokens if self._options.return_tokens else ()
        return self._last_result(reply, reply.finish)

    def _note_newline(self, delta: Delta) -> None:
        if "\n" in delta.text:
            self._with_newline.add(delta.index)

    def _result(self, delta: Delta) -> Json:
        result = {
            "index": delta.index,
            "content": delta.text,
            "tokens": delta.tokens,
            "stop": False,
            "id_slot": _NO_SLOT,
            "tokens_predicted": delta.usage.completion_tokens,
            "tokens_evaluated": delta.usage.prompt_tokens,
        }
        if delta.scored:
            entries = logprobs(self._prepared.service, delta.scored, with_ids=True)
            result["completion_probabilities"] = entries
        return result

    def _last_result(self, delta: Delta, finish: Finish) -> Json:
        request, params = self._prepared.request, self._prepared.choices[delta.index]
        settings = sampling_fields(params.sampler.sampling, request.max_tokens) | {
            "dry_sequence_breakers": params.sampler.sampling.dry_sequence_breakers,
            "stop": request.stops,
            "ignore_eos": self._prepared.service.ignores_eos(request.ignore_eos),
            "stream": request.stream,
            "n_probs": request.top_logprobs or 0,
            "timings_per_token": self._options.timings_per_token,
        }
        result = self._result(delta) | {
            "stop": True,
            "model": self._prepared.model,
            "generation_settings": settings,
            "prompt": self._prompts[delta.index // request.n],
            "has_new_line": delta.index in self._with_newline,
            "truncated": finish.reason == "context",
            "stop_type": _STOP_TYPES[finish.reason],
            "stopping_word": finish.stop_string or "",
            "tokens_cached": delta.usage.cached_tokens,
            "timings": timings(delta.usage),
        }
        paths = self._options.response_fields
        found = {path: _found(result, path) for path in paths}
        return {path: x for path, x in found.items() if x is not None} if paths else result


def _found(value: Any, path: str) -> Any:
    """The value at a path such as `timings/prompt_n`, or None."""
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
