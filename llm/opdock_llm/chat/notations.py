"""Learning a template's notation for calls, from what it writes round those of a few samples."""

import re
from dataclasses import replace
from typing import Any

from opdock_llm.chat.calls import Literals, Marks, Notation, Tags
from opdock_llm.chat.probes import ANSWER, FUNCTIONS, IDS, KEYS, VALUES
from opdock_llm.chat.skeletons import (
    ID,
    KEY,
    NAME,
    NUMBER,
    TYPE,
    atoms,
    common_end,
    common_start,
    markers,
)
from opdock_llm.chat.turns import Replies, Turn, past_thought

_A, _B = VALUES
_PAIR = dict(zip(KEYS, VALUES, strict=True))
_NUMBER, _MAX_HOLES = 7351, 10
_AWKWARD = f"{_A}<&\né{_B}"
_HOLES = {NAME: "|".join(FUNCTIONS), KEY: "|".join(KEYS), ID: "|".join(IDS), NUMBER: r"\b[0-2]\b"}
_LITERAL = re.compile(
    rf"""(?P<bracket>[{{(])(?P<indent>\s*)(?P<key_quote>["']?){KEY}(?P=key_quote)\s*[:=]\s*
    (?P<quote>\S{{0,16}}?){_A}(?P=quote)\s*,?\s*["']?{KEY}["']?\s*[:=]\s*(?P=quote){_B}(?P=quote)\s*[}})]""",
    re.VERBOSE,
)
_NAME_MEMBER = re.compile(rf'"(\w+)"\s*:\s*"{NAME}"')
_LAST_KEY = re.compile(rf'"(\w+|{NAME})"\s*:\s*\Z')
_EXAMPLE = {
    FUNCTIONS[0]: "tool_name",
    KEYS[0]: "parameter_name",
    _A: "its value",
    IDS[0]: "a1b2c3d4e",
}


class _Samples:
    def __init__(self, replies: Replies, turn: Turn) -> None:
        self._replies, self._turn = replies, turn

    def text(self, *calls: dict[str, Any], content: str = "") -> str:
        text = self._replies.of(self._replies.habits.sample(*calls, content=content))
        start, name, rest = text.partition(FUNCTIONS[0])
        return (start if content else past_thought(start, self._turn)) + name + rest

    def skeleton(self, *calls: dict[str, Any], content: str = "") -> str:
        text = self.text(*calls, content=content)
        for hole, values in _HOLES.items():
            text = re.sub(values, hole, text)
        return text

    def around(self, value: Any) -> str:
        """What follows the key of a call's one argument."""
        return self.skeleton({KEYS[0]: value}).partition(KEY)[2]


def learn_notation(replies: Replies, turn: Turn) -> Notation | None:
    """None if the template writes no calls, or writes them in a way that cannot be read."""
    samples = _Samples(replies, turn)
    one = samples.skeleton(_PAIR) if replies.habits.writes_calls else ""
    holes = "".join(re.findall(f"[{NAME}{KEY}{ID}{NUMBER}]|{_A}|{_B}", one))
    # Each hole is a repetition in a pattern, so a template may not have them at will.
    if len(holes) > _MAX_HOLES + len(_A + _B) or not re.search(
        f"{NAME}.*{KEY}.*{_A}.*{KEY}.*{_B}", holes
    ):
        return None
    if not (found := _literals(samples, one) or _tags(samples, one)):
        return None
    arguments, written = found
    backwards = samples.text(dict(reversed(_PAIR.items())))
    arguments = replace(arguments, sorted_keys=backwards.find(_A) < backwards.find(_B))
    head, _, ending = one.partition(written)
    first, named, infix = head.partition(NAME)
    if not named:
        return None

    between = None
    if replies.habits.several_calls:
        pieces = samples.skeleton(_PAIR, _PAIR).split(written)
        if len(pieces) == 3:
            between, ending = pieces[1].partition(NAME)[0], pieces[2]
    _, answered, rest = samples.skeleton(_PAIR, content=ANSWER).partition(ANSWER)
    example = samples.text({KEYS[0]: _A})
    if markers(
        closing := turn.content_closing
    ):  # Some go on to write the empty content as a message.
        ending = "".join(ending.partition(closing)[:2])
        before, value, after = example.partition(_A)
        example = before + value + after.partition(closing)[0]
    for word, meaning in _EXAMPLE.items():
        example = example.replace(word, meaning)
    return Notation(
        first=first,
        after_text=rest.partition(NAME)[0] if answered and NAME in rest else first,
        infix=infix,
        arguments=arguments,
        between=between,
        ending=ending,
        envelope=_envelope(head) if isinstance(arguments, Literals) else None,
        example=example.strip(),
    )


