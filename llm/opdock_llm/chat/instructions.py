"""System messages, put where a template takes them."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

from opdock_llm.chat.habits import Habits
from opdock_llm.chat.messages import Message, joined_content
from opdock_llm.chat.probes import ANSWER, ASKING, QUESTION, VALUES, probe

Position: TypeAlias = Literal["first", "second", "later", "answered"]
"""Where a system message is. An answered one is the first, in a chat that the user does not end."""

_ROLES = "system", "developer"
_UNKNOWN_ROLE = "qzrole"


def with_usable_instructions(messages: Sequence[Message], source: str) -> list[Message]:
    """Joins leading system messages, and makes others the user's, if the template needs that.

    One in mid-chat stays in its place, so that the prompt before it is still in the cache.
    """
    count = sum(1 for _ in itertools.takewhile(lambda m: m["role"] in _ROLES, messages))
    renames = False
    if any(m["role"] == "developer" for m in messages) and not _knows_developer(source):
        renames = any(m["role"] == "developer" for m in messages[:count])
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    leading, rest = [*messages[:count]], [*messages[count:]]
    if count > 1 and (renames or not _takes(source, "second")):
        leading = [{**leading[0], "content": joined_content(leading)}]
    if leading and not _takes(source, "first"):
        return _as_the_users([*leading, *rest])
    if any(m["role"] in _ROLES for m in rest) and not _takes(source, "later"):
        rest = _as_the_users(rest)
    if leading and [*leading, *rest][-1]["role"] != "user" and not _takes(source, "answered"):
        # Mistral Nemo's template puts it in the user's last message, only if that ends the chat.
        last = max((at for at, m in enumerate(rest) if m["role"] == "user"), default=0)
        return rest[:last] + _as_the_users([*leading, *rest[last:]])
    return leading + rest


@lru_cache(maxsize=64)
def _knows_developer(source: str) -> bool:
    """Whether the template tells that role from any other, and writes it where a system's goes."""
    unknown = _rendered(source, "first", _UNKNOWN_ROLE).lower().replace(_UNKNOWN_ROLE, "developer")
    positions: list[Position] = ["first", "second", "later"]
    return _rendered(source, "first", "developer").lower() != unknown and all(
        _takes(source, x, "developer") for x in positions if x == "first" or _takes(source, x)
    )


@lru_cache(maxsize=256)
def _takes(source: str, position: Position, role: str = "system") -> bool:
    """Whether the template writes such a message there, and keeps the first one too."""
    text = _rendered(source, position, role)
    if position == "first":  # One that fails even without it says nothing of system messages.
        return VALUES[0] in text or QUESTION not in probe(source, [ASKING])
    if position == "answered":
        return VALUES[0] in text or QUESTION not in text
    return all(value in text for value in VALUES)


def _rendered(source: str, position: Position, role: str) -> str:
    tried: Message = {"role": role, "content": VALUES[0]}
    system: Message = {"role": "system", "content": VALUES[1]}
    if position in ("first", "second"):
        chat = [tried, ASKING] if position == "first" else [system, tried, ASKING]
    else:
        answer = Habits.of(source).complete({"role": "assistant", "content": ANSWER})
        later = [system, ASKING, answer, tried, ASKING]
        chat = later if position == "later" else [tried, ASKING, answer]
    return probe(source, chat, add_generation_prompt=True)


def _as_the_users(messages: Sequence[Message]) -> list[Message]:
    """Many templates need roles to alternate, so each joins the user's messages beside it."""
    recast: list[Message] = []
    for _, group in itertools.groupby(messages, lambda m: m["role"] in (*_ROLES, "user")):
        run = list(group)
        has_instructions = any(message["role"] in _ROLES for message in run)
        recast += [{"role": "user", "content": joined_content(run)}] if has_instructions else run
    return recast
