"""Reading the calls that start at one place in a reply."""

import contextlib
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, TypeAlias

from opdock_llm.chat.calls import Literals, Notation, Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.literals import LiteralReader, UnfinishedError
from opdock_llm.chat.parts import Calls, Passage
from opdock_llm.chat.patterns import OBJECT_START, Head, Patterns
from opdock_llm.chat.schemas import ANY, Schema
from opdock_llm.chat.skeletons import MARKER, NAME
from opdock_llm.chat.stream import SPACE, Reading, Sink, Stream, exact
from opdock_llm.chat.tagged import TagReader
from opdock_llm.chat.values import dumps, meant, typed

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "function"), ("arguments", "parameters", "args", "input")
_OTHER_KEYS = "type", "id"
_BRACE = re.compile(exact("{"))
_NAMESPACE = re.compile("^(?:functions|default_api)?[.:]")
"""What some models were trained to put before the name of any tool."""
_OBJECTS = Schema.of({"type": ["object", "null"]})

Bound: TypeAlias = Literal["none", "answer", "reply"]
"""The part of a reply in which a grammar holds calls. A call that it would miss is then text."""


class Place(Enum):
    THOUGHT = auto()
    START = auto()
    """Where content would start."""
    CONTENT = auto()
    AFTER_CALL = auto()


class _Call:
    """What may prove to be a call. Once it is sure to be one, its arguments go out as they come."""

    def __init__(self, *, marked: bool, held: bool) -> None:
        self.name, self.pieces = "", list[str]()
        self.marked, self.held = marked, held
        self.is_whole = self.is_out = False


