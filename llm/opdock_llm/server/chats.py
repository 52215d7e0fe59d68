"""`/v1/chat/completions`."""

import secrets
from contextlib import ExitStack
from typing import Any

from starlette.types import Receive, Scope, Send

from opdock_llm.chat.reader import CallDelta, Parts, ReplyReader
from opdock_llm.server import wire
from opdock_llm.server.chat_prompt import ChatPrompt
from opdock_llm.server.errors import ApiError
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.generation import GenerationParams, Piece
from opdock_llm.server.images import DECODERS
from opdock_llm.server.service import Service


class Chat(Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: wire.ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        super().__init__(service, request)
        self.executor = DECODERS if request.images else None
        self._asked, self._readers = request, list[ReplyReader]()
        self._held = ExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)

    def prepare(self) -> list[GenerationParams]:
        request, prompt = self._asked, ChatPrompt(self.service, self._asked, self._held)
        dialect, demands, thought = prompt.dialect, prompt.demands, prompt.thought
        tools = {tool.name: tool for tool in demands.tools}
        self._readers += (
            ReplyReader(
                dialect, tools, thinking=thought == "open", several_calls=demands.several_calls
            )
            for _ in range(request.n)
        )
        choices = self.service.generation_params(
            request,
            [prompt.tokens],
            grammar=demands.grammar(dialect, thought),
            top_logprobs=request.top_logprobs if request.logprobs else None,
            strip_space=not prompt.prefill,  # After a prefill, a space is part of the text.
        )
        if prompt.prefill:
            self._resume(choices, prompt.prefill)
        return choices

    def _resume(self, choices: list[GenerationParams], prefill: str) -> None:
        """Each choice is read, and held to its grammar, as if it had written the prefill."""
        for reader, params in zip(self._readers, choices, strict=True):
            reader.resume(prefill)
            if params.constraint and not params.constraint.resume(prefill):
                cause = "the assistant's last message does not start a reply of the form required"
                fields = " or ".join(self._asked.grammar_fields)
                raise ApiError(400, f"{cause} by {fields}", param="messages")

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [_choice(index, delta={"role": "assistant", "content": ""})]

    def chunks(self, piece: Piece) -> list[dict[str, Any]]:
        parts, index = self._read(piece), piece.index
        fields = {
            "reasoning_content": parts.thought,
            "content": parts.content,
            "tool_calls": [{"index": call.index, **_call(call)} for call in parts.calls],
        }
        delta = {name: value for name, value in fields.items() if value}
        chunks = []
        if delta or piece.scored:
            chunks.append(_choice(index, delta=delta, logprobs=self._logprobs(piece)))
        if piece.end:
            chunks.append(_choice(index, delta={}, finish_reason=self._finish(piece)))
        return chunks

    def whole(self, piece: Piece) -> dict[str, Any]:
        parts = self._read(piece)
        message: dict[str, Any] = {"role": "assistant", "content": parts.content, "refusal": None}
        if parts.thought:
            message["reasoning_content"] = parts.thought
        if parts.calls:
            message |= {"content": parts.content or None, "tool_calls": [*map(_call, parts.calls)]}
        logprobs, finish = self._logprobs(piece), self._finish(piece)
        return _choice(piece.index, message=message, logprobs=logprobs, finish_reason=finish)

    def _read(self, piece: Piece) -> Parts:
        return self._readers[piece.index].push(piece.text, last=piece.end is not None)

    def _finish(self, piece: Piece) -> object:
        called = self._readers[piece.index].call_count
        return "tool_calls" if piece.end == "stop" and called else piece.end

    def _logprobs(self, piece: Piece) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self.service.spelled(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": [*data]}

        if not self._asked.logprobs:
            return None
        content = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*x) for x in each.top]}
            for each in piece.scored
        ]
        return {"content": content, "refusal": None}


def _choice(index: int, **fields: Any) -> dict[str, Any]:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}


def _call(call: CallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
