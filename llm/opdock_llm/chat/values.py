"""The value that a model meant by some text, given the schema of the parameter that it is for."""

import ast
import contextlib
import json
import warnings
from typing import Any

from opdock_llm.chat.calls import JSON
from opdock_llm.chat.schemas import Schema, type_of

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_FAILURES = ValueError, SyntaxError, TypeError, MemoryError, RecursionError


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def meant(text: str, schema: Schema, *, is_string: bool | None = None) -> Any:
    """The value of text without quotes. The schema decides whether `12` is a string.

    `is_string` is what the notation says, if it says. That decides where the schema allows both.
    """
    types = schema.types
    may_be_string = not types or "string" in types
    if may_be_string and schema.takes_text and (is_string or types == {"string"}):
        return text
    try:
        value = _parsed(text.strip())
    except _FAILURES:
        return text
    if isinstance(value, str):  # It has quotes, which are its own unless no bare text would do.
        return text if may_be_string and schema.takes_text else typed(value, schema)
    return typed(value, schema) if _fits(value, schema) or not may_be_string else text


def typed(value: Any, schema: Schema) -> Any:
    """A value with each part converted that its schema excludes, if it plainly can be."""
    if isinstance(value, dict):
        return {key: typed(item, schema.member(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, schema.item) for item in value]
    if isinstance(value, str) and not _fits(value, schema):
        with contextlib.suppress(*_FAILURES):
            if _fits(parsed := _parsed(value.strip()), schema):
                return typed(parsed, schema)
    elif value is not None and "string" in schema.types and not _fits(value, schema):
        return dumps(value)
    return value


def _fits(value: Any, schema: Schema) -> bool:
    kind, types = type_of(value), schema.types
    return not types or kind in types or (kind == "integer" and "number" in types)


def _parsed(text: str) -> Any:
    """JSON, or a list or an object as Python prints it, which some templates do."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        return JSON.decode(text)
    except ValueError:
        if not text.startswith(("[", "{", "'")):
            raise
    with warnings.catch_warnings(action="ignore"):  # Python warns of escapes that it does not know.
        tree = _WithJsonConstants().visit(ast.parse(text, mode="eval"))
    return JSON.decode(json.dumps(ast.literal_eval(tree)))


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
