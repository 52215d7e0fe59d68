"""The patterns by which a dialect's marks are found, loose enough for the slips of real models."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from opdock_llm.chat.calls import TAUGHT, Literals, Notation, Tags
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.skeletons import (
    ID,
    KEY,
    MARKER,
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
    KEY: none_of(r"""/<>\n"'""") + maybe(run_without(r'<>\n"', 128) + "?"),
    TYPE: run_of(r"\w", 16),
    ID: run_of(r"\w.:\-", 64),
    NUMBER: run_of("0-9", 6),
}
_OBJECT = exact("{") + SPACE
_OBJECT_WITH_A_KEY = _OBJECT + any_of([QUOTE, exact("}"), BARE_KEY + one_of(":=")])
OBJECT_START = re.compile(SPACE + _OBJECT_WITH_A_KEY)
_KEYWORDS = exact("(") + SPACE + any_of([IDENTIFIER + SPACE + one_of(":="), exact(")")])
_SECOND_BRACE = maybe(exact("{"))
"""Some templates show the model an example whose braces are doubled."""
_WRAPPER = exact("<") + f"(?P<wrapper>{run_of('a-z_|', 16)})" + exact(">") + SPACE
_ATTRIBUTE = SPACE + maybe(run_of("a-z_", 16)) + exact("=") + _ANY_QUOTE
"""Models mix up `<function=f>` and `<function name="f">`."""
_LAST_ATTRIBUTE = re.compile(r"""(?:(?:^| )\w+)?=["']?\Z""")
_TYPE_ATTRIBUTE = re.compile(rf"""( \w+=["']?{TYPE}["']?)""")
_PUNCTUATION = one_of(r"\]}),;")
_STRAY = any_of([run_without("<{", 128) + one_of(r"\n"), one_of(",;.")])
"""Text between two tags of a call. Words count only if the next tag starts a line."""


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


def _before_word(skeleton: str) -> str:
    """A skeleton that a name or a key follows, perhaps as the value of an attribute."""
    start, found = _LAST_ATTRIBUTE.subn("", skeleton)
    return loose(start) + _ATTRIBUTE * found


def _unit(*skeletons: str) -> str:
    """Any one marker of the skeletons, with or without a text that follows it in one of them."""
    following: dict[str, list[str]] = {}
    for skeleton in skeletons:
        for marker, text in units(skeleton)[1]:
            following.setdefault(marker, []).append(text)
    return any_of(
        exact(marker) + maybe(SPACE + any_of(map(_before_word, distinct(following[marker]))))
        if distinct(following[marker])
        else exact(marker)
        for marker in distinct(following)
    )


