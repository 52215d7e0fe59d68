"""The body of a request to `/v1/messages`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from opdock_llm.server import unsupported
from opdock_llm.server.apis.anthropic.content import Message, Text, transcript_of
from opdock_llm.server.apis.anthropic.tools import Tool, changed
from opdock_llm.server.apis.options import ChatOptions, Constraint, Stops
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import Chat, GenerationRequest
from opdock_llm.server.wire import (
    BY_TYPE,
    MAX_TOOLS,
    Body,
    FieldError,
    JsonObject,
    Some,
    few_parts,
)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise FieldError("name", "is needed for the type tool")
        return self


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = "summarized"


class Format(Body):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    refused = unsupported.OUTPUT_CONFIG

    effort: str = ""
    format: Format | None = None


class AllTurns(Body):
    type: Literal["all"]


class LastTurns(Body):
    type: Literal["thinking_turns"]
    value: Annotated[int, Field(ge=1)]


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Annotated[AllTurns | LastTurns, BY_TYPE] = "all"


class ContextManagement(Body):
    edits: Annotated[Some[ClearThinking], Field(max_length=1)] = []


class MessagesBody(ChatOptions):
    refused = unsupported.MESSAGES

    messages: Annotated[Some[Message], Field(min_length=1), BeforeValidator(few_parts)]
    system: Annotated[str | Some[Text], BeforeValidator(few_parts)] = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops = []
    tools: Annotated[Some[Tool], Field(max_length=MAX_TOOLS), BeforeValidator(few_parts)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    """The name that `output_config.format` had in Anthropic's beta."""
    context_management: ContextManagement = ContextManagement()

    @model_validator(mode="after")
    def _with_stops(self) -> Self:
        if self.stop and self.stop_sequences:
            raise FieldError("stop", "conflicts with stop_sequences")
        self.stop = self.stop or self.stop_sequences
        return self

    def chat(self) -> Chat:
        transcript, choice = transcript_of(self.system, self.messages), self.tool_choice
        if not transcript:
            raise ApiError(400, "messages has nothing for the model to see", param="messages")
        for edit in self.context_management.edits:
            if isinstance(edit.keep, LastTurns):
                for turn in [turn for turn in transcript if turn.thoughts][: -edit.keep.value]:
                    turn.thoughts.clear()
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type in ("enabled", "adaptive")
        updates = (message.output_config.effort for message in reversed(self.messages))
        if effort := next(filter(None, updates), self.output_config.effort):
            variables["reasoning_effort"] = effort
        changes = (change for message in self.messages for change in message.tool_changes)
        chat = Chat(
            messages=transcript.messages(),
            tools=[tool.definition for tool in changed(self.tools, changes)],
            callable_tools={"none": [], "tool": [choice.name]}.get(choice.type),
            must_call=choice.type in ("any", "tool"),
            several_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            variables=variables,
            reasoning={"reasoning_budget": self.thinking and self.thinking.budget_tokens},
        )
        return self.templated(chat)

    def request(self) -> GenerationRequest:
        return replace(self.request_for(self.chat()), warms_cache=True)

    def _constraints(self) -> dict[str, Constraint]:
        forms = {"output_config.format": self.output_config.format}
        forms["output_format"] = self.output_format
        return super()._constraints() | {name: x.definition for name, x in forms.items() if x}
