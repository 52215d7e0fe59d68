"""A chat's messages, as templates take them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Message: TypeAlias = Mapping[str, Any]

THOUGHT_FIELDS = "reasoning_content", "reasoning", "thinking", "thought", "reasoning_text"
"""The names that templates and clients have for a message's thought."""
_THOUGHT_PARTS = "thinking", "reasoning"


def thought_of(message: Message) -> str:
    thoughts = (message.get(name) for name in THOUGHT_FIELDS)
    return next((thought for thought in thoughts if thought and isinstance(thought, str)), "")


def with_plain_thought(message: Message) -> dict[str, Any]:
    """The message with its thought as `reasoning_content`, wherever its client put that.

    OpenRouter lists it in `reasoning_details`, LiteLLM in `thinking_blocks`, and Mistral among the
    parts of the content.
    """
    plain = dict(message)
    places = [_objects(message.get(name)) for name in ("reasoning_details", "thinking_blocks")]
    if parts := [x for x in _objects(message.get("content")) if x.get("type") in _THOUGHT_PARTS]:
        places.append(parts)
        taken = set(map(id, parts))
        plain["content"] = [part for part in message["content"] if id(part) not in taken] or ""
    texts = ([text_of(x.get("thinking") or x.get("text")) for x in place] for place in places)
    listed = ("".join(text for text in each if isinstance(text, str)) for each in texts)
    if thought := thought_of(message) or next(filter(None, listed), ""):
        plain["reasoning_content"] = message.get("reasoning_content") or thought
    return plain


def _objects(value: Any) -> list[Message]:
    return [x for x in value if isinstance(x, Mapping)] if isinstance(value, list) else []


def text_of(content: Any, separator: str = "\n") -> Any:
    """A list of text parts as one text. Other content stays as it is."""
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return separator.join(part["text"] for part in content)
    return content


def joined_content(messages: Sequence[Message]) -> Any:
    """The content of one message that stands for all of these."""
    contents = [text_of(message.get("content") or "") for message in messages]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    lists = (x if isinstance(x, list | tuple) else [{"type": "text", "text": x}] for x in contents)
    return [part for parts in lists for part in parts]
