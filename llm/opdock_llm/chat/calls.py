"""The formats in which models call tools. Each can be read, and given as a grammar."""

import ast
import contextlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from opdock_llm.chat import gemma_values
from opdock_llm.chat.rules import Rules, literal
from opdock_llm.chat.schemas import Schema


class Marks(NamedTuple):
    opening: str
    closing: str


TAGS = Marks("<tool_call>", "</tool_call>")
GEMMA_TAGS = Marks("<|tool_call>", "<tool_call|>")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"JSON has no {text}")
    return number


JSON = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
"""A decoder that takes raw newlines in strings, which models write, but no NaN or infinity."""


class CallFormat(ABC):
    marks: ClassVar[Marks | None]
    """The marks around each call. With none, the whole reply is the JSON of its calls."""

    @abstractmethod
    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        """The calls in the text between the marks, or a `ValueError`."""

    @abstractmethod
    def rule(self, rules: Rules, tool: Tool) -> str:
        """The grammar of what stands between the marks in a call of `tool`."""


class TaggedJson(CallFormat):
    """Qwen 2.5 and 3, after Hermes: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    marks = TAGS

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        return [_from_json(JSON.decode(text))]

    def rule(self, rules: Rules, tool: Tool) -> str:
        return rf'"\n" {_json_rule(rules, tool, "arguments")} "\n"'


class BareJson(CallFormat):
    """Llama 3: `{"name": "f", "parameters": {...}}`, and perhaps more after semicolons."""

    marks = None

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        calls, at = [], 0
        while start := re.compile(r"[^\s;]").search(text, at):
            value, at = JSON.raw_decode(text, start.start())
            calls.append(_from_json(value))
        if not calls or any(call.name not in tools for call in calls):
            raise ValueError("this JSON is an answer")
        return calls[:1]  # Its templates refuse a history with two calls in one message.

    def rule(self, rules: Rules, tool: Tool) -> str:
        return _json_rule(rules, tool, "parameters")


class TaggedParameters(CallFormat):
    """Qwen 3.5 and Qwen3-Coder: `<function=f><parameter=x>value</parameter></function>`."""

    marks = TAGS
    _CALL = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
    _NAME = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
    _END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))")
    _PYTHON: ClassVar = {"True": "true", "False": "false", "None": "null"}

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        if not (call := self._CALL.fullmatch(text.strip())):
            return TaggedJson().read(text, tools)  # These models also write Qwen 3's format.
        name, body, at = call[1].strip(), call[2].rstrip(), 0
        schemas = tools[name].parameters.properties if name in tools else {}
        arguments = {}
        while at < len(body):
            if not (key := self._NAME.match(body, at)) or not (
                end := self._END.search(body, key.end())
            ):
                raise ValueError("a parameter is not closed")
            arguments[key[1]] = self._value(body[key.end() : end.start()], schemas.get(key[1]))
            at = end.end()
        return [Call(name, arguments)]

    def rule(self, rules: Rules, tool: Tool) -> str:
        if not tool.parameters.is_record and (tool.strict or not tool.parameters.properties):
            return TaggedJson().rule(rules, tool)  # Only JSON can be held to such a schema.
        closing = "\n</parameter>\n"

        def member(key: str, schema: Schema) -> str:
            opening = literal(f"<parameter={key}>\n")
            if schema.is_text:
                return f"{opening} {rules.text(schema, '', closing)}"
            value = rules.json(schema.standalone(), strict=tool.strict)
            return f"{opening} {value} {literal(closing)}"

        required = tool.parameters.required
        members = [(member(k, x), k in required) for k, x in tool.parameters.properties.items()]
        opening = literal(f"\n<function={tool.name}>\n")
        return rf'{opening} {rules.members(members, "")} "</function>\n"'

    def _value(self, text: str, schema: Schema | None) -> Any:
        """A parameter's value. Nothing marks a string, so the schema decides if `12` is one."""
        if schema and schema.is_text:
            return text
        types = schema.types if schema else set()
        try:
            value = JSON.decode(self._PYTHON.get(text.strip(), text))
        except ValueError:
            if "string" not in types and types & {"array", "object"}:
                # Some templates print a history's lists as Python does, and models follow them.
                with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                    return JSON.decode(json.dumps(ast.literal_eval(text.strip())))
            return text
        if "string" not in types or isinstance(value, str):
            return value
        return value if types & _TYPES[type(value)] else text


class GemmaCalls(CallFormat):
    """Gemma 4: `<|tool_call>call:f{x:<|"|>value<|"|>}<tool_call|>`."""

    marks = GEMMA_TAGS

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        if not (call := re.fullmatch(r"call:([^{]+)(\{.*)", text.strip(), re.DOTALL)):
            raise ValueError("this is no call")
        return [Call(call[1].strip(), gemma_values.read(call[2], JSON))]

    def rule(self, rules: Rules, tool: Tool) -> str:
        arguments = gemma_values.rule(rules, tool.parameters, strict=tool.strict)
        return f"{literal(f'call:{tool.name}')} {arguments}"


_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def _from_json(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError("this is no call")


def _json_rule(rules: Rules, tool: Tool, key: str) -> str:
    opening = literal(f'{{"name": {json.dumps(tool.name)}, "{key}": ')
    return f'{opening} {rules.json(tool.parameters.standalone(), strict=tool.strict)} "}}"'