def _envelope(head: str) -> Marks | None:
    _, brace, members = head.rpartition("{")
    name, last = _NAME_MEMBER.search(members), _LAST_KEY.search(members)
    if not (brace and last and (name or last[1] == NAME)):
        return None
    return Marks(name[1] if name else NAME, last[1])


def _literals(samples: _Samples, one: str) -> tuple[Literals, str] | None:
    """The form of the arguments if they are one literal, and their text in the sample."""
    if not (found := _LITERAL.search(one)) or not found["quote"]:
        return None
    keywords, quote = found["bracket"] == "(", found["quote"]
    awkward = samples.around(_AWKWARD)
    literals = Literals(
        keywords=keywords,
        bare_keys=not keywords and not found["key_quote"],
        raw_quote="" if quote in "\"'" else quote,
        pythonic=keywords or quote == "'",
        unescaped=quote in "\"'" and _AWKWARD in awkward,
        only_ascii="\\u00e9" in awkward,
        indented="\n" in found["indent"],
    )
    return literals, found[0]


def _tags(samples: _Samples, one: str) -> tuple[Tags, str] | None:
    """The form of the arguments if each has marks of its own, and their text in the sample."""
    start, _, rest = one.partition(_A)
    middle, _, end = rest.partition(_B)
    before_key, _, after_key = start.rpartition(KEY)
    joint = middle.rpartition(KEY)[0]
    before_key = common_end(before_key.rpartition(NAME)[2], joint)
    joint = joint.removesuffix(before_key)
    closing = common_start(joint, end)
    if not (before_key + after_key).strip() or not (closing or before_key):
        return None
    written = f"{before_key}{KEY}{after_key}{_A}{middle}{_B}{closing}"

    before_number = samples.around(_NUMBER).partition(str(_NUMBER))[0]
    quoted = after_key == before_number + '"' and closing.startswith('"')
    tags = Tags(
        opening=before_key + KEY + (before_number if quoted else after_key),
        closing=closing[quoted:],
        separator=joint.removeprefix(closing),
        quoted=quoted,
    )
    listed = samples.around([_A]).partition(_A)[0]
    item = re.search(rf"{re.escape(before_key)}(\w+){re.escape(after_key)}\Z", listed)
    before, found, after = samples.around(_AWKWARD).removeprefix(after_key).partition(_AWKWARD)
    tags = replace(
        _with_types(samples, tags, before_number),
        guard=Marks(before, after.partition(closing)[0]) if found and before else None,
        item_key=item[1] if item else "",
        pythonic=listed.endswith("'"),
    )
    return tags, written


def _with_types(samples: _Samples, tags: Tags, before_number: str) -> Tags:
    """Finds the word of the opening mark that tells a string from a number, if there is one."""
    before_key, _, after_key = tags.opening.partition(KEY)
    words, others = atoms(after_key), atoms(before_number)
    differing = [at for at, pair in enumerate(zip(words, others, strict=False)) if len({*pair}) > 1]
    if len(words) != len(others) or len(differing) != 1:
        return tags
    (at,) = differing
    values = {"string": _A, "integer": 3, "number": 3.5, "boolean": True, "null": None}
    names = {
        kind: "".join(atoms(samples.around(value))[at : at + 1])
        for kind, value in (values | {"array": [], "object": {}}).items()
    }
    opening = before_key + KEY + "".join([*words[:at], TYPE, *words[at + 1 :]])
    return replace(tags, opening=opening, type_names=tuple(names.items()))
