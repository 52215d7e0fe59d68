"""The grammar of calls in a learned notation."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from opdock_llm.chat.calls import TAUGHT, Literals, Tags, Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.rules import ANYTHING, GAP, Rules, either, literal
from opdock_llm.chat.schemas import Schema
from opdock_llm.chat.skeleton_rules import any_start_of, exactly, loosely
from opdock_llm.chat.skeletons import (
    KEY,
    MARKER,
    NAME,
    TYPE,
    atoms,
    common_start,
    through_marker,
)

_BARE_KEY = re.compile(r"""[^\s:=,(){}\[\]"'<.][^\n:=,(){}\[\]"'<]{0,127}(?<!\s)""")
_KEYWORD = re.compile(r"[\w\-.$]{1,128}")
_CONSTANTS = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
_ESCAPE = r"""\\([\\'"nrt]|u[0-9a-f]{4}|x[0-9a-f]{2})"""
_MAX_DEPTH = 4
_TEXT = Schema.of({"type": "string"})


class CallRules:
    def __init__(
        self, rules: Rules, dialect: Dialect, tools: Sequence[Tool], *, several: bool
    ) -> None:
        self._rules, self._dialect, self._notation = rules, dialect, dialect.calls
        own = self._notation.arguments
        self._arguments = (
            TagRules(rules, own) if isinstance(own, Tags) else LiteralRules(rules, own)
        )
        self._bodies = {tool.name: self._body(tool) for tool in tools if self._can_hold(tool)}
        self._others = [tool for tool in tools if tool.name not in self._bodies]
        self._several = several and self._notation.between is not None

    def at_start(self) -> str:
        """Calls that no content precedes."""
        calls = self._calls(self._notation.first.lstrip())
        if not self._dialect.header_end:
            return calls
        # Models name the channel before the recipient, where templates name it after.
        channel = self._notation.infix.removesuffix(self._dialect.header_end).partition(" ")[0]
        return f"({loosely(channel + ' ')})? {calls}" if channel else calls

    def amid_text(self) -> str:
        """Any reply, in which all that starts as a call does is one."""
        turn = self._dialect.turn
        if not self._dialect.trigger:
            return either([self.at_start(), r"/(?s:\s*[^\s{].*)/"])
        text = either([self._after_text(), ANYTHING])
        if self._notation.first.strip() or not turn.content_openings:
            return text
        # A call may start with its bare name, so any other message needs its opening.
        openings = either(map(literal, [*turn.content_openings, turn.thought.opening]))
        return either([self.at_start(), f"{openings} {text}"])

    def _after_text(self) -> str:
        dialect, rules, trigger = self._dialect, self._rules, self._dialect.trigger
        rest = dialect.call_start.partition(trigger)[2]
        openings = (dialect.turn.thought.opening, *dialect.turn.content_openings)
        is_shared = any(trigger in x + dialect.thought_ending for x in openings)
        if rest.strip() or (self._notation.first.strip() and not is_shared):
            return f"{rules.through(trigger)} {self._calls(rest, trigger=trigger)}"
        # Other messages start as calls do, so only a tool's name tells that this is one.
        first = "".join(atoms(self._notation.infix)[:1])
        return either(
            f"{rules.through(trigger + rest + name + first)} "
            f"{self._infix(name, skipped=first)} {body} {self._rest}"
            for name, body in self._bodies.items()
        )

    def _calls(self, start: str, trigger: str = "") -> str:
        options = [f"{loosely(start)} {self._call} {self._rest}"] if self._bodies else []
        if self._others:
            opening = "" if trigger else loosely(through_marker(start))
            calls = either(map(self._as_json, self._others))
            closing = "".join(MARKER.findall(self._notation.ending)[-1:])
            options.append(f"{opening} {GAP} {calls} {GAP} {any_start_of(closing)}")
        return either(options)

    @cached_property
    def _call(self) -> str:
        calls = (f"{self._infix(name, named=True)} {x}" for name, x in self._bodies.items())
        return self._rules.rule(either(calls))

    @cached_property
    def _rest(self) -> str:
        """What follows a call's arguments. The last marks are optional: one may be an end token."""
        ending, between = self._notation.ending.rstrip(), self._notation.between or ""
        last = [*MARKER.finditer(ending)][-1:]
        before_last = ending[: last[0].start()] if last else ending
        shared = common_start(before_last, between).rstrip()
        needed = ending[: found.start()] if (found := MARKER.search(ending)) else ending
        needed = max(needed.rstrip(), shared, key=len)
        optional = ending[len(needed) :] + "\n" * self._several
        rest = f"{loosely(needed.removeprefix(shared))} {any_start_of(optional)}"
        more = f"({loosely(between.removeprefix(shared))} {self._call} {loosely(shared)})*"
        return self._rules.rule(f'{loosely(shared)} {more if self._several else ""} {rest} ""')

    def _infix(self, name: str, *, named: bool = False, skipped: str = "") -> str:
        infix = self._notation.infix.removeprefix(skipped).replace(NAME, name)
        start = literal(name) if named else ""
        if self._dialect.header_end:  # Models leave out words of a header, or have put them first.
            *words, end = filter(None, re.split(r"(?=[\s<])", infix))
            return " ".join([start, *(f"{literal(word)}?" for word in words), literal(end)])
        return exactly((name if named else "") + infix)

    def _can_hold(self, tool: Tool) -> bool:
        """Where each argument has marks of its own, the schema must be just a list of them."""
        own, schema = self._notation.arguments, tool.parameters
        if isinstance(own, Literals) and not own.keywords:
            return True
        if isinstance(own, Literals) and not all(map(_KEYWORD.fullmatch, schema.properties)):
            return False
        return schema.is_record or (not tool.strict and bool(schema.properties))

    def _body(self, tool: Tool) -> str:
        return self._rules.rule(self._arguments.arguments(tool.parameters, strict=tool.strict))

    def _as_json(self, tool: Tool) -> str:
        opening = literal(f'{{"name": "{tool.name}{TAUGHT.infix}')
        return (
            f'{opening} {self._rules.json(tool.parameters.standalone(), strict=tool.strict)} "}}"'
        )


class LiteralRules:
    def __init__(self, rules: Rules, literals: Literals) -> None:
        self._rules, self._literals = rules, literals
        self._comma, self._colon = ('","', '":"') if literals.raw_quote else ("/, ?/", "/: ?/")

    def arguments(self, schema: Schema, *, strict: bool) -> str:
        if not self._literals.keywords:
            return self.value(schema, strict=strict)
        members = [
            (
                f"{literal(key + '=')} {self.value(x, strict=strict, depth=1)}",
                key in schema.required,
            )
            for key, x in _properties(schema, self._literals.sorted_keys)
        ]
        return f'"(" {self._rules.members(members, self._comma)} ")"'

    def value(self, schema: Schema, *, strict: bool, depth: int = 0) -> str:
        """A value of `schema`. Where this notation cannot enforce that, the value is JSON."""
        rules, literals, comma = self._rules, self._literals, self._comma

        def inner(part: Schema) -> str:
            return rules.rule(self.value(part, strict=strict, depth=depth + 1))

        if not literals.is_json:
            if schema.is_text and (text := self._text(schema, is_keyword=depth == 1)):
                return text
            if constant := next((x for kind, x in _CONSTANTS.items() if schema.only(kind)), None):
                return constant
            if schema.only(None) and depth:
                return self._anything
        if not literals.is_json and depth < _MAX_DEPTH:
            if schema.alternatives:
                return either(map(inner, schema.alternatives))
            if schema.only("array", "items"):
                item = inner(schema.part(schema.keywords.get("items")))
                return f'"[" ({item} ({comma} {item})*)? "]"'
            if schema.only("object") and depth:
                return self._object_of(self._anything)
            keys = [self._key(key) for key in schema.properties]
            if schema.is_record and keys and all(keys):
                members = [
                    (f"{self._key(key)} {self._colon} {inner(part)}", key in schema.required)
                    for key, part in _properties(schema, literals.sorted_keys)
                ]
                return f'"{{" {rules.members(members, comma)} "}}"'
        whole = schema.standalone()
        whole = _sorted(whole) if literals.sorted_keys else whole
        return rules.json(whole, strict=strict, indented=literals.indented)

    def _key(self, key: str) -> str:
        if not self._literals.bare_keys:
            return self._one_of([key])
        return literal(key) if _BARE_KEY.fullmatch(key) else ""

    def _one_of(self, texts: list[str]) -> str:
        plain = [f"'{text}'" for text in texts if not re.search(r"['\\\n]", text)]
        return either(map(literal, [*map(literal, texts), *plain])) if all(texts) else ""

    def _text(self, schema: Schema, *, is_keyword: bool = False) -> str:
        literals = self._literals
        if quote := literals.raw_quote:
            return self._rules.text(schema, quote, quote)
        if schema.choices or not schema.only("string"):
            return self._one_of(schema.choices) if schema.choices else ""
        if literals.unescaped and literals.keywords and is_keyword:
            # A quote is the last only if a comma or a parenthesis follows.
            return either(rf"/{x}([^{x}\\]|\\.|{x}[{x}\s]*[^{x},)\\\s<])*{x}+/" for x in "\"'")
        return either(rf"/{x}([^{x}\\\x00-\x08\n-\x1f]|{_ESCAPE})*{x}/" for x in "\"'")

    def _object_of(self, value: str) -> str:
        key = r"/[\w\-$]+/" if self._literals.bare_keys else self._text(_TEXT)
        member = f"{key} {self._colon} {value}"
        return f'"{{" ({member} ({self._comma} {member})*)? "}}"'

    @cached_property
    def _anything(self) -> str:
        def body(value: str) -> str:
            items = f'"[" ({value} ({self._comma} {value})*)? "]"'
            scalars = self._text(_TEXT), _NUMBER, *_CONSTANTS.values()
            return either([*scalars, items, self._object_of(value)])

        return self._rules.recursive(body)


class TagRules:
    def __init__(self, rules: Rules, tags: Tags) -> None:
        self._rules, self._tags = rules, tags
        self._literals = LiteralRules(rules, Literals(pythonic=tags.pythonic))

    def arguments(self, schema: Schema, *, strict: bool, depth: int = 0) -> str:
        members = [
            (self._member(key, part, strict, depth), key in schema.required)
            for key, part in _properties(schema, self._tags.sorted_keys)
        ]
        return self._rules.members(members, literal(self._tags.separator))

    def _member(self, key: str, schema: Schema, strict: bool, depth: int) -> str:
        options = schema.alternatives or [schema]
        if not self._tags.type_names and not self._tags.quoted:
            # Any value is a text too, and the two would start alike.
            options = [_TEXT] if any(x.only("string") or x.only(None) for x in options) else options
        return self._rules.rule(either(self._option(key, x, strict, depth) for x in options))

    def _option(self, key: str, schema: Schema, strict: bool, depth: int) -> str:
        rules, tags = self._rules, self._tags
        words = [word for kind, word in tags.type_names if not schema.types or kind in schema.types]
        before_key, _, after_key = tags.opening.partition(KEY)
        keyed = (key + after_key.replace(TYPE, x) for x in dict.fromkeys(words or [""]))
        opening = f"{loosely(before_key)} {either(map(literal, keyed))}"
        closing = tags.closing.replace(KEY, key)
        if (schema.is_text or schema.only(None)) and not tags.quoted:
            return f"{opening} {rules.text(schema, '', closing)}"
        nests = tags.item_key and depth < _MAX_DEPTH
        if nests and schema.only("array", "items"):
            item = schema.part(schema.keywords.get("items"))
            value = self._member(tags.item_key, item, strict, depth + 1) + "*"
        elif nests and schema.is_record and schema.properties:
            value = self.arguments(schema, strict=strict, depth=depth + 1)
        else:
            constant = next((x for kind, x in _CONSTANTS.items() if schema.only(kind)), None)
            value = constant or self._literals.value(schema, strict=strict, depth=1)
        # Nested tags start as this closing mark does, so they must share its lexemes.
        return f"{opening} {value} {loosely(closing) if tags.item_key else literal(closing)}"


def _properties(schema: Schema, in_order: bool) -> list[tuple[str, Schema]]:
    items = list(schema.properties.items())
    return sorted(items, key=lambda item: item[0].lower()) if in_order else items


def _sorted(schema: Any) -> Any:
    """The schema with its properties in the order in which a template that sorts them writes."""
    if isinstance(schema, dict):
        return {key: _sorted(part) for key, part in sorted(schema.items())}
    return list(map(_sorted, schema)) if isinstance(schema, list) else schema
