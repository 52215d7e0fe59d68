"""Writing a grammar in llguidance's form of Lark. Each method gives an expression to build on."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from llguidance import regex_to_lark

from opdock import InputError
from opdock_llm.chat.closed_objects import ObjectCloser, has_open_record
from opdock_llm.chat.grammar import MAX_GRAMMAR
from opdock_llm.chat.schemas import Schema

ANYTHING = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"
"""White space between the parts of a reply. If it were unbounded, a model could stall in it."""

_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_NO_UNICODE_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}
_NEEDS_UNICODE_ESCAPE = re.compile(r"\\u00(?:[01][0-9a-f]|7f)")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length, self._closer = 0, ObjectCloser()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, name: str = "rule", attributes: str = "") -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR:
            raise InputError(f"the schemas make a grammar of more than {MAX_GRAMMAR:,} characters")
        name = f"{name}_{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {body}")
        return name

    def through(self, mark: str) -> str:
        """Any text, up to and with the first `mark`."""
        return self.rule(f"{ANYTHING} {literal(mark)}", attributes="[lazy]")

    def json(self, schema: dict[str, Any], *, strict: bool) -> str:
        """JSON that matches `schema`. Unless `strict`, what cannot be enforced is ignored."""
        schema, options = self._closer.closed(schema, strict=strict), {"lenient": not strict}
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
        unclosed = f"~({ANYTHING} {literal(closing.strip())} {ANYTHING})"
        return self.rule(
            f"{literal(opening)} ({sized} & {unclosed}) {literal(closing)}", "TERMINAL"
        )

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each of these in order, unless it is not required, with `separator` between two."""
        first = later = self.rule('""')  # What may follow, before any member and after one.
        for member, required in reversed(members):
            present = f"{member} {later}"
            first = self.rule(present if required else f"{present} | {first}")
            joined = f"{literal(separator)} {present}"
            later = self.rule(joined if required else f"{joined} | {later}")
        return first
