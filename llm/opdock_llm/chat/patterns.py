"""The patterns by which a dialect's marks are found, loose enough for the slips of real models."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from opdock_llm.chat.calls import Notation, Tags
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.skeletons import (
    ID,
    KEY,
    NAME,
    NUMBER,
    TYPE,
    atoms,
    distinct,
    markers,
    units,
)
from opdock_llm.chat.stream import (
    AT_END,
    SPACE,
    TAKEN,
    any_of,
    exact,
    maybe,
    none_of,
    one_of,
    run_of,
    run_without,
)

QUOTE = one_of("\"'")
_ANY_QUOTE = f"(?>{maybe(QUOTE)})"
BARE_KEY = none_of(r"""\s:=,(){}\[\]"'<.""") + maybe(run_without(r"""\n:=,(){}\[\]"'<""", 128))
IDENTIFIER = run_of(r"\w\-.$", 128)
FENCE = exact("```") + maybe(run_of("a-z_", 16)) + SPACE
_NAME = run_of(r"\w.:/\-", 128)
_HOLES = {
    NAME: SPACE + _NAME,
    KEY: none_of(r"""/<>\n"'""") + maybe(run_without(r'<>\n"', 128)),
    TYPE: run_of(r"\w", 16),
    ID: run_of(r"\w.:\-", 64),
    NUMBER: run_of("0-9", 6),
}
_OBJECT = exact("{") + SPACE
_OBJECT_WITH_A_KEY = _OBJECT + any_of([QUOTE, exact("}"), BARE_KEY + one_of(":=")])
OBJECT_START = re.compile(SPACE + _OBJECT_WITH_A_KEY)


def loose(skeleton: str, **groups: str) -> str:
    """A skeleton with any white space for its own, and any quote or none. `groups` name holes."""
    names, parts = {hole: name for name, hole in groups.items()}, []
    for piece in re.findall(r"\s+|.", skeleton):
        if piece in names:
            parts.append(f"(?P<{names.pop(piece)}>{_HOLES[piece]})")
        elif piece.isspace():
            parts.append(SPACE)
        else:
            parts.append(_ANY_QUOTE if piece in "\"'" else _HOLES.get(piece) or exact(piece))
    return "".join(parts)


def _unit(*skeletons: str) -> str:
    """Any one marker of the skeletons, with or without a text that follows it in one of them."""
    following: dict[str, list[str]] = {}
    for skeleton in skeletons:
        for marker, text in units(skeleton)[1]:
            following.setdefault(marker, []).append(text)
    return any_of(
        exact(marker) + maybe(SPACE + any_of(map(loose, distinct(following[marker]))))
        if distinct(following[marker])
        else exact(marker)
        for marker in distinct(following)
    )


def _leads(*skeletons: str) -> str:
    return any_of(map(loose, distinct(units(skeleton)[0] for skeleton in skeletons)))


def _several(pattern: str, least: int = 1) -> str:
    return f"(?:{pattern}{SPACE}){{{least},12}}"


def _searching(patterns: Iterable[str], **named: str) -> re.Pattern[str]:
    plain = re.sub(r"\(\?P<\w+>", "(?:", any_of(patterns))
    return re.compile(any_of([*(f"(?P<{k}>{x})" for k, x in named.items()), plain]))


@dataclass(frozen=True)
class Head:
    """The start of a call: up to the arguments if it has the name, or else up to its object."""

    notation: Notation
    marked: re.Pattern[str]
    """For anywhere in a reply."""
    leading: re.Pattern[str]
    """For where content would start, and after a call. There the opening marks may be missing."""


class CallPatterns:
    def __init__(self, notation: Notation, header_end: str = "") -> None:
        """`header_end` ends each header of a reply that is a series of messages."""
        self.notation, arguments = notation, notation.arguments
        first, after_text = notation.first, notation.after_text
        if notation.envelope:
            first, after_text = (notation.head(x).rpartition("{")[0] for x in (first, after_text))
        self.closer = _closer(notation)
        """A mark that may follow the last argument."""
        self.leftover = any_of([_unit(notation.ending, notation.between or ""), one_of(r"\]}),;")])
        """A piece of what follows a call."""

        unit = _unit(first, after_text)
        lead = _leads(after_text, first if markers(first) and NAME not in first else "")
        marked = maybe(lead + SPACE) + _several(unit) if markers(after_text) else lead + SPACE
        if markers(first) and not markers(after_text):
            marked = any_of([_several(unit), marked])
        last_text = "".join(text for _, text in units(first)[1][-1:])
        leading = maybe(_leads(first, after_text, last_text) + SPACE) + _several(unit, 0)
        self.opening = marked

        # Models of every notation also write JSON between their own marks.
        json = maybe(FENCE) + maybe(exact("[") + SPACE) + TAKEN + _OBJECT + QUOTE
        self.heads = [self._head(marked, leading, json)]
        if notation.envelope:
            return
        starts = [_OBJECT_WITH_A_KEY, self.closer]
        if isinstance(arguments, Tags):
            starts.append(loose(arguments.opening.strip()))
        elif arguments.keywords:
            starts = [exact("(")]
        infix_lead, infix_units = units(notation.infix)
        infix = loose(infix_lead) if "`" not in infix_lead else maybe(FENCE)
        infix += "".join(maybe(SPACE + loose(x) + SPACE + loose(y)) for x, y in infix_units)
        if header_end:
            # Models put the recipient anywhere in a header, where templates put it first.
            recipient = loose("".join(first.split()[-1:]))
            marked = leading = maybe(_HEADER_MARK + _header_words(header_end)) + recipient
            infix = _header_words(header_end) + exact(header_end)
        name = f"{maybe(QUOTE)}(?P<name>{_NAME}){maybe(QUOTE)}"
        named = name + SPACE + infix + TAKEN + SPACE + any_of(starts)
        self.heads.insert(0, self._head(marked, leading, named))

    def _head(self, marked: str, leading: str, rest: str) -> Head:
        return Head(
            self.notation,
            re.compile(f"{maybe(FENCE)}(?P<opening>{marked}){rest}"),
            re.compile(f"{SPACE}{maybe(FENCE)}(?P<opening>{leading}){rest}"),
        )


