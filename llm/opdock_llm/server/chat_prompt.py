"""From a chat request to its prompt, and to what it demands of the reply."""

import functools
from contextlib import ExitStack
from typing import Any, Literal

from opdock_llm.chat import history
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.schemas import Schema
from opdock_llm.model.viewer import image_sources, text_ids
from opdock_llm.server.errors import ApiError
from opdock_llm.server.images import picture_of
from opdock_llm.server.request import Chat, OutputFormat, ToolDefinition
from opdock_llm.server.service import Service

_TAIL = 32
"""This many of a prompt's last tokens are enough to spell a mark."""


class ChatPrompt:
    def __init__(self, service: Service, chat: Chat, held: ExitStack) -> None:
        """Its images count against the server's memory until `held` closes."""
        self._service, template, viewer = service, service.template, service.prompter.viewer
        self._source = template.source_for(chat.tools)
        self.dialect = Dialect.of(self._source)

        given = chat.with_images_as(lambda x: {"type": "image", "image": picture_of(x)}).messages
        tools, variables = [each.shown for each in chat.tools], dict(chat.variables)
        service.check_size(_characters([given, tools, variables]), chat.param)
        if self.dialect.native or (not tools and "tool_calls" in self._source):
            messages = history.for_template(given, self._source)
            variables["tools"] = tools or None
        else:
            messages = history.as_plain_chat(given, tools)
        prefill = template.prefill(
            given,
            variables.get("tools"),
            continue_final_message=chat.continue_final_message,
            add_generation_prompt=chat.add_generation_prompt,
        )
        variables["continue_final_message"] = prefill is not None
        variables["add_generation_prompt"] = chat.add_generation_prompt is not False
        self.prefill = prefill or ""
        """The text with which the prompt starts the reply."""
        pictures = image_sources(messages)
        if len(pictures) != chat.images:
            cause = "this template has no place for an image in a tool's result"
            raise ApiError(400, cause, param=chat.param)
        held.enter_context(service.image_memory.holding(viewer.measure(pictures)))
        self._messages, self._variables = messages, variables
        self.tokens = viewer.chat(template, messages, variables=variables)

    def text(self) -> str:
        """The prompt of a chat with no images, as the template writes it."""
        return self._service.template.render(self._messages, **self._variables)

    @property
    def thought(self) -> Literal["open", "possible", "none"]:
        """The state of the reply's thought, before any prefill. A template may open or end it."""
        opening, closing = self.dialect.thought
        encode = functools.partial(self._service.tokenizer.encode, add_special=False)
        last = self.tokens[-_TAIL - 4 * len(self.prefill) :]  # A character is at most 4 tokens.
        tail = self._spelled(text_ids(last)).removesuffix(self._spelled(encode(self.prefill)))
        if tail.endswith(opening.encode()):
            return "open"
        if self.prefill:
            return "possible" if self.prefill.lstrip().startswith(opening) else "none"
        is_token = len(encode(closing, parse_special=True)) <= 2  # A space may come before it.
        over = tail.endswith(closing.encode())
        return "possible" if is_token and closing in self._source and not over else "none"

    def _spelled(self, ids: list[int]) -> bytes:
        """The text of tokens without white space, which SentencePiece adds after a mark."""
        return b"".join(b"".join(map(self._service.spelled, ids)).split())


def demands_of(chat: Chat, output: OutputFormat) -> Demands:
    tools, allowed = list(map(_tool, chat.tools)), chat.callable_tools
    if len({tool.name for tool in tools}) < len(tools):
        raise ApiError(400, "two tools have the same name", param="tools")
    tools = [tool for tool in tools if allowed is None or tool.name in allowed]
    if chat.must_call and not tools:
        raise ApiError(400, "the tool that tool_choice needs is not in tools", param="tool_choice")
    return Demands(
        schema=output.schema,
        pattern=output.pattern,
        strict=output.strict,
        tools=tools,
        must_call=chat.must_call,
        several_calls=chat.several_calls,
    )


def _tool(function: ToolDefinition) -> Tool:
    parameters = Schema.of(function.parameters)
    keywords = parameters.keywords
    if keywords.get("type", "object") != "object":
        raise ApiError(400, f"the parameters of {function.name} must be an object", param="tools")
    # Elsewhere an object that lists no properties may have any, but such a tool takes none.
    lists_none = keywords.get("properties") == {} and not parameters.required
    takes_none = not keywords or (lists_none and not {"allOf", "anyOf", "oneOf"} & keywords.keys())
    closed = {"additionalProperties": False} if takes_none else {}
    schema = Schema({"type": "object", **closed, **keywords}, function.parameters)
    return Tool(function.name, schema, function.strict)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1
