"""llama-server's flags that have no effect here. Each gets a note, and no line of help."""

from collections.abc import Callable
from typing import Any

from typer import BadParameter

from opdock_llm.commands.flags import AUTO, OFF, ON, FlagGroup, among, flag, hidden_flag, note
from opdock_llm.engine.sampling import SETTINGS

_NGRAM_TUNING = [f"--spec-ngram-mod-n-{name}" for name in ("min", "max", "match")] + [
    f"--spec-ngram-{kind}-{name}"
    for kind in ("simple", "map-k", "map-k4v")
    for name in ("size-n", "size-m", "min-hits")
]
_USAGES_BY_REASON = {
    "attention is fused wherever the device can": ["--flash-attn -fa on|off|auto"],
    "weights are read into memory, and never mapped": [
        *("--mmap", "--no-mmap", "--direct-io -dio --no-direct-io -ndio"),
        "--load-mode -lm --lazy-mode -lzm MODE",
    ],
    "weights are always checked as they load": ["--check-tensors"],
    "each device lays out its own weights": ["--repack --no-repack -nr --no-host"],
    "an op runs where its weights are": [
        "--op-offload --no-op-offload",
        "--moe-cache-mib --moe-cache-cpu-share X",
    ],
    "the main device is the first of --device": ["--main-gpu -mg N"],
    "the plan counts each buffer, and -c sets the context": [
        "--fit-target -fitt --fit-ctx -fitc X",
        "--kv-unified-per-slot N",
    ],
    "-t counts the threads for all work": [
        "--threads-batch -tb --threads-http N",
        "--spec-draft-threads --threads-draft -td N",
        "--spec-draft-threads-batch --threads-batch-draft -tbd N",
    ],
    "threads are left to the system; see taskset and numactl": [
        "--cpu-mask -C --cpu-range -Cr --cpu-strict --numa X",
        "--cpu-mask-batch -Cb --cpu-range-batch -Crb --cpu-strict-batch X",
        "--poll --poll-batch --prio-batch N",
        "--spec-draft-cpu-mask --cpu-mask-draft -Cd X",
        "--spec-draft-cpu-range --cpu-range-draft -Crd X",
        "--spec-draft-cpu-mask-batch --cpu-mask-batch-draft -Cbd X",
        "--spec-draft-cpu-strict --cpu-strict-draft N",
        "--spec-draft-cpu-strict-batch --cpu-strict-batch-draft N",
        "--spec-draft-prio --prio-draft --spec-draft-prio-batch --prio-batch-draft N",
        "--spec-draft-poll --poll-draft --spec-draft-poll-batch --poll-batch-draft N",
    ],
    "requests are always batched": ["--cont-batching -cb --no-cont-batching -nocb"],
    "sampling is always on the host": [
        "--backend-sampling -bs",
        "--spec-draft-backend-sampling --no-spec-draft-backend-sampling",
    ],
    "all requests always share one pool": [
        "--kv-unified -kvu --no-kv-unified -no-kvu",
        "--cache-idle-slots --no-cache-idle-slots",
        "--slot-prompt-similarity -sps --defrag-thold -dt X",
    ],
    "checkpoints keep what a sliding window drops": ["--swa-full"],
    "checkpoints are spaced by the budget": [
        "--checkpoint-min-step -cms --checkpoint-every-n-tokens -cpent N"
    ],
    "state is never saved to disk": ["--slot-save-path PATH"],
    "the cache is always on the model's device": ["--kv-offload -kvo --no-kv-offload -nkvo"],
    "the log has one form, and goes to standard error": [
        *("--verbose --log-verbose -v", "--verbosity --log-verbosity -lv N", "--log-disable"),
        *(
            "--log-file --log-prompts-dir PATH",
            "--log-colors on|off|auto",
            "--log-jsonl --no-log-jsonl",
            "--perf --no-perf",
        ),
        "--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps",
    ],
    "/metrics is always served": ["--metrics"],
    "/props is always served, and is read-only": ["--props"],
    "the server's time limits are fixed": ["--timeout -to --sse-ping-interval N"],
    "a router counts models, and not bytes": ["--models-memory-margin N"],
    "a request cannot name a file, or hold a video": [
        "--media-path --video-fps --video-timestamp-interval --video-ffmpeg-dir X"
    ],
    "the output is only ever the reply, as plain text": ["--no-display-prompt --simple-io"],
    "a prompt is taken as it is written": ["--no-escape"],
    "a context is never shifted": ["--no-context-shift", "--keep N"],
    "templates are always Jinja": ["--jinja"],
    "thoughts and calls are always read": ["--no-skip-chat-parsing"],
    "the chat page has no tools or settings": [
        "--webui-config --ui-config --webui-config-file --ui-config-file X",
        "--webui-mcp-proxy --ui-mcp-proxy --no-webui-mcp-proxy --no-ui-mcp-proxy",
        "--no-agent -no-ag",
    ],
    "the tower is on the first device": [
        "--mmproj-offload --no-mmproj-offload",
        "--mmproj-device -mmdev D",
    ],
    "the plan sizes the steps of a drafter and a tower": [
        "--spec-draft-n-ubatch --mtmd-batch-max-tokens N"
    ],
    "a draft never branches": ["--spec-draft-p-split --draft-p-split X"],
    "a drafter samples in one way": ["--spec-draft-sampling MODE"],
    "a lookup finds its own lengths": [" ".join([*_NGRAM_TUNING, "N"])],
    "a lookup sees only the request's own tokens": [
        "--lookup-cache-static -lcs --lookup-cache-dynamic -lcd FILE"
    ],
    "a drafter runs on the model's devices": [
        "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -ngld LAYERS",
        "--spec-draft-device --device-draft -devd D",
        "--spec-draft-cpu-moe --cpu-moe-draft -cmoed",
        "--spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft -ncmoed N",
        "--spec-draft-override-tensor --override-tensor-draft -otd X",
    ],
    "a drafter's cache has the type of the model's": [
        "--spec-draft-type-k --cache-type-k-draft -ctkd TYPE",
        "--spec-draft-type-v --cache-type-v-draft -ctvd TYPE",
    ],
    "opdock lacks that sampler": ["--mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay X"],
}
_OFF_WHEN: dict[str, Callable[[float], bool]] = {
    "mirostat": lambda version: version == 0,
    "dynatemp_range": lambda spread: spread <= 0,
    "adaptive_target": lambda target: target < 0,
}
"""The samplers that opdock lacks. A value that leaves one off is accepted."""


def _ignored(usage: str, reason: str) -> tuple[Any, Any]:
    def noted(names: str, value: Any) -> None:
        if usage.endswith("on|off|auto"):
            among(ON + OFF + AUTO)(value)
        note(f"{names}: no effect, as {reason}")

    return hidden_flag(usage, noted)


def _only_off(name: str) -> tuple[Any, Any]:
    def check(value: float | None) -> None:
        if value is not None and not _OFF_WHEN[name](value):
            raise BadParameter("opdock lacks this sampler, so it can only be off")

    return float | None, flag(f"--{name.replace('_', '-')} X", callback=check, hidden=True)


_FLAGS = [_ignored(usage, why) for why, usages in _USAGES_BY_REASON.items() for usage in usages]
_FLAGS += [_only_off(name) for name in _OFF_WHEN if name not in SETTINGS]


class IgnoredFlags(FlagGroup, table={f"ignored_{at}": each for at, each in enumerate(_FLAGS)}):
    pass
