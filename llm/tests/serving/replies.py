"""Reading a reply and holding it to its grammar, with no model."""

import json
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLTokenizer

from opdock_llm.chat.reader import ReplyReader

BYTES = LLTokenizer("byte")


@dataclass
class Reply:
    thought: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    """The name and the arguments of each. Arguments that are not JSON stay text."""


def read(reader: ReplyReader, pieces, *, cut=False):
    reply, calls = Reply(), []
    for parts in [*map(reader.push, pieces), reader.push("", last=True, cut=cut)]:
        reply.thought += parts.thought
        reply.content += parts.content
        for call in parts.calls:
            calls += [] if call.name is None else [[call.name, ""]]
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    reply.calls = [(name, _parsed(arguments)) for name, arguments in calls]
    return reply


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def rest_after(grammar, text):
    """What follows the longest start of `text` that the grammar allows, if it may end there."""
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), text.encode()
    assert not matcher.is_error(), matcher.get_error()
    taken = matcher.try_consume_tokens(list(data))
    return data[taken:].decode(errors="replace") if matcher.is_accepting() else None
