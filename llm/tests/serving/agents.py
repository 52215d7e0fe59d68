"""A model that thinks and calls tools, and the chat that each API's tests hold with it."""

import contextlib

from opdock_llm.chat import ChatTemplate

from .models import Reciter
from .running import reciting

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
    "{% if verbosity %}verbosity {{ verbosity }}\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}"
    "{% endif %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def _call(name, *arguments):
    return "<tool_call>", f'\n{{"name": "{name}", "arguments": ', *arguments, "}\n", "</tool_call>"


SCRIPTS = {
    "calls": [
        *("<think>", "\nLook ", "it up.\n", "</think>", "\n\nOn ", "it.\n"),
        *_call("look", '{"q": "ow', 'ls"}'),
        *_call("look", '{"q": "é"}'),
    ],
    "answer": ["<think>", "\nSo.\n", "</think>", "\n\nThey ", "hoot", " END", " more"],
    "musing": ["<think>", "Hm.", *_call("look", '{"q": ')[:3], '"a"}}</tool_call>So', "</think>"],
    "patch": [*_call("patch", '{"input": "a\\n', 'b"}'), *_call("mcp__files__read", "{}")],
}
LOOK = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
CHAT_TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Looks.", "parameters": LOOK},
}
WHOLE_LOOP = {
    "tools": [CHAT_TOOL],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Owls?"},
        {
            "role": "assistant",
            "reasoning_content": "Look it up.",
            "content": "On it.",
            "tool_calls": [
                {"id": q, "function": {"name": "look", "arguments": {"q": q}}}
                for q in ("owls", "é")
            ],
        },
        *({"role": "tool", "tool_call_id": q, "content": f"found {q}"} for q in ("owls", "é")),
    ],
}
"""The second request of the loop, as a chat completion. Every API must make the same prompt."""


@contextlib.contextmanager
def agent(write_gguf, byte_level_metadata):
    with reciting(Reciter(write_gguf, byte_level_metadata, SCRIPTS)) as peer:
        peer.model.prompter.template = ChatTemplate(TEMPLATE, peer.model.prompter.vocabulary)
        peer.loop_prompt = peer.prompt_of("/v1/chat/completions", WHOLE_LOOP)
        yield peer
