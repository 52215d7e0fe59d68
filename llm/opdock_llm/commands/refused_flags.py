"""llama-server's flags that `serve` refuses, because to ignore one would mislead."""

from typing import Any, NoReturn

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, hidden_flag

_USAGES_BY_REASON = {
    "a context is never shifted; a full one ends the reply": ["--context-shift"],
    "templates are always Jinja": ["--no-jinja"],
    "thoughts and calls are always read; see --reasoning-format": ["--skip-chat-parsing"],
    "only a request can set this, in logit_bias, json_schema or stop": [
        "--logit-bias -l X",
        "--json-schema -j --json-schema-file -jf X",
        "--reverse-prompt -r X",
    ],
    "only a request can ask for control tokens, with skip_special_tokens": ["--special -sp"],
    "a prompt is taken as it is written": ["--escape -e"],
    "/infill always puts the prefix first": ["--spm-infill"],
    "opdock has no control vectors": [
        "--control-vector --control-vector-scaled --control-vector-layer-range X"
    ],
    "a model is a file, a folder, or a repository given with -hf": [
        "--model-url -mu --docker-repo -dr --mmproj-url -mmu X",
        "--shard --ple X",
        "--embd-gemma-default --gpt-oss-20b-default --gpt-oss-120b-default",
        "--vision-gemma-4b-default --vision-gemma-12b-default",
        "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default",
        "--fim-qwen-30b-default --fim-qwen-7b-spec --fim-qwen-14b-spec",
    ],
    "devices on other machines are reached through the Ray plugin": ["--rpc X"],
    "the routes and the chat page are fixed; a reverse proxy can change them": [
        "--path --api-prefix X",
        "--reuse-port",
    ],
    "any page may call with an API key, and only a local one without": [
        "--cors-origins --cors-methods --cors-headers X",
        "--cors-credentials --no-cors-credentials",
    ],
    "the server runs no tools, and opens no connections": [
        "--tools --tools-runtime --mcp-servers-config --mcp-servers-json X",
        "--agent -ag --allow-unauthenticated-tools",
        "--ui-mcp-proxy-allow-private-urls --media-allow-private-urls",
        "--connect",
        "--connect-code X",
    ],
    "opdock makes no speech": ["--tts-lang --tts-voice X"],
    "a draft is always checked against the model": ["--spec-synth-len --spec-synth-rates X"],
    "use `opdock devices`": ["--list-devices"],
    "the hub's cache is not listed": ["--cache-list -cl"],
    "use `opdock --version`, `opdock --show-completion` or --help": [
        "--version --completion-bash --usage"
    ],
}


def _refused(usage: str, reason: str) -> tuple[Any, Any]:
    def refuse(names: str, _: object) -> NoReturn:
        raise InputError(f"{names}: not supported: {reason}")

    return hidden_flag(usage, refuse)


_FLAGS = [_refused(usage, why) for why, usages in _USAGES_BY_REASON.items() for usage in usages]


class RefusedFlags(FlagGroup, table={f"refused_{at}": each for at, each in enumerate(_FLAGS)}):
    pass