def _argument_opening(skeleton: str, *, keys: bool = False) -> str:
    """The mark before a value. Its type, its `>`, or one of several markers may be missing.

    With `keys` the key is the group `key`, or `bare` if no marker precedes it.
    """
    before, _, after = skeleton.partition(KEY)
    key = _before_word(before) + loose(KEY, **{"key": KEY} if keys else {})
    lead, marked = units(after)
    if not lead and len(marked) == 2 and not any(text for _, text in marked):
        key_end, value_start = (loose(marker) for marker, _ in marked)
        key_end += maybe(SPACE + value_start)
        bare = f"(?P<bare>{IDENTIFIER})" if keys else IDENTIFIER
        return any_of([key + any_of([key_end, value_start]), bare + key_end])
    if after.lstrip("\"'") == ">":
        return key + _ANY_QUOTE + one_of(r">\n")
    start, *rest = _TYPE_ATTRIBUTE.split(after, maxsplit=1)
    kind = maybe(loose(rest[0], **{"type": TYPE} if keys else {})) + loose(rest[1]) if rest else ""
    return key + loose(start, **{"type": TYPE} if keys else {}) + kind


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

    calls: "CallPatterns"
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
        self.leftover = any_of([_unit(notation.ending, notation.between or ""), _PUNCTUATION])
        """A piece of what follows a call."""

        unit = _unit(first, after_text)
        lead = _leads(after_text, first if markers(first) and NAME not in first else "")
        marked = maybe(lead + SPACE) + _several(unit) if markers(after_text) else lead + SPACE
        if markers(first) and not markers(after_text):
            marked = any_of([_several(unit), marked])
        last_marker, last_text = units(first)[1][-1] if markers(first) else ("", "")
        leading = maybe(_leads(first, after_text, last_text) + SPACE) + _several(unit, 0)
        if last_text == "=":  # Its tag may lack the first bracket, as in `function=f>`.
            marked += maybe(exact(last_marker[1:] + last_text))
            leading = any_of([leading, marked])
        if isinstance(arguments, Tags) and len(markers(first)) > 1:
            interrupted = exact(markers(first)[0]) + _STRAY + SPACE + _several(unit)
            marked, leading = any_of([marked, interrupted]), any_of([leading, interrupted])
        self.opening = marked
        self.tags = TagPatterns(arguments, self) if isinstance(arguments, Tags) else None

        # Models of every notation also write JSON between their own marks, or in any tag.
        json = maybe(FENCE) + maybe(exact("[") + SPACE) + _SECOND_BRACE + TAKEN + _OBJECT + QUOTE
        self.heads = [self._head(marked, leading, json, wrapper=f"(?:{_WRAPPER})??")]
        if notation.envelope:
            return
        if re.fullmatch(r"\w+[:.]", last_text):  # A word such as `call:` may be all of the opening.
            marked = any_of([marked, exact(last_text)])
        starts = self._argument_starts(arguments)
        infix_lead, infix_units = units(notation.infix)
        infix = loose(infix_lead) if "`" not in infix_lead else maybe(FENCE)
        infix = maybe(infix) if infix_lead.lstrip("\"'") == ">" else infix
        infix += "".join(maybe(SPACE + loose(x) + SPACE + loose(y)) for x, y in infix_units)
        if header_end:
            # Models put the recipient anywhere in a header, where templates put it first.
            field, equals, namespace = "".join(first.split()[-1:]).partition("=")
            recipient = loose(field + equals) + maybe(loose(namespace))
            marked = leading = maybe(_HEADER_MARK + _header_words(header_end)) + recipient
            infix, starts = _header_words(header_end) + exact(header_end), [*starts, AT_END]
        name = f"{maybe(QUOTE)}(?P<name>{_NAME}){maybe(QUOTE)}"
        follows, empty_tag = [SPACE + any_of(starts)], ""
        if isinstance(arguments, Tags) and infix_lead.endswith(">"):
            follows.append("(?<=>)" + _STRAY + SPACE + _argument_opening(arguments.opening.strip()))
            empty_tag = exact("/>")
        elif infix_units and not header_end:  # After a marker such as `[ARGS]`, nothing need come.
            follows.append(f"(?<={re.escape(infix_units[-1][0])}){SPACE}{any_of([AT_END, marked])}")
        rest = any_of([empty_tag, infix + _SECOND_BRACE + TAKEN + any_of(follows)])
        self.heads.insert(0, self._head(marked, leading, name + SPACE + rest))

    def _argument_starts(self, arguments: Literals | Tags) -> list[str]:
        """What may follow a call's name."""
        if isinstance(arguments, Tags):
            return [_OBJECT_WITH_A_KEY, self.closer, _argument_opening(arguments.opening.strip())]
        if arguments.keywords:
            return [exact("(")]
        quoted_key = arguments.raw_quote and _OBJECT + exact(arguments.raw_quote)
        return [_OBJECT_WITH_A_KEY, self.closer, _KEYWORDS, quoted_key]

    def _head(self, marked: str, leading: str, rest: str, wrapper: str = "") -> Head:
        return Head(
            self,
            re.compile(f"{maybe(FENCE)}(?P<opening>{marked}){rest}"),
            re.compile(f"{SPACE}{maybe(FENCE)}{wrapper}(?P<opening>{leading}){rest}"),
        )


_HEADER_MARK = exact("<|") + run_of(r"\w", 32) + exact("|>")


def _header_words(end: str) -> str:
    """Any words and markers of a header, short of its `end`."""
    word = none_of(r"<\n")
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
        keyed = _argument_opening(opening, keys=True)
        self.opening = re.compile(SPACE + separator + keyed + maybe(exact(after_opening)))
        self.closing = re.compile(SPACE + loose(closing))

        # A closing mark within a value is told from the real one by what follows it.
        next_tag = SPACE + any_of([separator + _argument_opening(opening), calls.closer])
        self.stray = re.compile(_STRAY + TAKEN + next_tag)
        others = SPACE + any_of([calls.opening, loose(closing), AT_END])
        follows = any_of([next_tag, others, _STRAY + next_tag if closing else ""])
        end_tag = edge + exact("</") + f"(?P<tag>{IDENTIFIER})" + exact(">")
        closed = maybe(exact(before_closing)) + (loose(closing) or exact(tags.closing))
        over = calls.closer + SPACE + _several(calls.leftover, 0)
        over += any_of([AT_END, calls.opening + none_of(r"\s"), exact("```")])
        ending = calls.notation.ending.strip()
        self.value_end = re.compile(
            any_of(
                [
                    f"(?P<closed>{closed}){TAKEN}{follows}",
                    edge + loose(opening, key=KEY),
                    edge + over,
                    edge + loose(ending) if len(markers(ending)) > 1 else "",
                    f"(?P<end_tag>{end_tag}){any_of([next_tag, SPACE + AT_END])}",
                ]
            )
        )
        if guard := tags.guard:
            self.guard = re.compile(exact(guard.opening))
            self.guard_end = re.compile(exact(guard.closing) + SPACE + loose(closing))


