"""System messages, put where a template takes them."""

import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from opdock_llm.chat.habits import Habits
from opdock_llm.chat.messages import Message, text_of
from opdock_llm.chat.probes import ANSWER, ASKING, VALUES, probe

Position: TypeAlias = Literal["first", "second", "later"]

_ROLES = "system", "developer"


def with_usable_instructions(messages: Sequence[Message], source: str) -> list[Message]:
    """Joins leading system messages, and makes others the user's, if the template needs that.

    One in mid-chat stays in its place, so that the prompt before it is still in the cache.
    """
    count = sum(1 for _ in itertools.takewhile(lambda m: m["role"] in _ROLES, messages))
    knows_developer = re.search("[\"']developer[\"']", source)
    renames = not knows_developer and any(m["role"] == "developer" for m in messages[:count])
    if not knows_developer:  # An older template may drop the text of OpenAI's newer role.
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    leading, rest = [*messages[:count]], [*messages[count:]]
    if count > 1 and (renames or not _takes(source, "second")):
        leading = [{**leading[0], "content": _joined(leading)}]
    if leading and not _takes(source, "first"):
        return _as_the_users([*leading, *rest])
    is_misplaced = any(m["role"] in _ROLES for m in rest) and not _takes(source, "later")
    return leading + (_as_the_users(rest) if is_misplaced else rest)


@lru_cache(maxsize=64)
def _takes(source: str, position: Position) -> bool:
    """Whether the template writes a system message there, and keeps the first one too."""
    first, other = ({"role": "system", "content": text} for text in VALUES)
    chat: list[Message] = [first, ASKING]
    if position == "second":
        chat.insert(1, other)
    elif position == "later":
        chat += Habits.of(source).complete({"role": "assistant", "content": ANSWER}), other, ASKING
    text = probe(source, chat, add_generation_prompt=True)
    if position == "first":  # One that fails even without it says nothing of system messages.
        return VALUES[0] in text or ASKING["content"] not in probe(source, [ASKING])
    return all(value in text for value in VALUES)


def _as_the_users(messages: Sequence[Message]) -> list[Message]:
    """Many templates need roles to alternate, so each joins the user's messages beside it."""
    recast: list[Message] = []
    for _, group in itertools.groupby(messages, lambda m: m["role"] in (*_ROLES, "user")):
        run = list(group)
        has_instructions = any(message["role"] in _ROLES for message in run)
        recast += [{"role": "user", "content": _joined(run)}] if has_instructions else run
    return recast


def _joined(messages: Sequence[Message]) -> Any:
    contents = [text_of(message.get("content") or "") for message in messages]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    lists = (x if isinstance(x, list | tuple) else [{"type": "text", "text": x}] for x in contents)
    return [part for parts in lists for part in parts]
