"""The arguments of a call, which a limit on tokens may have cut short."""

from typing import Any

from pydantic_core import from_json

from opdock_llm.chat.calls import JSON


def whole_arguments(text: str) -> Any:
    """The value of a call's JSON, or if that was cut short, the arguments that are whole."""
    try:
        return JSON.decode(text.strip() or "{}")
    except ValueError:
        return from_json(text.encode(errors="replace"), allow_partial=True, allow_inf_nan=False)


def past_arguments(text: str) -> Any:
    """The arguments of a call in a history. Text that does not even start JSON stays as it is.

    An agent keeps a call that was cut short, so refusing that would end its conversation.
    """
    try:
        return whole_arguments(text)
    except ValueError:
        return text
