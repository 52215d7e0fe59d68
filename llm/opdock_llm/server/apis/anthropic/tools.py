"""The tools of Anthropic's API, and the changes that a system message makes to them."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, TypeAlias

from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import ToolDefinition
from opdock_llm.server.wire import BY_TYPE, MAX_TOOLS, Body, JsonObject, Some, ToolName


class Tool(Body):
    type: Literal["custom"] = "custom"
    """Every other type is a tool that Anthropic runs, or whose schema only its models know."""
    name: ToolName
    description: str = ""
    input_schema: JsonObject
    input_examples: Some[JsonObject] = []
    strict: bool = False

    @property
    def definition(self) -> ToolDefinition:
        examples = (f"Example: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples)
        description = "\n".join([self.description, *examples])
        return ToolDefinition.of(self.name, description, self.input_schema, self.strict)


class NamedTool(Body):
    type: Literal["tool_reference"]
    name: ToolName


class InlineTool(Body):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolAddition(Body):
    type: Literal["tool_addition"]
    tool: Annotated[NamedTool | InlineTool, BY_TYPE]


class ToolRemoval(Body):
    type: Literal["tool_removal"]
    tool: NamedTool


ToolChange: TypeAlias = ToolAddition | ToolRemoval


def changed(tools: Sequence[Tool], changes: Iterable[ToolChange]) -> list[Tool]:
    """The tools that are offered after these changes."""
    inline: dict[str, Tool] = {}
    is_offered: dict[str, bool] = {}
    for change in changes:
        is_offered[change.tool.name] = isinstance(change, ToolAddition)
        if isinstance(change.tool, InlineTool):
            inline[change.tool.name] = change.tool.definition
    known = [*(tool for tool in tools if tool.name not in inline), *inline.values()]
    if len(known) > MAX_TOOLS:
        cause = f"tools may have at most {MAX_TOOLS}, with those that messages add"
        raise ApiError(400, cause, param="tools")
    if unknown := is_offered.keys() - {tool.name for tool in known}:
        cause = f"a message adds or removes the tool {min(unknown)}, which is not in tools"
        raise ApiError(400, cause, param="messages")
    return [tool for tool in known if is_offered.get(tool.name, True)]
