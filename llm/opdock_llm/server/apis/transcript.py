"""From a row of blocks or items to messages as templates take them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from opdock_llm.chat import Message
from opdock_llm.server.request import ImageUrl

Part: TypeAlias = str | ImageUrl


@dataclass
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None
    """For a tool's result: the call that it answers."""

    def add_call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": id, "type": "function", "function": function})

    def message(self) -> Message:
        optional = {
            "reasoning_content": "\n".join(filter(None, self.thoughts)),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": _content(self.parts), **given}


class Transcript(list[Turn]):
    def turn_of(self, role: str) -> Turn:
        """The last turn if it has this role, and otherwise a new one."""
        if not self or self[-1].role != role:
            self.append(Turn(role))
        return self[-1]

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self]


def _content(parts: Sequence[Part]) -> str | list[Any]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
