"""Reading arguments that each have marks of their own, and writing them as JSON."""

import contextlib
import re
from collections.abc import Callable
from typing import TypeAlias

from opdock_llm.chat.calls import JSON
from opdock_llm.chat.literals import MAX_DEPTH, UnfinishedError, repaired
from opdock_llm.chat.patterns import TagPatterns
from opdock_llm.chat.schemas import Schema
from opdock_llm.chat.skeletons import markers
from opdock_llm.chat.stream import Reading, Sink, Stream
from opdock_llm.chat.values import dumps, meant, typed

_IsNext: TypeAlias = Callable[[str, bool], bool]
"""Whether a key's mark ends an unclosed value, given whether it stands apart from that text."""


class TagReader:
    def __init__(self, stream: Stream, patterns: TagPatterns) -> None:
        self._stream, self._patterns, self._tags = stream, patterns, patterns.tags

    def arguments(self, schema: Schema, write: Sink, depth: int = 1) -> Reading[None]:
        write("{")
        seen, separator = set[str](), ""

        def is_next(key: str, stands_apart: bool) -> bool:
            return key not in seen and (key in schema.members or stands_apart)

        while opening := (yield from self._opening()):
            seen.add(key := _key(opening))
            write(f"{separator}{dumps(key)}: ")
            yield from self._value(opening, schema.member(key), is_next, write, depth)
            separator = ", "
        write("}")

    def _list(self, schema: Schema, write: Sink, depth: int) -> Reading[None]:
        write("[")
        separator = ""
        while opening := (yield from self._opening()):
            write(separator)
            yield from self._value(opening, schema.item, lambda *_: False, write, depth)
            separator = ", "
        write("]")

    def _opening(self) -> Reading[re.Match[str] | None]:
        """Takes the mark before the next value, if there is one."""
        yield from self._stream.take(self._patterns.stray)
        if opening := (yield from self._stream.peek(self._patterns.opening)):
            self._stream.accept(opening)
        return opening

    def _value(
        self, opening: re.Match[str], schema: Schema, is_next: _IsNext, write: Sink, depth: int
    ) -> Reading[None]:
        stream, tags, pieces = self._stream, self._tags, list[str]()
        if tags.item_key and (inner := (yield from stream.peek(self._patterns.opening))):
            if depth == MAX_DEPTH:
                raise UnfinishedError
            is_list = _key(inner) == tags.item_key and tags.item_key not in schema.members
            yield from (self._list if is_list else self.arguments)(schema, write, depth + 1)
            yield from stream.take(self._patterns.closing)
            return
        kind = opening.groupdict().get("type")
        is_string = kind == tags.type_names[0][1] if kind else None
        only_text = schema.types == {"string"} or (is_string and "string" in schema.types)
        if only_text and schema.takes_text and not tags.quoted:
            write('"')
            yield from self._text(_key(opening), is_next, lambda text: write(dumps(text)[1:-1]))
            write('"')
        else:
            yield from self._text(_key(opening), is_next, pieces.append)
            write(dumps(self._meant("".join(pieces), schema, is_string)))
        if not tags.item_key:
            while tags.closing.strip() and (yield from stream.take(self._patterns.closing)):
                pass

    def _text(self, key: str, is_next: _IsNext, sink: Sink) -> Reading[None]:
        """A value and its closing mark. Without that mark, it ends at a key that is yet to come."""
        stream, patterns = self._stream, self._patterns
        if self._tags.guard and (yield from stream.take(patterns.guard)):
            if end := (yield from stream.until(patterns.guard_end, sink)):
                stream.accept(end)
            return
        own_tag, recent, opens_own_tag = f"<{key}", "", False

        def add(text: str) -> None:
            nonlocal recent, opens_own_tag
            recent = recent[-len(own_tag) :] + text
            opens_own_tag |= own_tag in recent
            sink(text)

        while end := (yield from stream.until(patterns.value_end, add)):
            starts_line = "\n" in (recent[-1:], end[0][:1])
            stands_apart = not self._tags.item_key and (starts_line or len(markers(end[0])) > 1)
            if end["closed"]:
                stream.accept(end)
            elif end["tag"] == key and not opens_own_tag:
                stream.advance(len(end["end_tag"]))
            elif end["tag"] or (end["key"] and not is_next(_key(end), stands_apart)):
                add(stream.advance(1))
                continue
            return

    def _meant(self, text: str, schema: Schema, is_string: bool | None) -> object:
        if self._tags.quoted:
            with contextlib.suppress(ValueError, RecursionError):
                return typed(JSON.decode(text), schema)
        if self._tags.item_key and not text and "string" not in schema.types:
            empty: dict[str, object] = {"array": [], "object": {}, "null": None}
            return next((x for kind, x in empty.items() if kind in schema.types), text)
        value = meant(text, schema, is_string=is_string)
        is_misread = isinstance(value, str) and schema.types and "string" not in schema.types
        return repaired(text, schema) if is_misread else value


def _key(opening: re.Match[str]) -> str:
    return (opening["key"] or opening["bare"]).strip().removesuffix("'")