class Patterns:
    """All that a reader looks for, in a reply that may or may not have calls."""

    def __init__(self, dialect: Dialect, with_calls: bool) -> None:
        self._compile_calls(dialect, dialect.notations if with_calls else [])
        turn, (opening, closing) = dialect.turn, dialect.thought
        header_end, is_series = dialect.header_end, bool(markers(*turn.content_openings))

        lead, closing_units = units(closing)
        thought_end = loose(lead + "".join(closing_units[0] if closing_units else ()))
        thought_start, unmarked_start = exact(opening), ""
        if found := re.fullmatch(rf"({MARKER.pattern})(\w+)", opening):
            # As in `<|channel>thought`, of which either part may be missing.
            thought_start = _several(exact(found[1])) + maybe(exact(found[2]))
            unmarked_start = exact(found[2] + "\n")
        self.thought_opening = re.compile(SPACE + any_of([thought_start, unmarked_start]))
        self.after_thought = re.compile(SPACE + any_of([_unit(closing), thought_end]))
        content_openings = [exact(x.strip() if markers(x) else x) for x in turn.content_openings]
        if header_end:
            start = any_of([_HEADER_MARK, exact("to=")])
            content_openings.append(start + _header_words(header_end) + exact(header_end))
        self.content_opening = re.compile(SPACE + any_of(content_openings))

        calls = [head.marked.pattern for head in self.heads]
        next_message = any_of(exact(x.strip()) for x in turn.content_openings if markers(x))
        next_message = maybe(_unit(closing)) + next_message
        self.in_thought = _searching(calls, closing=thought_end, unclosed=next_message)
        ending = _several(_unit(turn.content_closing, turn.end)) + AT_END
        if is_series:
            ending = any_of([ending, _unit(turn.content_closing, turn.end, closing)])
        named = {"ending": ending}
        if turn.thinks and "|" in opening and not is_series:  # No prose has such marks.
            named |= {"thought": thought_start, "stray": thought_end}
        elif turn.thinks and not is_series:
            line_end = any_of([one_of(r"\n"), AT_END])
            named |= {"opening": exact(opening), "closing": thought_end + line_end}
        if with_calls:
            keys = [each.envelope.opening for each in dialect.notations if each.envelope]
            named["object"] = _OBJECT + QUOTE + any_of(exact(x) for x in keys if x != NAME) + QUOTE
            closers = markers(dialect.calls.ending, TAUGHT.ending)
            named["call_end"] = any_of(exact(x) for x in closers if x not in dialect.inner_marks)
        self.in_content = _searching(calls, **named)

    def _compile_calls(self, dialect: Dialect, notations: list[Notation]) -> None:
        calls = [_call_patterns(x, dialect.header_end * (x == dialect.calls)) for x in notations]
        self.heads = [head for each in calls for head in each.heads]
        self.call_openings = {*markers(*(x.first for x in notations))}
        self.closer = any_of(each.closer for each in calls)
        # Where calls have no marks, the end of the reply is all that can close one.
        closer = any_of([self.closer, "" if dialect.trigger else AT_END])
        self.closed = re.compile(SPACE + maybe(exact("]") + SPACE) + closer)
        endings = [x.ending for x in notations]
        others = [dialect.turn.end, *(x.between or "" for x in notations)]
        others += [x.arguments.closing for x in notations if isinstance(x.arguments, Tags)]
        self.after_call = re.compile(SPACE + any_of([_unit(*endings, *others), _PUNCTUATION]))
        closed = f"(?:{SPACE}{any_of([_unit(*endings), exact(']')])}){{0,12}}+"
        self.mention_end = re.compile(closed + maybe(exact(" ")) + one_of(r"\w`."))
        """What follows the arguments of a call in mid-sentence."""


_call_patterns = lru_cache(maxsize=32)(CallPatterns)
patterns_of = lru_cache(maxsize=16)(Patterns)
