"""Sample chats, from whose rendering the habits of a template are learned."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from opdock import InputError
from opdock_llm.chat import sandbox
from opdock_llm.chat.messages import Message

# Words that no template has, and that come unchanged through trimming, escaping and sorting.
QUESTION, THOUGHT, ANSWER = "qzquestion", "qzthought", "qzanswer"
FUNCTIONS, KEYS = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb")
VALUES, IDS = ("qzvaluea", "qzvalueb"), ("qzcallida", "qzcallidb")

ASKING: Message = {"role": "user", "content": QUESTION}
_TEXT = {"type": "string", "description": "A text."}
_PARAMETERS = {"type": "object", "properties": dict.fromkeys(KEYS, _TEXT), "required": [*KEYS]}
TOOLS = [
    {"type": "function", "function": {"name": x, "description": "A.", "parameters": _PARAMETERS}}
    for x in FUNCTIONS
]


def variables_for(source: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` variables, and the defaults that templates count on."""
    defaults: dict[str, Any] = {"tools": None, "documents": None}
    if "functions" in source and not re.search(r"\btools\b", source):  # Their older name.
        functions = given.get("tools") or []
        defaults["functions"] = json.dumps(functions, indent=2, ensure_ascii=False, default=str)
    return defaults | dict(given)


def probe(source: str, messages: Sequence[Message], **variables: Any) -> str:
    """What a template makes of a sample chat, or nothing if it fails on it."""
    given = {"bos_token": "", "eos_token": "", "add_generation_prompt": False, **variables}
    try:
        return sandbox.render(source, variables_for(source, given) | {"messages": messages})
    except sandbox.StoppedError:
        raise  # That says nothing of what the template can do, and callers remember the answer.
    except InputError:
        return ""
