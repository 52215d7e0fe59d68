"""llama-server's flags that have no effect here. Each gets a note, and no line of help."""

from typing import Any

from opdock_llm.commands.flags import AUTO, OFF, ON, FlagGroup, among, flag, note

_NGRAM_TUNING = [f"--spec-ngram-mod-n-{name}" for name in ("min", "max", "match")] + [
    f"--spec-ngram-{kind}-{name}"
    for kind in ("simple", "map-k", "map-k4v")
    for name in ("size-n", "size-m", "min-hits")
]
_USAGES_BY_REASON = {
    "attention is fused wherever the device can": ["--flash-attn -fa on|off|auto"],
    "weights are read into memory, and never mapped": ["--mmap", "--no-mmap"],
    "all requests always share one pool": ["--kv-unified -kvu"],
    "the cache is always on the model's device": ["--kv-offload -kvo"],
    "only exact prefixes are reused, never shifted ones": ["--cache-reuse N"],
    "a context is never shifted": ["--no-context-shift"],
    "templates are always Jinja": ["--jinja"],
    "the chat page has no tools": ["--webui-mcp-proxy --ui-mcp-proxy"],
    "the tower is on the first device": ["--mmproj-offload --no-mmproj-offload"],
    "a lookup finds its own lengths": [" ".join([*_NGRAM_TUNING, "N"])],
    "a drafter runs on the model's devices": [
        "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -ngld LAYERS",
        "--spec-draft-device --device-draft -devd D",
    ],
    "a drafter's cache has the type of the model's": [
        "--spec-draft-type-k --cache-type-k-draft -ctkd TYPE",
        "--spec-draft-type-v --cache-type-v-draft -ctvd TYPE",
    ],
}


def _ignored(usage: str, reason: str) -> tuple[Any, Any]:
    names = [word for word in usage.split() if word.startswith("-")]

    def noted(value: Any) -> None:
        if value is not None and value is not False:
            if usage.endswith("on|off|auto"):
                among(ON + OFF + AUTO)(value)
            note(f"{', '.join(names)}: no effect, as {reason}")

    kind = bool if usage.endswith(names[-1]) else int | None if usage.endswith(" N") else str | None
    return kind, flag(usage, False if kind is bool else None, callback=noted, hidden=True)


_FLAGS = [_ignored(usage, why) for why, usages in _USAGES_BY_REASON.items() for usage in usages]


class IgnoredFlags(FlagGroup, table={f"ignored_{at}": each for at, each in enumerate(_FLAGS)}):
    pass
