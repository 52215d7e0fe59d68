"""Prefills: a last message from the assistant that the reply continues, as in llama-server."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdock import InputError
from opdock_llm.chat.dialects import Dialect


def is_continued(
    messages: Sequence[Any],
    by_default: bool,
    continue_final_message: bool | None = None,
    add_generation_prompt: bool | None = None,
) -> bool:
    """Whether the reply continues the last message. None is a choice that the chat leaves open."""
    if continue_final_message and add_generation_prompt:
        raise InputError("continue_final_message and add_generation_prompt cannot both be true")
    if continue_final_message is None:
        if not by_default or add_generation_prompt or not _is_assistant(messages, -1):
            return False
        if _is_assistant(messages, -2):
            raise InputError(
                "a chat cannot end with two messages from the assistant, "
                "unless continue_final_message says whether to continue the last"
            )
    elif not continue_final_message:
        return False
    elif not _is_assistant(messages, -1):
        raise InputError("continue_final_message needs a last message from the assistant")
    if messages[-1].get("tool_calls"):
        raise InputError(
            "a last message with tool_calls cannot be continued; "
            "add the calls' results, or set continue_final_message to false"
        )
    return True


def written(thought: str, content: str, source: str) -> str:
    """A prefill as the model would have written it. A thought with no content is left open."""
    dialect = Dialect.of(source)
    is_marked = content.lstrip().startswith(dialect.thought.opening)
    if not thought or is_marked or (content and not dialect.turn.thinks):
        return content
    if not content:
        return dialect.turn.thought.opening + thought
    return dialect.turn.thought.opening + thought.rstrip() + dialect.thought_ending + content


def joined(prompt: str, as_history: str, prefill: str, source: str) -> str:
    """A `prompt` for a new reply, followed by the `prefill`.

    `as_history` is what the template writes before the content of such a message. It may go further
    than the prompt, by a space, an empty thought or the name of a channel.
    """
    dialect = Dialect.of(source)
    opening, closing = dialect.thought
    before, opened, after = prompt.rpartition(opening)
    if prefill.lstrip().startswith(opening):  # Its thought replaces any that the template began.
        begun = opened and after.strip() in ("", closing)
        return before + prefill.lstrip() if begun else prompt + prefill
    if opened and not after.strip():
        if closing in prefill:  # It goes on from the mark that the template wrote.
            return prompt + prefill
        prompt += dialect.thought_ending
    return (as_history if as_history.startswith(prompt) else prompt) + prefill


def _is_assistant(messages: Sequence[Any], at: int) -> bool:
    message = messages[at] if len(messages) >= -at else None
    return isinstance(message, Mapping) and message.get("role") == "assistant"
