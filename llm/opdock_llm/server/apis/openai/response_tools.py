"""The tools of the Responses API. Templates know only functions, so each kind becomes one."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import BeforeValidator, Field

from opdock_llm.server.request import ToolDefinition
from opdock_llm.server.wire import BY_TYPE, MAX_TOOLS, Body, JsonObject, Some, ToolName, few_parts

INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""
_DEFAULT_NAMESPACE = "functions"
"""Codex puts its main tools in this one, and its prompts name them without it."""


class Function(Body):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False

    def definition(self, name: str, preface: str) -> ToolDefinition:
        return ToolDefinition.of(name, preface + self.description, self.parameters, self.strict)


class FreeText(Body):
    type: Literal["text"]


class Grammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class Custom(Body):
    """A tool whose input is text."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Annotated[FreeText | Grammar, BY_TYPE] = FreeText(type="text")

    def definition(self, name: str, preface: str) -> ToolDefinition:
        text, form = {"type": "string"}, self.format
        if isinstance(form, Grammar) and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif isinstance(form, Grammar):
            text["description"] = f"Text that follows this Lark grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return ToolDefinition.of(name, preface + self.description, schema, "pattern" in text)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[Some[Annotated[Function | Custom, BY_TYPE]], Field(max_length=MAX_TOOLS)]


class Hosted(Body):
    """A tool that OpenAI would run, and that Codex offers unasked. The model does not see it."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


AnyTool: TypeAlias = Function | Custom | Namespace | Hosted
Tools = Annotated[
    Some[Annotated[AnyTool, BY_TYPE]], Field(max_length=MAX_TOOLS), BeforeValidator(few_parts)
]


class Offered(NamedTuple):
    """A tool that the model sees, and the client's own names for it."""

    definition: ToolDefinition
    tool: Function | Custom
    namespace: str = ""


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Some[NamedTool], Field(max_length=MAX_TOOLS)]


def full_name(namespace: str, name: str) -> str:
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.rstrip('_')}__{name}"


def offered(tools: Sequence[AnyTool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Function | Custom):
            yield Offered(tool.definition(tool.name, ""), tool)
        elif isinstance(tool, Namespace):
            for at, each in enumerate(tool.tools):  # The first carries the namespace's description.
                preface = f"{tool.description}\n\n" if tool.description and not at else ""
                definition = each.definition(full_name(tool.name, each.name), preface)
                yield Offered(definition, each, tool.name)
