"""Reading arguments that are one literal, in JSON or in a relative of it, and writing them as JSON.

It takes either quote, bare keys, Python's constants and keywords, and stray or missing commas. A
bracket that is left open closes where the call ends, and a string if the reply ends there too.
"""

import contextlib
import re
from functools import cache, lru_cache
from typing import Literal, TypeAlias

from opdock_llm.chat.calls import JSON, Literals
from opdock_llm.chat.patterns import BARE_KEY, IDENTIFIER, OBJECT_START, QUOTE
from opdock_llm.chat.schemas import ANY, Schema
from opdock_llm.chat.stream import (
    AT_END,
    SPACE,
    TAKEN,
    Reading,
    Sink,
    Stream,
    any_of,
    exact,
    maybe,
    none_of,
    one_of,
    run_of,
    run_without,
)
from opdock_llm.chat.values import dumps, meant, typed

MAX_DEPTH = 64

_COMMAS = re.compile(none_of(r"\s,"))
_ASSIGN = re.compile(SPACE + one_of(":="))
_BARE_KEY = re.compile(BARE_KEY + TAKEN + one_of(":="))
_KEYWORD = re.compile(IDENTIFIER + TAKEN + SPACE + one_of(":="))
_BRACKET, _LIST_END = re.compile(one_of(r"{\[(")), re.compile(one_of(r"\])"))
_ARGUMENTS_START = re.compile(one_of("{("))
_OBJECT_END, _ANY_END = re.compile(exact("}")), one_of(r"}\])")
_HEX = one_of("0-9a-fA-F")
_UNICODE = exact("u") + _HEX * 4
_PAIR = exact("u") + one_of("dD") + one_of("89abAB") + _HEX * 2 + exact("\\") + _UNICODE
_ESCAPE = exact("\\") + any_of([_PAIR, _UNICODE, exact("x") + _HEX * 2, none_of("\0")])
_NEWLINE = exact("\n")
_BRACKETS = run_of(r"}\])", 8)


class UnfinishedError(Exception):
    """The arguments cannot be read to their end, so the JSON that was written is incomplete."""


_Place: TypeAlias = Literal["member", "paired member", "keyword", "unescaped keyword"]
"""What a string is the value of. A paired one has an unescaped quote that awaits its partner."""


class _Patterns:
    def __init__(self, raw_quote: str, closer: str) -> None:
        self._raw_quote, self._ended = any_of([exact(raw_quote)]), any_of([closer, AT_END])
        self.quote = re.compile(any_of([self._raw_quote, exact('"""'), exact("'''"), QUOTE]))
        self.over = re.compile(any_of([_ANY_END, self._ended]))
        self.bare_end = re.compile(any_of([one_of(r",\n"), _ANY_END, closer]))
        # A raw quote that comes after no colon, comma or bracket can only end a string.
        unopened = maybe(run_without("<", 512)) + none_of(r"<:=,\[{(\s")
        self.unopened = re.compile(unopened + self._raw_quote)
        closers = f"(?:{SPACE}{closer}){{1,3}}{SPACE}{AT_END}"
        self._left_open = f"{maybe(QUOTE)}{TAKEN}(?P<brackets>{_BRACKETS}){closers}"
        self.raw_end = re.compile(f"(?P<last>{self._raw_quote})|{self._left_open}")
        self.string_end = cache(self._string_end)

    def _string_end(self, quote: str, place: _Place) -> re.Pattern[str]:
        """A quote that a model forgot to escape is told from the last by what follows it."""
        last = f"(?P<last>{any_of([exact(quote), self._raw_quote])}){SPACE}{self._after(place)}"
        escape = f"(?P<escape>{_ESCAPE})"
        return re.compile(any_of([escape, _NEWLINE, last, self._left_open, exact(quote)]))

    def _after(self, place: _Place) -> str:
        ended, comma = any_of([exact("```"), self._ended]), exact(",") + SPACE
        if place == "member":
            return any_of([one_of(r",:}\])\s"), QUOTE + IDENTIFIER + QUOTE + one_of(":"), ended])
        if place == "paired member":
            key = maybe(QUOTE) + IDENTIFIER + maybe(QUOTE) + one_of(":")
            closing = run_of(r"}\])\s", 32)
            next_object = closing + comma + exact("{") + SPACE + key
            return any_of([maybe(closing) + any_of([comma + key, ended]), next_object])
        next_call = IDENTIFIER + exact("(") if place == "keyword" else ""
        call_end = exact(")") + SPACE + any_of([one_of(r"\],"), ended, next_call])
        next_keyword = any_of([IDENTIFIER + SPACE + exact("="), call_end])
        return any_of([comma + next_keyword, call_end, self._ended])


