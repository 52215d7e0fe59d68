"""The body of a request to `/v1/responses`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from opdock_llm.server import unsupported
from opdock_llm.server.apis.openai.response_items import (
    NOT_STORED,
    AdditionalTools,
    AnyItem,
    ConfigurationUpdate,
    Item,
    Message,
    transcript_of,
)
from opdock_llm.server.apis.openai.response_tools import (
    AllowedTools,
    AnyTool,
    NamedTool,
    Namespace,
    Offered,
    Tools,
    full_name,
    offered,
)
from opdock_llm.server.apis.options import ChatOptions, Constraint, TopCount, effort_variables
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import Chat, GenerationRequest, OutputFormat
from opdock_llm.server.wire import BY_TYPE, MAX_TOOLS, Body, FieldError, JsonObject, Some, few_parts


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    definition: JsonObject = Field(alias="schema")
    strict: bool = True


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Body):
    refused = unsupported.REASONING

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class CacheOptions(Body):
    prewarm: bool = False


class ResponseBody(ChatOptions):
    refused = unsupported.RESPONSES

    input: Annotated[str | Some[Item], BeforeValidator(few_parts)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Tools = []
    tool_choice: (
        Annotated[NamedTool | AllowedTools, BY_TYPE] | Literal["none", "auto", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: Annotated[Some[str], Field(max_length=64)] = []
    top_logprobs: TopCount = 0
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}

    @model_validator(mode="before")
    @classmethod
    def _needs_nothing_stored(cls, fields: Any) -> Any:
        for name in "previous_response_id", "conversation":
            if isinstance(fields, dict) and fields.get(name):
                raise FieldError(name, NOT_STORED)
        return fields

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        tools = *self.tools, *self._added_tools
        if sum(len(x.tools) if isinstance(x, Namespace) else 1 for x in tools) > MAX_TOOLS:
            cause = f"may have at most {MAX_TOOLS}, with those in namespaces and in input"
            raise FieldError("tools", cause)
        return self

    @property
    def _items(self) -> list[AnyItem]:
        return [] if isinstance(self.input, str) else self.input

    @property
    def _added_tools(self) -> list[AnyTool]:
        return [x for item in self._items if isinstance(item, AdditionalTools) for x in item.tools]

    def offered_tools(self) -> list[Offered]:
        """The tools that the model sees. One in `input` replaces an earlier one of its name."""
        added = {each.definition.name: each for each in offered(self._added_tools)}
        kept = (each for each in offered(self.tools) if each.definition.name not in added)
        return [*kept, *added.values()]

    @property
    def effort(self) -> str | None:
        updates = (x.reasoning for x in reversed(self._items) if isinstance(x, ConfigurationUpdate))
        return next((each.effort for each in updates if each.effort), self.reasoning.effort)

    @property
    def limit(self) -> int:
        return super().limit if self.max_output_tokens is None else self.max_output_tokens

    def chat(self) -> Chat:
        transcript = transcript_of(self.instructions or "", self.input)
        if not transcript:
            raise ApiError(400, "input has no message", param="input")
        if self.reasoning.context == "current_turn":
            asked = max((at for at, x in enumerate(transcript) if x.role == "user"), default=0)
            for turn in transcript[:asked]:
                turn.thoughts.clear()
        last, choice = self._items[-1] if self._items else None, self.tool_choice
        unfinished = isinstance(last, Message) and last.status != "completed"
        verbosity = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        mode = choice.mode if isinstance(choice, AllowedTools) else choice
        chat = Chat(
            messages=transcript.messages(),
            tools=[each.definition for each in self.offered_tools()],
            callable_tools=self._callable_tools(),
            must_call=mode not in ("none", "auto"),
            several_calls=self.parallel_tool_calls and not isinstance(choice, NamedTool),
            variables=effort_variables(self.effort) | verbosity,
            continue_final_message=unfinished and transcript[-1].role == "assistant",
            param="input",
        )
        return self.templated(chat)

    def request(self) -> GenerationRequest:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = self.request_for(self.chat(), top_logprobs=self.top_logprobs if scored else None)
        prewarm = self.prompt_cache_options.prewarm
        return replace(request, max_tokens=0, warms_cache=True) if prewarm else request

    def _callable_tools(self) -> list[str] | None:
        if isinstance(choice := self.tool_choice, str):
            return [] if choice == "none" else None
        named = choice.tools if isinstance(choice, AllowedTools) else [choice]
        return [full_name(each.namespace, each.name) for each in named]

    def _constraints(self) -> dict[str, Constraint]:
        if (form := self.text.format).type == "text":
            return super()._constraints()
        schema = form.definition if isinstance(form, SchemaFormat) else {"type": "object"}
        return super()._constraints() | {"text.format": schema}

    def _output(self) -> OutputFormat:
        output, form = super()._output(), self.text.format
        return replace(output, strict=form.strict) if isinstance(form, SchemaFormat) else output
