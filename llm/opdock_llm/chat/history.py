"""Tools, calls and results in OpenAI's form, recast as a template needs them."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opdock import InputError
from opdock_llm.chat.calls import JSON, TAUGHT, Notation
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.habits import Habits
from opdock_llm.chat.messages import THOUGHT_FIELDS, Message, text_of, thought_of
from opdock_llm.chat.probes import ANSWER, ASKING, KEYS, TOOLS, VALUES, probe
from opdock_llm.chat.reader import ReplyReader
from opdock_llm.chat.skeletons import markers
from opdock_llm.chat.values import dumps

log = logging.getLogger(__name__)

_CALL_MARKS = "<tool_call>", "<|tool_call>", "<|tool_call|>"
"""A template that has one of these tells the model how to call, even if it writes no call."""
_INSTRUCTIONS = """\
These tools are available, each described by a line of JSON:
{tools}

To use one, write a block like this, and its result will follow:
{example}"""


def recast(
    messages: Sequence[Message], tools: Sequence[Any], source: str
) -> tuple[list[Message], Sequence[Any] | None]:
    """The messages and the `tools` for a template. What it cannot write itself becomes text."""
    dialect, habits = Dialect.of(source), Habits.of(source)
    messages = with_replies_read(messages, source)
    explains_calls = not dialect.native and any(mark in source for mark in _CALL_MARKS)
    if dialect.is_implied:
        return [_as_text(message, dialect.calls) for message in messages], tools or None
    if dialect.native or ("tool_calls" in source and (explains_calls or not tools)):
        if any(message.get("tool_calls") and message.get("content") for message in messages):
            _warn_if_content_is_dropped(source)
        messages = _with_calls_recast(messages, habits)
        messages = _with_results_folded(messages) if habits.results_with_calls else messages
    else:
        messages = _with_calls_as_text(messages)
    if not tools or explains_calls or (dialect.native and habits.lists_tools):
        return messages, tools or None
    listed = "\n".join(dumps(tool["function"]) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listed, example=dialect.calls.example)
    if messages[0]["role"] in ("system", "developer"):
        text = f"{text_of(messages.pop(0)['content'])}\n\n{text}"
    return [{"role": "system", "content": text}, *messages], None


def with_replies_read(messages: Sequence[Message], source: str) -> list[Message]:
    """Splits each past reply that is a series of messages, which no template takes as content."""

    def split(message: Any) -> Any:
        is_reply = isinstance(message, Mapping) and message.get("role") == "assistant"
        if not (is_reply and isinstance(text := message.get("content"), str)):
            return message
        dialect = Dialect.of(source)
        if not any(
            opening.strip() in text for opening in dialect.turn.content_openings if markers(opening)
        ):
            return message
        opening, closing = dialect.thought
        is_open = opening not in text and closing in text
        parts = ReplyReader(dialect, {}, thinking=is_open).push(text, last=True)
        return {"reasoning_content": parts.thought, **message, "content": parts.content}

    return [*map(split, messages[:-1]), *messages[-1:]]


@lru_cache(maxsize=64)
def _warn_if_content_is_dropped(source: str) -> None:
    """As a message of its own, that text would teach the model to stop before it calls."""
    habits = Habits.of(source)
    message = _fitted(habits.sample({KEYS[0]: VALUES[0]}, content=ANSWER), habits)
    text = probe(source, [ASKING, habits.complete(message)], tools=TOOLS)
    if VALUES[0] in text and ANSWER not in text:
        log.warning("note: the chat template leaves out what the assistant said beside its calls")


def _with_calls_recast(messages: Sequence[Message], habits: Habits) -> list[Message]:
    recast: list[Message] = []
    known: dict[Any, Message] = {}  # For each id that the client gave, the fields of its result.
    numbers = itertools.count()
    for message in messages:
        if given := message.get("tool_calls"):
            calls = []
            for call in given:
                name = call["function"]["name"]
                id = habits.call_id(call.get("id"), name, next(numbers))
                function = {"name": name, "arguments": habits.arguments(_arguments(call))}
                calls.append({**call, "function": function} | ({"id": id} if id else {}))
                known[call.get("id")] = {"name": name} | ({"tool_call_id": id} if id else {})
            message = _fitted({**message, "tool_calls": calls}, habits)
        elif message["role"] == "tool" and (fields := known.get(message.get("tool_call_id"))):
            message = {**message, **fields, "name": message.get("name", fields["name"])}
        recast.append(message)
    return recast if habits.several_calls else _with_one_call_each(recast)


def _fitted(message: Message, habits: Habits) -> Message:
    """A message with calls, for a template that drops or refuses them beside content."""
    content = text_of(message.get("content"))
    if content and habits.content_with_calls:
        return message
    fitted = {**message, "content": habits.no_content}
    if content and isinstance(content, str):
        thought = "\n\n".join(filter(None, [thought_of(message), content]))
        fitted |= dict.fromkeys(THOUGHT_FIELDS, thought)
    return fitted


def _with_one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Gives each call a message of its own, which its result follows."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    split: list[Message] = []
    for message, results in groups:
        calls = message.get("tool_calls") or []
        order = {call.get("id"): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        bare = {"role": "assistant", "content": ""}
        alone: list[Message] = [
            {**(bare if at else message), "tool_calls": [x]} for at, x in enumerate(calls)
        ]
        pairs = itertools.zip_longest(alone or [message], results)
        split += (each for pair in pairs for each in pair if each)
    return split


def _with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """The messages for a template without calls, in the notation that is `TAUGHT`."""
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        if are_results:
            parts = [part for message in group for part in _tagged_result(message["content"])]
            plain.append({"role": "user", "content": text_of(parts)})
        else:
            plain += (_as_text(message, TAUGHT) for message in group)
    return plain


def _tagged_result(content: Any) -> list[Any]:
    """A result's parts between their tags. Its images stay images."""
    opening, closing = ({"type": "text", "text": f"<{x}tool_response>"} for x in ("", "/"))
    parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    return [opening, *parts, closing]


def _as_text(message: Message, notation: Notation) -> Message:
    """The message with its calls in its content. The notation has JSON, or Python's keywords."""
    if not (calls := message.get("tool_calls")):
        return message

    def written(call: Message) -> str:
        name, arguments = call["function"]["name"], _arguments(call)
        if notation.envelope:
            return dumps(name)[1:-1] + notation.infix + dumps(arguments)
        pairs = (f"{k}={dumps(x) if isinstance(x, str) else repr(x)}" for k, x in arguments.items())
        return f"{name}({', '.join(pairs)})"

    text = notation.first + (notation.between or "").join(map(written, calls)) + notation.ending
    content = "\n".join(filter(None, [text_of(message["content"]), text]))
    return {key: x for key, x in message.items() if key != "tool_calls"} | {"content": content}


def _arguments(call: Message) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(arguments, str):
        try:
            arguments = JSON.decode(arguments.strip() or "{}")
        except ValueError as error:
            raise InputError(f"the arguments of a call of {name} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of a call of {name} must be a JSON object")
    return arguments


def _with_results_folded(messages: Sequence[Message]) -> list[Message]:
    folded: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and folded and "tool_calls" in folded[-1]:
            result = {"name": message.get("name", ""), "response": text_of(message["content"])}
            folded[-1].setdefault("tool_responses", []).append(result)
        else:
            folded.append(dict(message))
    return [*folded]
