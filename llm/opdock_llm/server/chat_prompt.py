"""From a chat request to its prompt, and to what it demands of the reply."""

import functools
from contextlib import ExitStack
from typing import Any, Literal

from opdock_llm.chat import Message, history
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.schemas import Schema
from opdock_llm.chat.template import RESERVED
from opdock_llm.model.viewer import image_sources, text_ids
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError
from opdock_llm.server.images import picture_of
from opdock_llm.server.service import Service

_TAIL = 32
"""This many of a prompt's last tokens are enough to spell a mark."""


class ChatPrompt:
    def __init__(self, service: Service, request: wire.ChatRequest, held: ExitStack) -> None:
        """Its images count against the server's memory until `held` closes."""
        self._service, template, viewer = service, service.template, service.prompter.viewer
        self._source = template.source_for(request.tools)
        self.dialect, self.demands = Dialect.of(self._source), _demands(request)

        given = [_message(each, at) for at, each in enumerate(request.messages)]
        tools = [each.given for each in request.tools]
        variables = _variables(request)
        service.check_size(_characters([given, tools, variables]), "messages")
        if self.dialect.native or (not tools and "tool_calls" in self._source):
            messages = history.for_template(given, self._source)
            variables["tools"] = tools or None
        else:
            messages = history.as_plain_chat(given, tools)
        choices = request.model_dump(include={"continue_final_message", "add_generation_prompt"})
        prefill = template.prefill(given, variables.get("tools"), **choices)
        variables["continue_final_message"] = prefill is not None
        variables["add_generation_prompt"] = request.add_generation_prompt is not False
        self.prefill = prefill or ""
        """The text with which the prompt starts the reply."""
        pictures = image_sources(messages)
        if len(pictures) != request.images:
            cause = "this template has no place for an image in a tool's result"
            raise ApiError(400, cause, param="messages")
        held.enter_context(service.image_memory.holding(viewer.measure(pictures)))
        self.tokens = viewer.chat(template, messages, variables=variables)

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


def _message(message: wire.Message, at: int) -> Message:
    fields = message.model_dump(exclude_none=True)
    for number, part in enumerate(message.parts):
        param = f"messages[{at}].content[{number}]"
        if part.type == "image_url" and message.role in ("user", "tool"):
            fields["content"][number] = {"type": "image", "image": picture_of(part, param)}
        elif part.type == "image_url":
            cause = f"images come from a user or a tool, and its role is {message.role}"
            raise ApiError(400, f"{param}: {cause}", param=param)
        elif part.type == "text":
            fields["content"][number] = {"type": "text", "text": part.text}
        else:
            cause = f"this server takes only text and images, not content of type {part.type!r:.40}"
            raise ApiError(400, cause, param=f"messages[{at}].content")
    if not message.tool_calls:
        del fields["tool_calls"]  # Llama 3's template tests for the key.
    return fields


def _variables(request: wire.ChatRequest) -> dict[str, Any]:
    if taken := sorted(RESERVED & request.chat_template_kwargs.keys()):
        cause = f"chat_template_kwargs cannot set {taken[0]}"
        raise ApiError(400, cause, param="chat_template_kwargs")
    effort = request.reasoning_effort
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return implied | request.chat_template_kwargs


def _demands(request: wire.ChatRequest) -> Demands:
    tools, choice = [_tool(each.function) for each in request.tools], request.tool_choice
    if len({tool.name for tool in tools}) < len(tools):
        raise ApiError(400, "two tools have the same name", param="tools")
    if named := isinstance(choice, wire.NamedTool):
        tools = [tool for tool in tools if tool.name == choice.function.name]
    must_call = named or choice == "required"
    if must_call and not tools:
        raise ApiError(400, "the tool that tool_choice needs is not in tools", param="tool_choice")
    return Demands(
        schema=request.content_schema,
        pattern=request.content_pattern,
        strict=request.strict,
        tools=[] if choice == "none" else tools,
        must_call=must_call,
        several_calls=request.parallel_tool_calls and not named,
    )


def _tool(function: wire.Function) -> Tool:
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
