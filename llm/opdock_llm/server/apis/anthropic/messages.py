"""`/v1/messages`."""

from collections.abc import Iterator, Sequence
from functools import partial

from fastapi import FastAPI, Response

from opdock_llm.model.viewer import length_of
from opdock_llm.server.admission import Inspection
from opdock_llm.server.apis.anthropic.body import MessagesBody
from opdock_llm.server.apis.arguments import whole_arguments
from opdock_llm.server.apis.blocks import Block, BlockWriter, packed
from opdock_llm.server.deltas import Scored, Usage
from opdock_llm.server.errors import ApiError, anthropic_error
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json, Prepared, new_id

_STOP_REASONS = {
    "end_token": "end_turn",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "limit": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of block, the type of its deltas and their field."""


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages")
    async def create_message(body: MessagesBody) -> Response:
        return Exchange(service, body.request(), partial(MessageWriter, body))

    @app.post("/v1/messages/count_tokens")
    async def count_message(body: MessagesBody) -> Response:
        return Inspection(service, body.chat(), lambda x: {"input_tokens": length_of(x.tokens)})


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._id = new_id("msg_")
        self._omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"

    def response(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.prepared.model,
            "content": list(map(self._content, self.blocks)),
            **self._stop(),
            "usage": self._usage(),
        }

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.response()}

    def started(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, fragment: str, scored: Sequence[Scored]) -> Iterator[Json]:
        if not (block.kind == "thought" and self._omits_thoughts):
            yield _delta(block, *_DELTAS[block.kind], fragment)

    def ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self, usages: Sequence[Usage]) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error(error)

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            id, arguments = f"toolu_{block.id}", whole_arguments(block.text)
            return {"type": "tool_use", "id": id, "name": block.name, "input": arguments}
        thinking = "" if self._omits_thoughts else block.text
        return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        """It proves nothing. It carries an omitted thought, so that the next turn still has it."""
        if block.status == "in_progress":
            return ""
        return packed(block.text if self._omits_thoughts else "")

    def _stop(self) -> Json:
        reason, string = self.finish or ("", None)
        return {"stop_reason": _STOP_REASONS.get(reason), "stop_sequence": string}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.thought_tokens},
        }


def _delta(block: Block, kind: str, field: str, value: str) -> Json:
    delta = {"type": kind, field: value}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
