"""`/v1/responses`."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Response

from opdock_llm.server.admission import Inspection
from opdock_llm.server.apis.arguments import whole_arguments
from opdock_llm.server.apis.blocks import Block, BlockWriter, packed
from opdock_llm.server.apis.logprobs import logprobs
from opdock_llm.server.apis.openai.chat import input_tokens
from opdock_llm.server.apis.openai.response_body import ResponseBody
from opdock_llm.server.apis.openai.response_tools import INPUT, Custom, Hosted
from opdock_llm.server.deltas import Scored, Usage
from opdock_llm.server.errors import ApiError, openai_error
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json, Prepared, new_id

_ID_PREFIXES = {"thought": "rs_", "text": "msg_", "call": "fc_"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "top_logprobs"}


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/responses")
    @app.post("/responses", include_in_schema=False)
    async def create_response(body: ResponseBody) -> Response:
        return Exchange(service, body.request(), partial(ResponseWriter, body))

    @app.post("/v1/responses/input_tokens")
    @app.post("/responses/input_tokens", include_in_schema=False)
    async def count_response(body: ResponseBody) -> Response:
        return Inspection(service, body.chat(), input_tokens)


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponseBody, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._tools = {each.definition.name: each for each in body.offered_tools()}
        self._packs_thoughts = "reasoning.encrypted_content" in body.include
        self._numbers, sampling = itertools.count(), prepared.choices[0].sampler.sampling
        dump: dict[str, Any] = {"by_alias": True, "exclude_none": True}
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model,
            **body.model_dump(include=_ECHOED),
            **body.model_dump(include={"reasoning", "text", "tool_choice"}, **dump),
            "tools": [x.model_dump(**dump) for x in body.tools if not isinstance(x, Hosted)],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def response(self) -> Json:
        if not self.finish:
            return self._unfinished("in_progress")
        cut_short = self.finish.cut_short
        return self._unfinished("incomplete" if cut_short else "completed") | {
            "completed_at": None if cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage(),
        }

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.response())
        yield from self.keep_alive()

    def started(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            yield self._item_event("content_part.added", block, part=self._part(block))

    def grown(self, block: Block, fragment: str, scored: Sequence[Scored]) -> Iterator[Json]:
        if block.kind == "thought":
            yield self._item_event("reasoning_text.delta", block, delta=fragment)
        elif block.kind == "text":
            entries = logprobs(self.prepared.service, scored)
            yield self._item_event("output_text.delta", block, delta=fragment, logprobs=entries)
        elif not isinstance(self._tools[block.name].tool, Custom):
            yield self._item_event("function_call_arguments.delta", block, delta=fragment)

    def ended(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("function_call_arguments.done", block, **fields)
        elif item["type"] == "custom_tool_call":  # Its text is known once its JSON is whole.
            yield self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            (part,) = item["content"]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", block, **fields)
            yield self._item_event("content_part.done", block, part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, usages: Sequence[Usage]) -> Iterator[Json]:
        response = self.response()
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> Iterator[Json]:
        """A comment would not do, as Codex waits for events."""
        yield self._event("in_progress", response=self.response())

    def failure(self, error: ApiError) -> Iterator[Json]:
        """The first event has the documented fields, and also `error`, at which the SDK raises."""
        body = openai_error(error)
        yield body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._unfinished("failed") | {"error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=failed)

    def _unfinished(self, status: str) -> Json:
        unknown = dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"])
        return {**self._head, **unknown, "status": status, "output": []}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, block: Block, **fields: Any) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=_id_of(block), output_index=block.index, **fields)

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _id_of(block), "status": block.status}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [self._part(block)] if block.fragments else []
        if block.kind == "text":
            return {"type": "message", "role": "assistant", **item}
        if self._packs_thoughts and block.fragments:
            item["encrypted_content"] = packed(block.text)
        return {"type": "reasoning", "summary": [], **item}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        entries = logprobs(self.prepared.service, block.scored)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": entries}

    def _call(self, block: Block) -> Json:
        _, tool, namespace = self._tools[block.name]
        call = {"call_id": f"call_{block.id}", "name": tool.name}
        call |= {"namespace": namespace} if namespace else {}
        if not isinstance(tool, Custom):
            return {"type": "function_call", **call, "arguments": block.text}
        arguments = whole_arguments(block.text)  # A model may give the one parameter another name.
        text = arguments.get(INPUT, next(iter(arguments.values()), ""))
        text = text if isinstance(text, str) else block.text
        return {"type": "custom_tool_call", **call, "input": text}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _id_of(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id