class CallReader:
    def __init__(
        self,
        stream: Stream,
        dialect: Dialect,
        patterns: Patterns,
        tools: Mapping[str, Tool],
        calls: Calls,
        *,
        bound: Bound,
    ) -> None:
        self._stream, self._dialect, self._patterns = stream, dialect, patterns
        self._tools, self._calls, self._bound = tools, calls, bound
        self._in_thoughts: dict[str, set[str]] = {}
        """The arguments of the calls in thoughts, by name. A model may make one again after."""
        self.is_writing = False
        """Whether a call has gone out in part."""
        self.is_unoffered = False
        """Whether the text that is held back is a call of a tool that was not offered."""

    def read(self, place: Place, sink: Sink, passage: Passage) -> Reading[bool]:
        """Reads the calls amid `passage`, and says whether it took any text.

        What proves to be no call goes to `sink`.
        """
        stream, start = self._stream, self._stream.position
        in_thought, unwrapping, was_call = place is Place.THOUGHT, "", None
        is_quoted = in_thought and passage.last_character in " `"
        while True:
            if head := (yield from self._head(place)):
                stream.start_record()
                unwrapping = _unwrapping(stream.accept(head[1]), head[1], unwrapping)
                call = yield from self._call(*head, place, is_quoted=is_quoted)
                text = stream.end_record()
                self.is_writing = self.is_unoffered = is_quoted = False
                was_call = call.is_out or (call.is_whole and call.name in self._tools)
                if was_call:
                    self._finish(call, in_thought=in_thought)
                    passage.pass_mark()
                else:
                    sink(text)
                if not call.is_whole:
                    break
                place = Place.AFTER_CALL
            elif was_call is None:
                break
            elif leftover := (yield from stream.take(self._patterns.after_call)):
                if not was_call:
                    sink(leftover)
            elif was_call and unwrapping and (yield from stream.take(_spaced(unwrapping))):
                unwrapping = ""
            else:
                break
        return stream.position > start

    def _name(self, written: str) -> str:
        """The name of the offered tool that is meant, or else the name as it is written."""
        bare = _NAMESPACE.sub("", written).removesuffix("/")  # As in `<function=f/>`.
        return bare if bare in self._tools and written not in self._tools else written

    def _head(self, place: Place) -> Reading[tuple[Head, re.Match[str]] | None]:
        leading = place in (Place.START, Place.AFTER_CALL)
        for head in self._patterns.heads:
            match = yield from self._stream.peek(head.leading if leading else head.marked)
            if match and self._is_plain(head, match, place):
                return head, match
        if place is Place.CONTENT and self._bound == "none" and self._tools:
            # An object with no opening mark counts only if a closing mark follows.
            head = next(x for x in self._patterns.heads if "name" not in x.leading.groupindex)
            if match := (yield from self._stream.peek(head.leading)):
                return head, match
        return None

    def _is_plain(self, head: Head, match: re.Match[str], place: Place) -> bool:
        """Whether this is meant as the start of a call."""
        notation, name = head.calls.notation, self._name(match.groupdict().get("name", ""))
        if self._dialect.header_end and name and name not in self._tools:
            return False  # It is a message to someone else, with a header like any other.
        if place is Place.AFTER_CALL:
            return not name or name in self._tools or bool(MARKER.search(match["opening"]))
        if self._bound != "none":
            trigger = self._dialect.trigger
            is_bare = place is Place.START and not MARKER.search(notation.first)
            is_bare &= not self._dialect.header_end
            is_bare &= match[0].strip().startswith(notation.first.strip()[:1])
            is_held = place is not Place.THOUGHT or self._bound == "reply"
            is_own = is_held and notation == self._dialect.calls
            return is_own and (is_bare or bool(trigger and trigger in match[0]))
        if place is Place.THOUGHT:
            return bool(MARKER.search(match[0]))
        if not name or MARKER.search(match[0]):
            return not name or name in self._tools or bool(match["opening"])
        return name in self._tools and bool(match["opening"] or not notation.first.strip())

    def _call(
        self, head: Head, match: re.Match[str], place: Place, *, is_quoted: bool
    ) -> Reading[_Call]:
        """`is_quoted` says that it starts in mid-sentence in a thought, so it may be a draft."""
        notation, name = head.calls.notation, self._name(match.groupdict().get("name", ""))
        marked = bool(name or MARKER.search(match["opening"]) or place is Place.AFTER_CALL)
        lacks_marker = bool(MARKER.search(notation.first)) and not MARKER.search(match[0])
        unsure = place is Place.CONTENT and (lacks_marker or not (name or match["opening"].strip()))
        call, own = _Call(marked=marked, held=unsure or is_quoted), notation.arguments
        literals = LiteralReader(
            self._stream, own if isinstance(own, Literals) else Literals(), self._patterns.closer
        )
        with contextlib.suppress(UnfinishedError):
            if not name:
                yield from self._envelope(call, notation, literals)
            elif not head.calls.tags or (yield from self._stream.peek(OBJECT_START)):
                yield from literals.arguments(*self._begin(call, name))
                call.is_whole = True
            else:
                reader = TagReader(self._stream, head.calls.tags)
                yield from reader.arguments(*self._begin(call, name))
                call.is_whole = True
        if unsure and call.is_whole:
            call.is_whole = bool((yield from self._stream.peek(self._patterns.closed)))
        if is_quoted and call.is_whole:
            call.is_whole = not (yield from self._stream.peek(self._patterns.mention_end))
        return call

    def _envelope(self, call: _Call, notation: Notation, literals: LiteralReader) -> Reading[None]:
        """An object that holds the name and the arguments. An unmarked one may be an answer."""
        stream, envelope = self._stream, notation.envelope or self._dialect.calls.envelope
        name_keys = {*_NAME_KEYS, envelope and envelope.opening}
        argument_keys = {*_ARGUMENT_KEYS, envelope and envelope.closing}
        name, others, has_arguments = "", dict[str, object](), False
        yield from stream.take(_BRACE)
        while (key := (yield from literals.key())) is not None:
            is_object = yield from stream.peek(OBJECT_START)
            if is_object and key == "function" and not name:  # OpenAI's form has an inner object.
                yield from stream.take(_BRACE)
                continue
            if is_object and not name and NAME in name_keys:
                name = key
                argument_keys.add(key)
            if not call.marked and name and name not in self._tools:
                return
            if is_object and name and key in argument_keys and not has_arguments:
                yield from literals.arguments(*self._begin(call, name), is_enclosed=True)
                has_arguments = True
                continue
            expected = key in (*name_keys, *argument_keys, *_OTHER_KEYS) or key in notation.first
            if not (call.marked or has_arguments or expected or key in self._schema(name).members):
                return
            value = yield from literals.whole_value()
            if key in name_keys and not name and isinstance(value, str):
                name = self._name(value)
            else:
                others[key] = value
        closed = yield from literals.close()
        if not has_arguments:
            # They came before the name, or as a string, or beside the name.
            schema = self._schema(name)
            given = [x for key, x in others.items() if key in argument_keys - {*schema.members}]
            beside = {key: x for key, x in others.items() if key in schema.members}
            found = given[0] if given else beside
            found = meant(found or "{}", _OBJECTS) if isinstance(found, str) else found
            if not (closed and name and isinstance(found, dict | None)):
                return
            self._begin(call, name)[1](dumps(typed(found or {}, schema)))
        call.is_whole = True

    def _schema(self, name: str) -> Schema:
        return self._tools[name].parameters if name in self._tools else ANY

    def _begin(self, call: _Call, name: str) -> tuple[Schema, Sink]:
        """The schema of the call's arguments, and where their JSON goes."""

        def write(text: str) -> None:
            call.pieces.append(text)
            if call.is_out:
                self._calls.write(text)

        call.name, self.is_unoffered = name, name not in self._tools
        if name in self._tools and not call.held and name not in self._in_thoughts:
            call.is_out = self.is_writing = True
            self._stream.end_record()
            self._calls.start(name)
        return self._schema(name), write

    def _finish(self, call: _Call, *, in_thought: bool) -> None:
        arguments = "".join(call.pieces)
        if not call.is_out and arguments not in self._in_thoughts.get(call.name, ()):
            self._calls.start(call.name)
            self._calls.write(arguments)
        if in_thought:
            self._in_thoughts.setdefault(call.name, set()).add(arguments)


def _unwrapping(opening: str, match: re.Match[str], earlier: str) -> str:
    """What is to close the code fence or the foreign tag that calls stand in, if they do."""
    if tag := match.groupdict().get("wrapper"):
        return f"</{tag}>"
    if opening.count("```") % 2:
        return "" if earlier else "```"
    return earlier


def _spaced(text: str) -> re.Pattern[str]:
    return re.compile(SPACE + exact(text))
