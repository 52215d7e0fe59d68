"""llama-server's variables that no flag reads, and those among them that must not be ignored.

The rules match words in a name, so that they also catch a misspelt variable, or a newer one.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from opdock import InputError
from opdock_llm.commands.flags import OFF, ON, variables_of

_NAME = re.compile("LLAMA_(ARG_|API_?KEY)", re.IGNORECASE)
"""Other programs also have variables that start with `LLAMA_`."""


class Rule(NamedTuple):
    pattern: str
    reason: str
    neutral: Collection[str] = ("",)
    """The values that ask for what opdock does anyway."""


_ON, _OFF = ("", *ON), ("", *OFF)
_ACCESS = "it is about access to the server"
_REPLIES = "it would change the replies"

SERVER_RULES = (
    Rule("SSL|TLS|CERT|HTTPS", "TLS takes LLAMA_ARG_SSL_KEY_FILE and LLAMA_ARG_SSL_CERT_FILE"),
    Rule("KEY|AUTH|PASSWORD|SECRET", "keys come from LLAMA_API_KEY and LLAMA_ARG_API_KEY_FILE", ()),
    Rule("API|CORS|ORIGIN|STATIC_PATH|MEDIA_PATH|NO_ENDPOINT_METRICS", _ACCESS),
    Rule("ALLOW|ARG_(TOOLS|AGENT|MCP_SERVERS|CONNECT)", _ACCESS, _OFF),
    Rule("ENDPOINT_METRICS", "/metrics is served to every client that may use the server", _ON),
    Rule("ARG_(EMBEDDING|RERANK|POOLING|SKIP_CHAT_PARSING)", _REPLIES, _OFF),
)
"""For `serve` alone. The first rule that matches a name decides."""

MODEL_RULES = (
    Rule(
        "ARG_MODELS_(DIR|PRESET)", "only `opdock serve` has a router mode; name the model as MODEL"
    ),
    Rule("MMPROJ_URL", "name the projector's file with --mmproj"),
    Rule("OFFLINE", "use LLAMA_ARG_OFFLINE", _OFF),
    Rule("CHAT_TEMPLATE|NO_JINJA", "give a Jinja template with --chat-template-file"),
    Rule("JINJA", "templates are always Jinja", _ON),
    Rule("ROPE|YARN|LORA|CONTROL_VECTOR|OVERRIDE_KV|GRAMMAR|JSON_SCHEMA|LOGIT_BIAS", _REPLIES),
    Rule("ARG_(TEMP|SEED|SAMPLER|TOP_|TYPICAL|REPEAT|DRY_|XTC_|MIROSTAT|DYNATEMP)", _REPLIES),
    Rule("PREDICT|(THINK|REASONING)_BUDGET$", _REPLIES, ("", "-1")),
    Rule("ARG_(CONTEXT_SHIFT|IGNORE_EOS)", _REPLIES, _OFF),
)
"""For every command that generates text."""

_SOURCE_RULE = Rule("ARG_(HF_|MODEL_URL|DOCKER_REPO)", "name the model as MODEL or with -hf")


def check_variables(
    command: Callable[..., None], rules: Sequence[Rule], *, model_is_typed: bool = False
) -> list[str]:
    """Refuse any variable that `command` does not read and that a rule names. Gives the others."""
    rules = rules if model_is_typed else (*rules, _SOURCE_RULE)
    unread = sorted(set(filter(_NAME.match, os.environ)) - variables_of(command))
    for name in unread:
        rule = next((x for x in rules if re.search(x.pattern, name, re.IGNORECASE)), None)
        if rule and os.environ[name] not in rule.neutral:
            # The value may be a key, so the message leaves it out.
            raise InputError(f"{name} is set, but is not supported: {rule.reason}")
    return unread
