"""`/v1/chat/completions`."""

from collections.abc import Iterator
from functools import partial

from fastapi import FastAPI, Response

from opdock_llm.chat.reader import CallDelta
from opdock_llm.model.viewer import length_of
from opdock_llm.server.admission import Inspection
from opdock_llm.server.apis.logprobs import logprobs
from opdock_llm.server.apis.openai.chat_body import ChatBody
from opdock_llm.server.apis.openai.chunks import ChunkWriter, finish_reason
from opdock_llm.server.chat_prompt import ChatPrompt
from opdock_llm.server.deltas import Delta
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json, new_id


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/chat/completions")
    @app.post("/chat/completions", include_in_schema=False)
    async def chat(body: ChatBody) -> Response:
        return Exchange(service, body.request(), partial(ChatWriter, body))

    @app.post("/v1/chat/completions/input_tokens")
    @app.post("/chat/completions/input_tokens", include_in_schema=False)
    async def count_chat(body: ChatBody) -> Response:
        return Inspection(service, body.chat(), input_tokens)


def input_tokens(prompt: ChatPrompt) -> Json:
    return {"object": "response.input_tokens", "input_tokens": length_of(prompt.tokens)}


class ChatWriter(ChunkWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, reply: Delta) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        if reply.calls:
            message |= {"content": reply.text or None, "tool_calls": [*map(_call, reply.calls)]}
        scored, finish = self._logprobs(reply), finish_reason(reply.finish)
        return _choice(reply.index, message=message, logprobs=scored, finish_reason=finish)

    def opening_choices(self, index: int) -> Iterator[Json]:
        yield _choice(index, delta={"role": "assistant", "content": ""})

    def streamed_choices(self, delta: Delta) -> Iterator[Json]:
        fields = {
            "reasoning_content": delta.thought,
            "content": delta.text,
            "tool_calls": [{"index": call.index, **_call(call)} for call in delta.calls],
        }
        added = {name: value for name, value in fields.items() if value}
        if added or delta.scored:
            yield _choice(delta.index, delta=added, logprobs=self._logprobs(delta))
        if delta.finish:
            yield _choice(delta.index, delta={}, finish_reason=finish_reason(delta.finish))

    def _logprobs(self, delta: Delta) -> Json | None:
        if self.prepared.request.top_logprobs is None:
            return None
        return {"content": logprobs(self.prepared.service, delta.scored), "refusal": None}


def _choice(index: int, **fields: object) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
