"""Gemma 4's notation for arguments: JSON with bare keys, and raw strings between `QUOTE`s."""

import json
import re
from typing import Any

from opdock_llm.chat.rules import Rules, either, literal
from opdock_llm.chat.schemas import Schema

QUOTE = '<|"|>'

_KEY = r"""[^\s:,{}\[\]"<][^:,{}\[\]"<]*+"""
_LEXEME = re.compile(
    rf"""{re.escape(QUOTE)}(?P<raw>.*?){re.escape(QUOTE)}
    | "(?:[^"\\]|\\.)*+"
    | (?P<bare>{_KEY})(?P<colon>:)?""",
    re.DOTALL | re.VERBOSE,
)
_MAX_DEPTH = 4


def read(text: str, decoder: json.JSONDecoder) -> dict[str, Any]:
    """The object that `text` starts and ends with, or a `ValueError`. JSON may be mixed in."""

    def as_json(match: re.Match[str]) -> str:
        if match["raw"] is not None:
            return json.dumps(match["raw"])
        if match["colon"]:
            return f"{json.dumps(match['bare'].strip())}:"
        return "null" if match[0].strip() == "None" else match[0]

    arguments: dict[str, Any] = decoder.decode(_LEXEME.sub(as_json, text))
    return arguments


def rule(rules: Rules, schema: Schema, *, strict: bool, depth: int = 0) -> str:
    """A value of `schema`. Where this notation cannot enforce that, the value is JSON."""

    def inner(part: Schema) -> str:
        return rule(rules, part, strict=strict, depth=depth + 1)

    if schema.is_text:
        return rules.text(schema, QUOTE, QUOTE)
    if depth < _MAX_DEPTH:
        if schema.alternatives:
            return either([rules.rule(inner(each)) for each in schema.alternatives])
        if schema.only("array", "items") and "items" in schema.keywords:
            item = rules.rule(inner(schema.part(schema.keywords["items"])))
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema.is_record and schema.properties and all(map(_is_bare, schema.properties)):
            members = [
                (rules.rule(f"{literal(key + ':')} {inner(part)}"), key in schema.required)
                for key, part in sorted(schema.properties.items())  # As the template has them.
            ]
            return f'"{{" {rules.members(members, ",")} "}}"'
    return rules.json(schema.standalone(), strict=strict)


def _is_bare(key: str) -> bool:
    return bool(re.fullmatch(_KEY, key)) and key == key.strip()
