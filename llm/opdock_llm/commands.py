"""The commands `run`, `plan`, `bench` and `diff`. Each imports the runtime once it is called."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import typer
from typer import Option

from opdock import InputError, installed, open_device
from opdock_llm.sampling import Sampling

_MODEL = "A GGUF file, a Hugging Face folder or a hub name."

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
DeviceNames = Annotated[
    str | None,
    Option(help="A device, or several by preference. By default, the best GPU or else the CPU."),
]
Quant = Annotated[str | None, Option(help="Convert the weights: q8_0, q4_0, f16, bf16 or f32.")]
KvType = Annotated[str, Option(help="The type of the KV cache: f16, bf16, f32, q8_0 or q4_0.")]
StateBudget = Annotated[
    int | None,
    Option(min=-1, max=1 << 40, help="MiB for all sequence state; -1 is all that is safely free."),
]
Threads = Annotated[
    int | None, Option("--threads", "-t", min=1, help="By default, the physical cores.")
]


def run(
    model: ModelName,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="Answer this and exit. Without it, chat.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", min=0, help="The most tokens in a reply.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    temp: Annotated[float, Option(help="0 takes the likeliest token.")] = Sampling.temperature,
    top_k: Annotated[int, Option(help="0 keeps all tokens.")] = Sampling.top_k,
    top_p: Annotated[float, Option(help="1 keeps all tokens.")] = Sampling.top_p,
    min_p: Annotated[float, Option(help="0 keeps all tokens.")] = Sampling.min_p,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    device: DeviceNames = None,
    quant: Quant = None,
    kv_type: KvType = "f16",
    threads: Threads = None,
    state_budget: StateBudget = None,
) -> None:
    """Generate text to standard output."""
    from opdock_llm.model import Model

    Sampling(temp, top_k, top_p, min_p, seed)  # A bad one should not wait for the model to load.
    with Model.load(
        model,
        device,
        kv_type=kv_type,
        quant=quant,
        threads=threads,
        state_budget=_bytes(state_budget),
    ) as loaded:
        generate = functools.partial(
            loaded.generate,
            max_tokens=max_tokens,
            raw=raw,
            temperature=temp,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
        )
        if prompt is not None:
            _show(generate(prompt))
        else:
            _chat(generate, remember=loaded.has_chat_template and not raw)


def _chat(generate: Callable[..., Iterable[str]], *, remember: bool) -> None:
    """Answer each line. With no template to hold a history, each is continued on its own."""
    history: list[dict[str, str]] = []
    for line in _lines():
        turn = [*history, {"role": "user", "content": line}]
        try:
            reply = _show(generate(turn if remember else line))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"opdock: {error}", file=sys.stderr)
        else:
            history = [*turn, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if sys.stdin is None:
        raise InputError("standard input is closed; give the prompt with -p")
    if interactive := sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        print("> " * interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        text = line.decode(sys.stdin.encoding, "replace").lstrip("\N{BYTE ORDER MARK}")
        if text.strip():
            yield text.rstrip("\r\n")


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)


def plan(
    model: ModelName,
    context: Annotated[
        int | None, Option("--ctx-size", "-c", min=1, help="Tokens in a sequence; by default, all.")
    ] = None,
    parallel: Annotated[int, Option("--parallel", "-np", min=1, help="Sequences at once.")] = 1,
    device: DeviceNames = None,
    quant: Quant = None,
    kv_type: KvType = "f16",
    threads: Threads = None,
    state_budget: StateBudget = None,
) -> None:
    """Show where a model's ops would run and what memory they would take. It allocates nothing."""
    from opdock_llm.forecast import forecast
    from opdock_llm.loading import open_decoder

    budget = _bytes(state_budget)
    with open_decoder(
        model, device, kv_type=kv_type, quant=quant, threads=threads, state_budget=budget
    ) as (decoder, _):
        print(forecast(decoder, context or decoder.architecture.context_length, parallel))


def _bytes(mebibytes: int | None) -> int | None:
    return mebibytes if mebibytes is None or mebibytes < 0 else mebibytes << 20


def bench(
    model: Annotated[str | None, typer.Argument(help=f"{_MODEL} Optional with --ops.")] = None,
    prompt: Annotated[int, Option(min=0, help="Tokens to prefill.")] = 512,
    gen: Annotated[int, Option(min=0, help="Steps to decode.")] = 64,
    depth: Annotated[int, Option(min=0, help="Tokens already in each sequence.")] = 0,
    parallel: Annotated[int, Option(min=1, help="Sequences that decode together.")] = 1,
    runs: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 3,
    by_op: Annotated[
        bool, Option("--ops", help="Time each op, of the model or else at a 1B model's shapes.")
    ] = False,
    device: DeviceNames = None,
    quant: Quant = None,
    kv_type: KvType = "f16",
    threads: Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a model's prefill and decode in tokens per second, or each op's speed."""
    from opdock_llm.bench import measure
    from opdock_llm.loading import open_decoder

    if not prompt and not gen:
        raise InputError("--prompt and --gen are both 0, so there is nothing to measure")
    work = {"prompt": prompt, "gen": gen, "depth": depth, "parallel": parallel, "runs": runs}
    if by_op:
        from opdock_llm import op_bench

        with open_device(device, threads=threads) as opened:
            rows = op_bench.measure(opened, model, kv_type=kv_type, quant=quant, **work)
            info = opened.info
        figures: dict[str, object] = {"ops": [row.as_dict() for row in rows]}
        lines = op_bench.table(rows)
    elif model is None:
        raise InputError("name a MODEL, or give --ops to time the ops alone")
    else:
        with open_decoder(
            model, device, kv_type=kv_type, quant=quant, threads=threads, state_budget=-1
        ) as (
            decoder,
            _,
        ):
            rates, info = measure(decoder, **work), decoder.scheduler.devices[0].info
        figures, lines = (
            {**rates},
            [f"{name:8}{rate:9.1f} tokens/s" for name, rate in rates.items()],
        )
    if as_json:
        print(json.dumps({**figures, "device": info.name, **work}))
    else:
        print(f"{info.name}: {info.description} ({info.driver})", *lines, sep="\n")


def diff(
    model: ModelName,
    device: Annotated[str | None, Option(help="By default, the best GPU or else the CPU.")] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The text to run.")] = None,
    quant: Quant = None,
    kv_type: KvType = "f16",
    threads: Threads = None,
) -> None:
    """Name the first op of a model that departs from the reference."""
    from opdock_llm.diff import agrees

    name = installed().resolve().name if device is None else device
    with installed().open(name, threads=threads, vet=False) as opened:
        raise typer.Exit(0 if agrees(opened, model, prompt, kv_type=kv_type, quant=quant) else 1)