_HEADER_MARK = exact("<|") + run_of(r"\w", 32) + exact("|>")


def _header_words(end: str) -> str:
    """Any words and markers of a header, short of its `end`."""
    word = one_of(r"\w .=/\-")
    return f"(?:(?!{re.escape(end)}){_HEADER_MARK}|{word}){{0,96}}?"


def _closer(notation: Notation) -> str:
    ending, own = notation.ending, notation.arguments
    inner = [own.opening, own.closing] if isinstance(own, Tags) else []
    closers = [exact(x) for x in markers(ending) if x not in markers(*inner)]
    # One that shares its markers with the arguments must go on until it differs from them.
    start = ""
    for atom in atoms(ending.strip()) if inner else ():
        start += atom
        if not any(each.strip().startswith(start) for each in inner) and not start.isspace():
            return any_of([loose(start), *closers])
    return any_of(closers)


class TagPatterns:
    def __init__(self, tags: Tags, calls: CallPatterns) -> None:
        self.tags = tags
        opening, closing = tags.opening.strip(), tags.closing.strip()
        after_opening = tags.opening[len(tags.opening.rstrip()) :]
        before_closing = tags.closing[: len(tags.closing) - len(tags.closing.lstrip())]
        edge = maybe(exact(before_closing or tags.opening[: -len(tags.opening.lstrip())]))
        separator = maybe(loose(tags.separator.strip()) + SPACE)
        keyed = loose(opening, key=KEY, type=TYPE)
        self.opening = re.compile(SPACE + separator + keyed + maybe(exact(after_opening)))
        self.closing = re.compile(SPACE + loose(closing))

        # A closing mark within a value is told from the real one by what follows it.
        follows = any_of([separator + loose(opening), calls.closer, loose(closing), AT_END])
        closed = maybe(exact(before_closing)) + (loose(closing) or exact(tags.closing))
        over = calls.closer + SPACE + _several(calls.leftover, 0)
        over += any_of([AT_END, calls.opening + none_of(r"\s"), exact("```")])
        self.value_end = re.compile(
            any_of(
                [
                    f"(?P<closed>{closed}){TAKEN}{SPACE}{follows}",
                    edge + loose(opening, key=KEY),
                    edge + over,
                ]
            )
        )
        if guard := tags.guard:
            self.guard = re.compile(exact(guard.opening))
            self.guard_end = re.compile(exact(guard.closing) + SPACE + loose(closing))


class Patterns:
    """All that a reader looks for, in a reply that may or may not have calls."""

    def __init__(self, dialect: Dialect, with_calls: bool) -> None:
        turn, (opening, closing) = dialect.turn, dialect.thought
        header_end = dialect.header_end
        self.calls = {
            notation: _call_patterns(notation, header_end if notation == dialect.calls else "")
            for notation in (dialect.notations if with_calls else ())
        }
        self.heads = [head for calls in self.calls.values() for head in calls.heads]
        own = self.calls.get(dialect.calls)
        tags = dialect.calls.arguments
        self.tags = TagPatterns(tags, own) if own and isinstance(tags, Tags) else None
        self.closer = any_of(calls.closer for calls in self.calls.values())
        self.closed = re.compile(SPACE + maybe(exact("]") + SPACE) + self.closer)
        self.after_call = re.compile(
            SPACE + any_of([*(x.leftover for x in self.calls.values()), _unit(turn.end)])
        )

        lead, closing_units = units(closing)
        thought_end = loose(lead + "".join(closing_units[0] if closing_units else ()))
        self.thought_opening = re.compile(SPACE + exact(opening))
        self.after_thought = re.compile(SPACE + any_of([_unit(closing), thought_end]))
        content_openings = [exact(x.strip() if markers(x) else x) for x in turn.content_openings]
        if header_end:
            start = any_of([_HEADER_MARK, exact("to=")])
            content_openings.append(start + _header_words(header_end) + exact(header_end))
        self.content_opening = re.compile(SPACE + any_of(content_openings))

        calls = [head.marked.pattern for head in self.heads]
        self.in_thought = _searching(calls, closing=thought_end)
        ending = _several(_unit(turn.content_closing, turn.end)) + AT_END
        if markers(*turn.content_openings):  # Its reply is a series of messages.
            ending = any_of([ending, _unit(turn.content_closing, turn.end, closing)])
        named = {"ending": ending}
        if turn.thinks and not markers(*turn.content_openings):
            named |= {"opening": exact(opening), "closing": thought_end + one_of(r"\n")}
        if with_calls:
            keys = [each.envelope.opening for each in self.calls if each.envelope]
            named["object"] = _OBJECT + QUOTE + any_of(exact(x) for x in keys if x != NAME) + QUOTE
        self.in_content = _searching(calls, **named)


_call_patterns = lru_cache(maxsize=32)(CallPatterns)
patterns_of = lru_cache(maxsize=16)(Patterns)
