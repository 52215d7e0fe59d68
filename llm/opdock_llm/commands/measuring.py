"""`opdock plan`, `bench` and `diff`."""

import json
from typing import Any

import typer

from opdock import InputError, installed, open_device
from opdock_llm.commands.flags import FlagGroup, flag, with_flags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.placement_flags import PlacementFlags, SourceFlags
from opdock_llm.commands.text_input import argument_text
from opdock_llm.planning.limits import ALL_FREE, Limits


@with_flags
def plan(flags: ModelFlags) -> None:
    """Show where a model's ops would run and what memory they would take. It allocates nothing."""
    from opdock_llm.planning.report import describe_memory, describe_steps

    with flags.plan() as planned:
        print(describe_steps(planned.plan), describe_memory(planned.plan), sep="\n\n")


class WorkFlags(FlagGroup):
    prompt: int = flag("--prompt N", 512, min=0)
    """Tokens to prefill."""
    gen: int = flag("--gen N", 64, min=0)
    """Steps to decode."""
    depth: int = flag("--depth N", 0, min=0)
    """Tokens already in each sequence."""
    parallel: int = flag("--parallel -np N", 1, min=1)
    """Sequences that decode at once."""
    runs: int = flag("--runs N", 3, min=1)
    """Take the median of this many."""


class BenchFlags(PlacementFlags):
    by_op: bool = flag("--ops", False)
    """Time each op. With no MODEL, at a 1B model's shapes."""
    as_json: bool = flag("--json", False)
    """Print JSON."""


@with_flags
def bench(flags: BenchFlags, work: WorkFlags) -> None:
    """Measure a model's prefill and decode in tokens per second, or each op's speed."""
    from opdock_llm.measuring.bench import measure
    from opdock_llm.model import open_runner

    if not work.prompt and not work.gen:
        raise InputError("--prompt and --gen are both 0, so there is nothing to measure")
    model = flags.path if flags.model or flags.model_flag else None
    options: dict[str, Any] = {"kv_type": flags.kv_type, "quant": flags.quant}
    options["limits"] = Limits(state_budget=ALL_FREE)
    if flags.by_op:
        from opdock_llm.measuring import op_bench  # It is slow to import.

        with open_device(flags.devices, threads=flags.threads) as device:
            rows, infos = op_bench.measure(device, model, options, **vars(work)), [device.info]
        figures: dict[str, Any] = {"ops": [row.as_dict() for row in rows]}
        lines = op_bench.table(rows)
    elif model is None:
        raise InputError("name a MODEL, or give --ops to time the ops alone")
    else:
        options |= {"threads": flags.threads, "placement": flags.placement}
        with open_runner(model, flags.devices, **options) as (runner, planned):
            figures, infos = measure(runner, **vars(work)), planned.plan.holders
        lines = [f"{name:8}{rate:9.1f} tokens/s" for name, rate in figures.items()]
    if flags.as_json:
        names, drivers = ",".join(x.name for x in infos), ",".join(x.driver for x in infos)
        print(json.dumps({**figures, "device": names, "driver": drivers, **vars(work)}))
    else:
        print(*(f"{x.name}: {x.description} ({x.driver})" for x in infos), *lines, sep="\n")


class DiffFlags(SourceFlags):
    prompt: str | None = flag("--prompt -p TEXT", callback=argument_text)
    """By default, three sentences."""


@with_flags
def diff(flags: DiffFlags) -> None:
    """Name each op of a model that departs from the reference, on one device."""
    from opdock_llm.measuring.diff import agrees

    model = flags.path
    name = installed().resolve().name if flags.devices is None else flags.devices
    with installed().open(name, threads=flags.threads, vet=False) as device:
        right = agrees(device, model, flags.prompt, kv_type=flags.kv_type, quant=flags.quant)
    raise typer.Exit(0 if right else 1)
