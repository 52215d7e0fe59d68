"""Learning what a template writes round the thought and the content of a reply."""

import re
from dataclasses import dataclass, replace
from typing import Any

from opdock_llm.chat.calls import Marks
from opdock_llm.chat.habits import Habits
from opdock_llm.chat.messages import Message
from opdock_llm.chat.probes import (
    ANSWER,
    ASKING,
    FUNCTIONS,
    KEYS,
    QUESTION,
    THOUGHT,
    TOOLS,
    VALUES,
    probe,
)
from opdock_llm.chat.skeletons import (
    MARKER,
    atoms,
    common_end,
    common_start,
    distinct,
    markers,
    through_marker,
)

MAX_SKELETON = 4096
"""A template that writes more than this round a sample's values teaches nothing."""

_USUAL = Marks("<think>\n", "\n</think>\n\n")
_CLOSING_TAG = re.compile(
    r"[<\[]/[\w:|]{0,32}?(?:think|thought|reason)\w{0,32}[>\]]", re.IGNORECASE
)
_ANSWERING: Message = {"role": "assistant", "content": ANSWER}
_ARGUMENTS = {KEYS[0]: VALUES[0]}


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The marks of a reply, with the white space that the template puts beside them."""

    thought: Marks = _USUAL
    thinks: bool = False
    """Whether the template knows of thoughts. If not, `thought` has the usual marks."""
    content_openings: tuple[str, ...] = ()
    """What a model writes before its content, such as the name of a channel."""
    content_closing: str = ""
    end: str = ""
    """What ends any message, whatever its role."""
    last_marks: frozenset[str] = frozenset()
    """The markers with which a reply of content, and one of calls, are over."""


class Replies:
    """Renders sample replies, and cuts each down to what the model itself would write."""

    def __init__(self, source: str) -> None:
        self.source, self.habits = source, Habits.of(source)
        self._tools = TOOLS if self.habits.writes_calls else None
        choices: list[dict[str, bool]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
        prompts = [self._tail(add_generation_prompt=True, **choice) for choice in choices]
        # One that adds a switch to the user's text cannot be compared with the others.
        self.prompts = [x for x in prompts if x[:1] == prompts[0][:1]]
        unanswered, answered = self._tail(), self._tail(_ANSWERING)
        self.epilogue = common_end(unanswered, answered.partition(ANSWER)[2])

        header, before = common_start(*self.prompts), answered.partition(ANSWER)[0]
        opener = header.removeprefix(unanswered)
        if opener and opener in before:  # Some put instructions between a chat and its reply.
            header = before[: before.index(opener) + len(opener)]
        elif roles := _other_role(header, before):
            self.prompts = [x.replace(*roles, 1) for x in self.prompts]
            header = header.replace(*roles, 1)
        past, found, _ = self._tail(_ANSWERING, {**ASKING, "content": "b"}).partition(ANSWER)
        self.header = common_start(header, before, past if found else before)

    def of(self, message: Message, **variables: Any) -> str:
        return self.parted(message, **variables)[0]

    def parted(self, message: Message, **variables: Any) -> tuple[str, str]:
        """The reply, and the part of the epilogue that follows it."""
        text = self._tail(message, **variables)
        text = text.removeprefix(common_start(self.header, text))
        epilogue = common_end(self.epilogue, text)
        return text.removesuffix(epilogue), epilogue

    def _tail(self, *messages: Message, **variables: Any) -> str:
        chat = [ASKING, *map(self.habits.complete, messages)]
        text = probe(self.source, chat, tools=self._tools, **variables)
        tail = text.rpartition(QUESTION)[2]
        return tail if len(tail) <= MAX_SKELETON else ""


def _other_role(prompt: str, history: str) -> tuple[str, str] | None:
    """The starts of two headers, if they differ in the name that they give the assistant."""
    shared = common_start(prompt, history)
    own, other = (re.match(r"\w+(?=[\n:])", x.removeprefix(shared)) for x in (prompt, history))
    return (shared + own[0], shared + other[0]) if own and other else None


def learn_turn(replies: Replies) -> Turn:
    before, answered, after = replies.of(_ANSWERING).partition(ANSWER)
    turn = _from_history(replies, before) or _from_prompts(replies) or _from_source(replies.source)
    openings = [*turn.content_openings, before if answered else ""]
    if replies.habits.writes_calls:
        with_calls = replies.of(replies.habits.sample(_ARGUMENTS, content=ANSWER))
        before, found, _ = with_calls.partition(ANSWER)
        openings += [before] if found and FUNCTIONS[0] not in before else []
    openings = [past_thought(opening, turn) for opening in openings]
    inner = markers(*turn.thought, *openings)

    def end_of(epilogue: str) -> str:
        ends = (x.end() for x in MARKER.finditer(epilogue) if x[0] not in inner)
        return epilogue[: next(ends, len(epilogue))] if markers(epilogue) else ""

    last_marks = []
    for message in _ANSWERING, replies.habits.sample(_ARGUMENTS):
        text, epilogue = replies.parted(message)
        own = re.split(f"{ANSWER}|{VALUES[0]}", text, maxsplit=1)[1:]
        last_marks += markers(*([end_of(epilogue)] if epilogue.strip() else own))[-1:]
    return replace(
        turn,
        content_openings=tuple(dict.fromkeys(filter(str.strip, openings))),
        content_closing=after,
        end=end_of(replies.epilogue),
        last_marks=frozenset(last_marks),
    )


def past_thought(text: str, turn: Turn) -> str:
    """The start of a reply without the empty thought that a template may put there."""
    opening, closing = (mark.strip() for mark in turn.thought)
    _, closed, rest = text.partition(closing)
    if closed:
        return rest.lstrip("\n")
    return text.partition(opening)[2].lstrip("\n") if opening in text else text


def _from_history(replies: Replies, before_content: str) -> Turn | None:
    """The marks of a thought, if the template writes one in the last message."""
    habits = replies.habits

    def thinking(message: Message) -> tuple[str, str, str]:
        return replies.of(message, enable_thinking=True).partition(THOUGHT)

    opening, found, rest = thinking(habits.with_thought(_ANSWERING, THOUGHT))
    if not found and "blocks" in replies.source:
        blocks = [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]
        opening, found, rest = thinking({**_ANSWERING, "content": {"blocks": blocks}})
        found = "" if "type" in opening else found
    calling = habits.with_thought(habits.sample(_ARGUMENTS), THOUGHT)
    with_calls = thinking(calling) if habits.writes_calls else ("", "", "")
    closing, answered, _ = rest.partition(ANSWER)
    content_opening = ""
    if found and answered:
        shared = common_end(closing, before_content)
        if shared.strip() and markers(closing.removesuffix(shared)):
            closing, content_opening = closing.removesuffix(shared), shared
        elif markers(own := common_start(closing, with_calls[2])) and markers(closing[len(own) :]):
            closing, content_opening = own, closing[len(own) :]
    elif with_calls[1] and VALUES[0] in with_calls[2]:  # Some keep a thought only beside calls.
        opening, closing = with_calls[0], through_marker(with_calls[2])
    else:
        return None
    if not closing.strip() or VALUES[0] in closing:
        return None
    if not (opening := _whole_opening(replies, opening, closing)).strip():
        return None
    return Turn(thought=Marks(opening, closing), thinks=True, content_openings=(content_opening,))


def _whole_opening(replies: Replies, opening: str, closing: str) -> str:
    """A template that always opens a thought leaves some or all of the mark in the header."""
    start, closed, rest = replies.header.rpartition(closing.strip())
    in_empty_thought = closed and markers(start) and not (opening + rest).strip()
    header = atoms(start if in_empty_thought else replies.header)
    words = {atom for atom in atoms(closing) if atom.isalnum()}
    if not opening.strip():
        prompts = distinct(x.removeprefix(replies.header) for x in replies.prompts)
        if prompts := [x for x in prompts if closing.strip() not in x]:
            return prompts[-1]
        while header and (not opening.strip() or header[-1] in words):
            opening = header.pop() + opening
    if header and opening and atoms(opening)[0] in words:
        opening = header.pop() + opening
    return opening


def _from_prompts(replies: Replies) -> Turn | None:
    """The marks of the empty thought with which a generation prompt turns thinking off."""
    for prompt in replies.prompts:
        empty = prompt.removeprefix(common_start(replies.header, prompt))
        found = list(MARKER.finditer(empty))
        if len(found) == 2 and not empty[found[1].end() :].strip():
            opening = empty[: found[1].start()].rstrip()
            if re.search("think|thought|reason", opening, re.IGNORECASE):
                cut = len(opening) + empty.startswith("\n", len(opening))
                return Turn(thought=Marks(empty[:cut], empty[cut:]), thinks=True)
    return None


def _from_source(source: str) -> Turn:
    """A template that writes no thought may still strip one, or describe its marks."""
    for closing in _CLOSING_TAG.findall(source):
        if closing == _USUAL.closing.strip():
            return Turn(thinks=True)
        if (opening := closing.replace("/", "", 1)) in source:
            return Turn(thought=Marks(opening, closing), thinks=True)
    return Turn()
