"""Chats for the templates that need the user and the assistant to take turns."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

from opdock_llm.chat.habits import Habits
from opdock_llm.chat.messages import Message, joined_content
from opdock_llm.chat.probes import ANSWER, ASKING, IDS, KEYS, TOOLS, VALUES, probe

_ACKNOWLEDGEMENT: Message = {"role": "assistant", "content": "OK."}
"""It has a word, since some templates refuse an empty message."""
_AGAIN: Message = {"role": "user", "content": VALUES[1]}


def with_alternating_roles(messages: Sequence[Message], source: str) -> list[Message]:
    """Joins the user's messages in a row, and ends the assistant's turn after a tool's result."""
    recast: list[Message] = []
    for is_user, group in itertools.groupby(messages, lambda m: m["role"] == "user"):
        run = list(group)
        if is_user and recast and recast[-1]["role"] == "tool" and _must_answer_results(source):
            recast.append(_ACKNOWLEDGEMENT)
        if is_user and len(run) > 1 and _must_answer_user(source):
            run = [{**run[0], "content": joined_content(run)}]
        recast += run
    return recast


@lru_cache(maxsize=64)
def _must_answer_user(source: str) -> bool:
    return _needs_answer(source, [ASKING])


@lru_cache(maxsize=64)
def _must_answer_results(source: str) -> bool:
    call = Habits.of(source).sample({KEYS[0]: VALUES[0]})
    result = {"role": "tool", "tool_call_id": IDS[0], "content": VALUES[0]}
    return _needs_answer(source, [ASKING, call, result], tools=TOOLS)


def _needs_answer(source: str, chat: Sequence[Message], **variables: object) -> bool:
    """Whether the user's message may follow this chat only after one of the assistant's."""

    def takes(*more: Message) -> bool:
        text = probe(source, [*chat, *more, _AGAIN], **variables)
        return ASKING["content"] in text and _AGAIN["content"] in text

    answer = {"role": "assistant", "content": ANSWER}
    return not takes() and takes(Habits.of(source).complete(answer))
