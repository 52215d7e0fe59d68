"""Tools, calls and results in OpenAI's form, recast as a template needs them."""

import itertools
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opdock import InputError
from opdock_llm.chat.calls import JSON
from opdock_llm.chat.template import Message, probe, text_of

_INSTRUCTIONS = """\
These tools are available, each described by a line of JSON:
{tools}

To use one, write a block like this, and its result will follow:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def for_template(messages: Sequence[Message], source: str) -> list[Message]:
    """The messages for a template that supports tools."""
    names: dict[Any, str] = {}
    recast: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            textual = _wants_text(source)
            message = {**message, "tool_calls": [_recast(call, textual) for call in calls]}
        elif message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = {"name": name, **message}
        recast.append(message)
    early_gemma = "tool_responses" in source and "tool_call_id" not in source
    return _with_results_folded(recast) if early_gemma else recast


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """The messages for a template without tools: calls become text, in `TaggedJson`'s format."""
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        if are_results:
            parts = [part for message in group for part in _tagged_result(message["content"])]
            plain.append({"role": "user", "content": text_of(parts)})
        else:
            plain += map(_with_calls_as_text, group)
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))
        if plain[0]["role"] in ("system", "developer"):
            text = f"{text_of(plain.pop(0)['content'])}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _tagged_result(content: Any) -> list[Any]:
    """A result's parts between their tags. Its images stay images."""
    opening, closing = ({"type": "text", "text": f"<{x}tool_response>"} for x in ("", "/"))
    parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    return [opening, *parts, closing]


def _recast(call: Message, textual: bool) -> Message:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(arguments, str):
        try:
            arguments = JSON.decode(arguments.strip() or "{}")
        except ValueError as error:
            raise InputError(f"the arguments of a call of {name} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of a call of {name} must be a JSON object")
    arguments = _dumps(arguments) if textual else arguments
    return {**call, "function": {"name": name, "arguments": arguments}}


@lru_cache(maxsize=16)
def _wants_text(source: str) -> bool:
    """Whether the template needs a call's arguments as JSON text, and not as an object."""

    def rendered(arguments: Any) -> str:
        function = {"name": "f", "arguments": arguments}
        call = {"id": "a" * 9, "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return probe(source, [{"role": "user", "content": "a"}, reply])

    from_object = rendered({"sample": 1})
    wrong = "sample" not in from_object or "{'sample'" in from_object
    return wrong and '{"sample": 1}' in rendered('{"sample": 1}')


def _with_results_folded(messages: Sequence[Message]) -> list[Message]:
    """Gemma 4's first templates look for a call's results in the message that has the call."""
    folded: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and folded and "tool_calls" in folded[-1]:
            result = {"name": message.get("name", ""), "response": text_of(message["content"])}
            folded[-1].setdefault("tool_responses", []).append(result)
        else:
            folded.append(dict(message))
    return [*folded]


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    blocks = (f"<tool_call>\n{_dumps(_recast(c, False)['function'])}\n</tool_call>" for c in calls)
    content = "\n".join(filter(None, [text_of(message["content"]), *blocks]))
    return {"role": message["role"], "content": content}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