_patterns = lru_cache(maxsize=32)(_Patterns)


class LiteralReader:
    def __init__(self, stream: Stream, literals: Literals, closer: str) -> None:
        """`closer` is the pattern of the marks that may follow a call's arguments."""
        self._stream, self._literals = stream, literals
        self._patterns = _patterns(literals.raw_quote, closer)
        self._enclosing = 0
        """How many brackets are open round the arguments."""

    def arguments(self, schema: Schema, write: Sink, *, is_enclosed: bool = False) -> Reading[None]:
        """An object, or keywords in parentheses. With neither, the call has no arguments."""
        self._enclosing = int(is_enclosed or self._literals.keywords)
        yield from self._stream.skip_space()
        bracket = yield from self._stream.take(_ARGUMENTS_START)
        takes_object = "object" in next(iter(schema.members.values()), ANY).types
        if bracket == "(" and not takes_object and (yield from self._stream.peek(OBJECT_START)):
            yield from self._stream.skip_space()  # They are one object, in the parentheses.
            bracket = yield from self._stream.take(_BRACKET)
        if bracket == "(":
            yield from self._keywords(schema, write)
        elif bracket:
            yield from self._object(schema, write, 1)
        else:
            write("{}")

    def key(self) -> Reading[str | None]:
        """Takes an object's next key, and what is between it and its value. None at the end."""
        stream, pieces = self._stream, list[str]()
        yield from stream.until(_COMMAS, len)
        if quote := (yield from stream.take(self._patterns.quote)):
            yield from self._string(quote, pieces.append, 0)
        elif bare := (yield from stream.take(_BARE_KEY)):
            pieces.append(bare.strip())
        else:
            return None
        yield from stream.take(_ASSIGN)
        yield from stream.skip_space()
        return "".join(pieces)

    def close(self) -> Reading[bool]:
        """Takes the end of an object, and says whether it or the end of the call was there."""
        closed = yield from self._stream.take(_OBJECT_END)
        return bool(closed or (yield from self._stream.peek(self._patterns.over)))

    def whole_value(self, schema: Schema = ANY) -> Reading[object]:
        pieces = list[str]()
        yield from self._value(schema, pieces.append, 1)
        return JSON.decode("".join(pieces))

    def _object(self, schema: Schema, write: Sink, depth: int) -> Reading[None]:
        write("{")
        separator = ""
        while (key := (yield from self.key())) is not None:
            write(f"{separator}{dumps(key)}: ")
            yield from self._value(schema.member(key), write, depth)
            separator = ", "
        yield from self.close()
        write("}")

    def _keywords(self, schema: Schema, write: Sink) -> Reading[None]:
        stream, separator, positions = self._stream, "", iter(schema.members)
        write("{")
        while (yield from self._has_more()):
            if key := (yield from stream.take(_KEYWORD)):
                yield from stream.take(_ASSIGN)
                yield from stream.skip_space()
            elif not (name := next(positions, "")):
                raise UnfinishedError
            write(f"{separator}{dumps(key or name)}: ")
            yield from self._value(schema.member(key or name), write, 1, is_keyword=bool(key))
            separator = ", "
        write("}")

    def _list(self, schema: Schema, write: Sink, depth: int) -> Reading[None]:
        write("[")
        separator = ""
        while (yield from self._has_more()):
            write(separator)
            yield from self._value(schema.item, write, depth)
            separator = ", "
        write("]")

    def _has_more(self) -> Reading[bool]:
        """Whether a list has another item. If not, this takes its end."""
        yield from self._stream.until(_COMMAS, len)
        if (yield from self._stream.take(_LIST_END)):
            return False
        return not (yield from self._stream.peek(self._patterns.over))

    def _value(
        self, schema: Schema, write: Sink, depth: int, *, is_keyword: bool = False
    ) -> Reading[None]:
        stream, pieces = self._stream, list[str]()
        if bracket := (yield from stream.take(_BRACKET)):
            if depth == MAX_DEPTH:
                raise UnfinishedError
            yield from (self._object if bracket == "{" else self._list)(schema, write, depth + 1)
        elif not (quote := (yield from self._opening_quote(schema))):
            yield from stream.until(self._patterns.bare_end, pieces.append)
            if not (text := "".join(pieces).strip()):
                raise UnfinishedError
            is_null = text in ("null", "None")
            write(dumps(None if is_null else meant(text, schema, is_string=False)))
        elif schema.types and "string" not in schema.types:
            yield from self._string(quote, pieces.append, depth, is_keyword=is_keyword)
            write(dumps(typed("".join(pieces), schema)))
        else:
            write('"')
            yield from self._string(
                quote, lambda x: write(dumps(x)[1:-1]), depth, is_keyword=is_keyword
            )
            write('"')

    def _opening_quote(self, schema: Schema) -> Reading[str]:
        """Takes the quote that opens a string, and gives it even if the model has left it out."""
        stream, raw_quote = self._stream, self._literals.raw_quote
        quote = yield from stream.take(self._patterns.quote)
        if quote or not raw_quote or "string" not in schema.types:
            return quote
        return raw_quote if (yield from stream.peek(self._patterns.unopened)) else ""

    def _place(self, *, is_keyword: bool, is_paired: bool) -> _Place:
        if is_keyword:
            return "unescaped keyword" if is_paired or self._literals.unescaped else "keyword"
        return "paired member" if is_paired else "member"

    def _string(
        self, quote: str, sink: Sink, depth: int, *, is_keyword: bool = False
    ) -> Reading[None]:
        stream, patterns = self._stream, self._patterns
        is_raw, is_verbatim = quote == self._literals.raw_quote, False
        inner_quotes, counted = 0, '"' if is_raw else quote

        def add(text: str) -> None:
            nonlocal inner_quotes
            inner_quotes += text.count(counted)
            sink(text)

        while True:
            place = self._place(is_keyword=is_keyword, is_paired=inner_quotes % 2 == 1)
            pattern = patterns.raw_end if is_raw else patterns.string_end(quote, place)
            if not (found := (yield from stream.until(pattern, add))):
                raise UnfinishedError
            if found["last"]:
                stream.advance(len(found["last"]))
                return
            if found["brackets"] and len(found["brackets"]) <= depth + self._enclosing:
                if (last := stream.accept(found)) and inner_quotes % 2:
                    sink(last)
                return
            if not is_raw and found["escape"] and not is_verbatim:
                sink(_unescaped(stream.accept(found)))
            else:
                # What should have been escaped is not, so its backslashes are no escapes either.
                is_verbatim |= self._literals.unescaped and is_keyword and not found["brackets"]
                add(stream.advance(1))


def repaired(text: str, schema: Schema) -> object:
    """The list or object that a text is but for a slip, or else the text."""
    stream = Stream()
    stream.feed(text.strip(), last=True)
    if _BRACKET.match(stream.held + " "):
        with contextlib.suppress(UnfinishedError):
            try:
                next(LiteralReader(stream, Literals(), any_of([])).whole_value(schema))
            except StopIteration as done:
                return text if stream.held else done.value
    return text


def _unescaped(escape: str) -> str:
    if escape[1] == "x" and len(escape) > 2:
        return chr(int(escape[2:], 16))
    try:
        text: str = JSON.decode(f'"{escape}"')
    except ValueError:
        return "'" if escape == "\\'" else escape
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
