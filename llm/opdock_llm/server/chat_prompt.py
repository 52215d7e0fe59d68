"""From a chat request to its prompt, and to what it demands of the reply."""

from contextlib import ExitStack
from typing import Any

from opdock_llm.chat import history
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.demands import Demands, ThoughtState
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.habits import Habits
from opdock_llm.chat.schemas import Schema
from opdock_llm.model.viewer import image_sources, text_ids
from opdock_llm.server.errors import ApiError
from opdock_llm.server.images import picture_of
from opdock_llm.server.request import Chat, OutputFormat, ToolDefinition, left_out
from opdock_llm.server.service import Service


class ChatPrompt:
    def __init__(self, service: Service, chat: Chat, held: ExitStack) -> None:
        """Its images count against the server's memory until `held` closes."""
        self._service, template, viewer = service, service.template, service.prompter.viewer
        self._source = template.source_for(chat.tools)
        self.dialect = Dialect.of(self._source)

        if chat.images and (not viewer.encoder or Habits.of(self._source).results_with_calls):
            note = {"type": "text", "text": left_out("an image")}
            chat = chat.with_images_as(lambda _: note, role="tool")
        given = chat.with_images_as(lambda x: {"type": "image", "image": picture_of(x)}).messages
        tools, variables = [each.shown for each in chat.tools], dict(chat.variables)
        service.check_size(_characters([given, tools, variables]), chat.param)
        messages, variables["tools"] = history.recast(given, tools, self._source)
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
        held.enter_context(service.image_memory.holding(viewer.measure(pictures)))
        self._messages, self._variables = messages, variables
        self.tokens = viewer.chat(template, messages, variables=variables)

    def text(self) -> str:
        """The prompt of a chat with no images, as the template writes it."""
        return self._service.template.render(self._messages, **self._variables)

    @property
    def thought(self) -> ThoughtState:
        """The state of the reply's thought, before any prefill."""
        tokens = self._service.prompter.reply_tokens(self.dialect)
        return tokens.thought_state(self.dialect, text_ids(self.tokens), self.prefill)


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
