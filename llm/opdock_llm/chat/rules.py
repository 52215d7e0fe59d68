"""Writing a grammar in llguidance's form of Lark. Each method gives an expression to build on."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from opdock import InputError
from opdock_llm.chat.closed_objects import ObjectCloser, has_open_record
from opdock_llm.chat.grammar import MAX_GRAMMAR, MAX_PATTERN
from opdock_llm.chat.schemas import Schema

ANYTHING = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/?"
"""White space between the parts of a reply. If it were unbounded, a model could stall in it."""

_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_NO_UNICODE_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}
_INDENTED: dict[str, Any] = {"whitespace_pattern": r"\n {0,40}"}
_NEEDS_UNICODE_ESCAPE = re.compile(r"\\u00(?:[01][0-9a-f]|7f)")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _without_unknown_patterns(schema: Any) -> Any:
    """The schema without the regexes that llguidance cannot compile, as with a lookahead."""
    if isinstance(schema, list):
        return list(map(_without_unknown_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            kept[key] = {name: _without_unknown_patterns(part) for name, part in value.items()}
        elif key != "pattern" or not isinstance(value, str) or _is_known_pattern(value):
            kept[key] = value if key in ("const", "enum") else _without_unknown_patterns(value)
    patterns = kept.get("patternProperties")
    if isinstance(patterns, dict) and not all(map(_is_known_pattern, patterns)):
        del kept["patternProperties"]
        kept["additionalProperties"] = True
    return kept


def _is_known_pattern(pattern: str) -> bool:
    schema = json.dumps({"type": "string", "pattern": pattern})
    return len(pattern) <= MAX_PATTERN and not LLMatcher.validate_grammar(f"start: %json {schema}")


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length, self._closer = 0, ObjectCloser()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, name: str = "rule", attributes: str = "") -> str:
        name = f"{name}_{len(self._lines)}"
        self.define(name + attributes, body)
        return name

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > MAX_GRAMMAR:
            raise InputError(f"the request makes a grammar of more than {MAX_GRAMMAR:,} characters")
        self._lines.append(f"{name}: {body}")

    def recursive(self, body: Callable[[str], str]) -> str:
        """A rule whose body is made from its own name."""
        name = f"recursive_{len(self._lines)}"
        self.define(name, body(name))
        return name

    def through(self, mark: str) -> str:
        """Any text, up to and with the first `mark`."""
        return self.rule(f"{ANYTHING} {literal(mark)}", attributes="[lazy]")

    def json(self, schema: dict[str, Any], *, strict: bool, indented: bool = False) -> str:
        """JSON that matches `schema`. Unless `strict`, what cannot be enforced is ignored."""
        schema = schema if strict else _without_unknown_patterns(schema)
        schema, options = self._closer.closed(schema, strict=strict), {"lenient": not strict}
        options |= _INDENTED if indented else {}
        if has_open_record(schema) and not _NEEDS_UNICODE_ESCAPE.search(json.dumps(schema)):
            options |= _NO_UNICODE_ESCAPES  # llguidance takes "\u0061" for another key than "a".
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON | options})}")

    def matching(self, pattern: str | Sequence[str]) -> str:
        """Text that matches a regex, or that is one of some choices."""
        if isinstance(pattern, str):
            return self.rule(f"/{regex_to_lark(pattern, 'd')}/", "TERMINAL")
        return self.rule(either(map(literal, pattern)), "TERMINAL")

    def text(self, schema: Schema, opening: str, closing: str) -> str:
        """A string that is written as it is, between two marks. The schema `is_text`."""
        if schema.choices:
            return self.rule(either([literal(opening + x + closing) for x in schema.choices]))
        least, most = schema.keywords.get("minLength", 0), schema.keywords.get("maxLength")
        if type(least) is not int or not (most is None or type(most) is int):
            raise InputError("minLength and maxLength must be whole numbers")
        sized = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        unclosed = f"~({ANYTHING} {literal(closing.strip() or closing)} {ANYTHING})"
        return self.rule(
            f"{literal(opening)} ({sized} & {unclosed}) {literal(closing)}", "TERMINAL"
        )

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each of these in order, unless it is not required, with a `separator` between two."""
        first = later = self.rule('""')  # What may follow, before any member and after one.
        for member, required in reversed(members):
            present = f"{member} {later}"
            first = self.rule(present if required else f"{present} | {first}")
            joined = f"{separator} {present}"
            later = self.rule(joined if required else f"{joined} | {later}")
        return first
