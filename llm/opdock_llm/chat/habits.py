"""The form in which a template needs a history of calls and thoughts, found by trying each."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Literal, Self

from opdock_llm.chat import sandbox
from opdock_llm.chat.messages import THOUGHT_FIELDS, Message, thought_of
from opdock_llm.chat.probes import (
    ANSWER,
    ASKING,
    FUNCTIONS,
    IDS,
    KEYS,
    THOUGHT,
    TOOLS,
    VALUES,
    probe,
)

_NO_CONTENT: tuple[Literal[""], None] = "", None
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True, kw_only=True)
class Habits:
    writes_calls: bool = False
    lists_tools: bool = False
    text_arguments: bool = False
    """Whether a call's arguments must be JSON text, and not an object."""
    no_content: Literal[""] | None = ""
    """The content of a message that has only calls."""
    ids: Literal["any", "short", "named"] = "any"
    """A short id has nine letters or digits. A named one is all that the template writes."""
    several_calls: bool = True
    """Whether one message may have several."""
    content_with_calls: bool = True
    """Whether calls are written even in a message that has a thought and content."""
    results_with_calls: bool = False
    """Whether the message that has the calls must have their results too, as in early Gemma 4."""
    thought_as_part: bool = False
    """Whether a thought must be a part of the content, and not a field."""
    needs_thought: bool = False
    """Whether each of the assistant's messages must have a thought, if only an empty one."""

    def call_id(self, given: Any, name: str, number: int) -> Any:
        if self.ids == "named":
            return f"functions.{name}:{number}"
        if self.ids == "short" and not _SHORT_ID.fullmatch(str(given)):
            return hashlib.sha256(ascii(given or number).encode()).hexdigest()[:9]
        return given

    def arguments(self, arguments: dict[str, Any]) -> Any:
        return json.dumps(arguments, ensure_ascii=False) if self.text_arguments else arguments

    def with_thought(self, message: Message, thought: str) -> Message:
        content = message.get("content")
        if self.thought_as_part and isinstance(content, str | None):
            parts = [{"type": "thinking", "thinking": thought}]
            parts += [{"type": "text", "text": content}] if content else []
            return {**message, "content": parts}
        return {**message, **dict.fromkeys(THOUGHT_FIELDS, thought)}

    def complete(self, message: Message) -> Message:
        """The message with its thought under each name, and in the form that the template reads."""
        thought = thought_of(message)
        if message["role"] == "assistant" and (thought or self.needs_thought):
            return self.with_thought(message, thought)
        return message

    def sample(
        self, *calls: dict[str, Any], content: str = "", ids: Sequence[str] = IDS
    ) -> Message:
        """A message that calls each of `FUNCTIONS` in turn, with these arguments."""
        tool_calls = [
            {
                "id": self.call_id(ids[at], FUNCTIONS[at], at) if self.ids == "named" else ids[at],
                "type": "function",
                "function": {"name": FUNCTIONS[at], "arguments": self.arguments(arguments)},
            }
            for at, arguments in enumerate(calls)
        ]
        content_field = content or self.no_content
        return self.complete(
            {"role": "assistant", "content": content_field, "tool_calls": tool_calls}
        )

    @classmethod
    @lru_cache(maxsize=128)
    @sandbox.shared_time()
    def of(cls, source: str) -> Self:
        def shown(message: Message, **variables: Any) -> str:
            text = probe(source, [ASKING, message], **variables)
            return text.rpartition(ASKING["content"])[2]

        def writes(message: Message, word: str = VALUES[0]) -> bool:
            return word in shown(message, tools=TOOLS)

        answer, arguments = {"role": "assistant", "content": ANSWER}, {KEYS[0]: VALUES[0]}
        habits = cls(lists_tools=FUNCTIONS[1] in probe(source, [ASKING], tools=TOOLS))
        if THOUGHT in shown(habits.with_thought(answer, THOUGHT)):
            habits = replace(habits, needs_thought=not shown(answer))
        else:
            as_part = replace(habits, thought_as_part=True)
            text = shown(as_part.with_thought(answer, THOUGHT))
            habits = as_part if THOUGHT in text and "type" not in text else habits

        forms: list[tuple[bool, bool, int, int, Self, str]] = []
        for no_content, textual in product(_NO_CONTENT, (False, True)):
            form = replace(habits, no_content=no_content, text_arguments=textual)
            text = shown(form.sample(arguments), tools=TOOLS)
            # Text that is quoted again is not what the model knows, and nor is a printed mapping.
            if VALUES[0] in text and f'\\"{KEYS[0]}' not in text:
                is_printed = f"{{'{KEYS[0]}'" in text
                forms.append((is_printed, textual, len(text), len(forms), form, text))
        if not forms:
            return habits
        *_, habits, text = min(forms)
        if FUNCTIONS[0] not in text:
            habits = replace(habits, ids="named")
        elif not writes(habits.sample(arguments, ids=["call_0123456789"])):
            habits = replace(habits, ids="short")
        full = habits.with_thought(habits.sample(arguments, content=ANSWER), THOUGHT)
        result = {"tool_responses": [{"name": FUNCTIONS[0], "response": VALUES[1]}]}
        may_fold = "tool_responses" in source and "tool_call_id" not in source
        return replace(
            habits,
            results_with_calls=may_fold and writes({**full, **result}, VALUES[1]),
            writes_calls=True,
            several_calls=writes(habits.sample(arguments, {KEYS[0]: VALUES[1]}), VALUES[1]),
            content_with_calls=writes(full),
        )
