"""Reading arguments that are one literal, in JSON or in a relative of it, and writing them as JSON.

It takes either quote, bare keys, Python's constants and keywords, and stray or missing commas. A
bracket that is left open closes where the call ends. A string that is left open stays so.
"""

import re
from functools import lru_cache

from opdock_llm.chat.calls import JSON, Literals
from opdock_llm.chat.patterns import BARE_KEY, IDENTIFIER, QUOTE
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
)
from opdock_llm.chat.values import dumps, meant, typed

MAX_DEPTH = 64

_COMMAS = re.compile(none_of(r"\s,"))
_ASSIGN = re.compile(SPACE + one_of(":="))
_BARE_KEY = re.compile(BARE_KEY + TAKEN + one_of(":="))
_KEYWORD = re.compile(IDENTIFIER + TAKEN + SPACE + one_of(":="))
_BRACKET, _LIST_END = re.compile(one_of(r"{\[(")), re.compile(one_of(r"\])"))
_OBJECT_END, _ANY_END = re.compile(exact("}")), one_of(r"}\])")
_HEX = one_of("0-9a-fA-F")
_UNICODE = exact("u") + _HEX * 4
_PAIR = exact("u") + one_of("dD") + one_of("89abAB") + _HEX * 2 + exact("\\") + _UNICODE
_ESCAPE = exact("\\") + any_of([_PAIR, _UNICODE, exact("x") + _HEX * 2, none_of("\0")])
_NEWLINE = exact("\n")


class UnfinishedError(Exception):
    """The arguments cannot be read to their end, so the JSON that was written is incomplete."""


class _Patterns:
    def __init__(self, raw_quote: str, closer: str) -> None:
        quotes = [exact(raw_quote), exact('"""'), exact("'''"), QUOTE]
        self.quote = re.compile(any_of(quotes))
        self.over = re.compile(any_of([_ANY_END, closer, AT_END]))
        self.bare_end = re.compile(any_of([one_of(r",\n"), _ANY_END, closer]))
        # A quote that a model forgot to escape is told from the last by what follows it.
        ended = any_of([closer, AT_END])
        key = QUOTE + IDENTIFIER + QUOTE + one_of(":")
        member = any_of([one_of(r",:}\])\s"), exact("```"), key, ended])
        call_end = exact(")") + SPACE + any_of([one_of(r"\],"), exact("```"), ended])
        next_keyword = any_of([IDENTIFIER + SPACE + exact("="), call_end])
        keyword = any_of([exact(",") + SPACE + next_keyword, call_end, ended])
        self.string_end = {
            (quote, is_keyword): re.compile(
                f"(?P<escape>{_ESCAPE})|(?P<odd>{_NEWLINE})"
                f"|{exact(quote)}{maybe(f'(?P<last>){TAKEN}{SPACE}{follows}')}"
            )
            for quote in ('"', "'", '"""', "'''")
            for is_keyword, follows in ((False, member), (True, keyword))
        }
        self.raw_end = re.compile(exact(raw_quote))


_patterns = lru_cache(maxsize=32)(_Patterns)


class LiteralReader:
    def __init__(self, stream: Stream, literals: Literals, closer: str) -> None:
        """`closer` is the pattern of the marks that may follow a call's arguments."""
        self._stream, self._literals = stream, literals
        self._patterns = _patterns(literals.raw_quote, closer)

    def arguments(self, schema: Schema, write: Sink) -> Reading[None]:
        """An object, or keywords in parentheses. With neither, the call has no arguments."""
        yield from self._stream.skip_space()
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
            yield from self._string(quote, pieces.append)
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

    def whole_value(self) -> Reading[object]:
        pieces = list[str]()
        yield from self._value(ANY, pieces.append, 1)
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
        elif not (quote := (yield from stream.take(self._patterns.quote))):
            yield from stream.until(self._patterns.bare_end, pieces.append)
            if not (text := "".join(pieces).strip()):
                raise UnfinishedError
            is_null = text in ("null", "None")
            write(dumps(None if is_null else meant(text, schema, is_string=False)))
        elif schema.types and "string" not in schema.types:
            yield from self._string(quote, pieces.append, is_keyword=is_keyword)
            write(dumps(typed("".join(pieces), schema)))
        else:
            write('"')
            yield from self._string(quote, lambda x: write(dumps(x)[1:-1]), is_keyword=is_keyword)
            write('"')

    def _string(self, quote: str, sink: Sink, *, is_keyword: bool = False) -> Reading[None]:
        stream = self._stream
        if quote == self._literals.raw_quote:
            if not (end := (yield from stream.until(self._patterns.raw_end, sink))):
                raise UnfinishedError
            stream.accept(end)
            return
        verbatim = False
        while found := (
            yield from stream.until(self._patterns.string_end[quote, is_keyword], sink)
        ):
            if found["last"] is not None:
                stream.accept(found)
                return
            if found["escape"] and not verbatim:
                sink(_unescaped(stream.accept(found)))
            else:
                # What should have been escaped is not, so its backslashes are no escapes either.
                verbatim = self._literals.unescaped and is_keyword
                sink(stream.advance(1))
        raise UnfinishedError


def _unescaped(escape: str) -> str:
    if escape[1] == "x" and len(escape) > 2:
        return chr(int(escape[2:], 16))
    try:
        text: str = JSON.decode(f'"{escape}"')
    except ValueError:
        return "'" if escape == "\\'" else escape
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
