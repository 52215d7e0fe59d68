"""The body of a chat completion."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from opdock_llm.chat.messages import with_plain_thought
from opdock_llm.server import unsupported
from opdock_llm.server.apis.arguments import past_arguments
from opdock_llm.server.apis.openai.chunks import ChunkOptions
from opdock_llm.server.apis.options import ChatOptions, TopCount
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import Chat, GenerationRequest, ImageUrl, ToolDefinition, left_out
from opdock_llm.server.wire import (
    BY_TYPE,
    MAX_TOOLS,
    Body,
    JsonObject,
    Some,
    ToolName,
    few_parts,
    shallow,
)


class ImageSource(Body):
    url: str
    detail: str = "auto"


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageSource | str | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.type in ("text", "refusal", "image_url") and getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs {self.type}")
        return self


class FunctionCall(Body):
    name: str
    arguments: str | JsonObject = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    refused = unsupported.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Some[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str = Field("", exclude=True)
    tool_calls: Some[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[Part]:
        return [] if isinstance(self.content, str) else self.content

    @model_validator(mode="before")
    @classmethod
    def _with_thought(cls, fields: Any) -> Any:
        """Clients have many names for a past thought, and some make it a part of the content."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        return with_plain_thought(fields)

    @model_validator(mode="after")
    def _with_content(self) -> Self:
        if self.refusal and self.parts:
            self.content = [*self.parts, Part(type="text", text=self.refusal)]
        elif self.refusal:
            self.content = f"{self.content}\n{self.refusal}" if self.content else self.refusal
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function
    _given: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _remembered(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(fields)
        function = {key: x for key, x in fields["function"].items() if x is not None}
        tool._given = shallow({**fields, "function": function})
        return tool

    @property
    def definition(self) -> ToolDefinition:
        """The template gets the client's own keys, in the client's order."""
        function = self.function
        return ToolDefinition(function.name, function.parameters, function.strict, self._given)


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[Some[NamedTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ChatBody(ChatOptions, ChunkOptions):
    messages: Annotated[Some[Message], Field(min_length=1), BeforeValidator(few_parts)]
    tools: Annotated[Some[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedTools, BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def chat(self) -> Chat:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        chat = Chat(
            messages=[_message(each, at) for at, each in enumerate(self.messages)],
            tools=[tool.definition for tool in self.tools],
            callable_tools=self._callable_tools(),
            must_call=mode not in ("none", "auto"),
            several_calls=self.parallel_tool_calls and not isinstance(choice, NamedTool),
        )
        return self.templated(chat)

    def request(self) -> GenerationRequest:
        scored = self.logprobs or self.n_probs
        if self.top_logprobs and not scored:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        top = max(self.top_logprobs, self.n_probs) if scored else None
        return self.request_for(self.chat(), n=self.n, top_logprobs=top)

    def _callable_tools(self) -> list[str] | None:
        if isinstance(choice := self.tool_choice, str):
            return [] if choice == "none" else None
        named = choice.allowed_tools.tools if isinstance(choice, AllowedTools) else [choice]
        return [each.function.name for each in named]


def _message(message: Message, at: int) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    for number, part in enumerate(message.parts):
        param = f"messages[{at}].content[{number}]"
        if part.type == "image_url" and message.role in ("user", "tool"):
            fields["content"][number] = _image(part.image_url or "", param)
        elif part.type == "image_url":
            cause = f"images come from a user or a tool, and its role is {message.role}"
            raise ApiError(400, f"{param}: {cause}", param=param)
        elif part.type in ("text", "refusal"):
            fields["content"][number] = {"type": "text", "text": getattr(part, part.type)}
        elif part.type == "file" and message.role == "tool":
            fields["content"][number] = {"type": "text", "text": left_out("a file")}
        else:
            cause = f"this server takes only text and images, not content of type {part.type!r:.40}"
            raise ApiError(400, cause, param=f"messages[{at}].content")
    for call in fields["tool_calls"]:
        if isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = past_arguments(arguments)
    if not message.tool_calls:
        del fields["tool_calls"]  # Llama 3's template tests for the key.
    return fields


def _image(source: ImageSource | str, param: str) -> ImageUrl:
    if isinstance(source, str):
        return ImageUrl(source, param)
    return ImageUrl(source.url, param, low_detail=source.detail == "low")
