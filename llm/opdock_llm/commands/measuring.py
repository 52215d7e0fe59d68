"""`opdock plan`, `bench`, `profile` and `diff`."""

import json
from dataclasses import asdict
from pathlib import Path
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

    _check_work(work.prompt, work.gen)
    model = flags.path if flags.names_a_model else None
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


class ProfiledWorkFlags(FlagGroup):
    prompt: int = flag("--prompt N", 128, min=0)
    """Tokens to prefill."""
    gen: int = flag("--gen N", 8, min=0)
    """Steps to decode."""
    depth: int = flag("--depth N", 0, min=0)
    """Tokens already in each sequence."""
    parallel: int = flag("--parallel -np N", 1, min=1)
    """Sequences that decode at once."""


class ProfileFlags(PlacementFlags):
    trace: str | None = flag("--trace FILE")
    """Write a Chrome trace, which Perfetto opens."""
    as_json: bool = flag("--json", False)
    """Print JSON."""


@with_flags
def profile(flags: ProfileFlags, work: ProfiledWorkFlags) -> None:
    """Show where a model's time goes, by op and by layer, and which kernels it lacks most."""
    from opdock_conformance import destinations
    from opdock_llm.measuring import profile_tables, profiling
    from opdock_llm.model import PlannedModel

    _check_work(work.prompt, work.gen)
    if trace := None if flags.trace is None else Path(flags.trace):
        destinations.check_file(trace)
    options: dict[str, Any] = {"kv_type": flags.kv_type, "quant": flags.quant}
    options |= {"threads": flags.threads, "placement": flags.placement}
    limits = Limits(state_budget=ALL_FREE)
    with PlannedModel(flags.path, flags.devices, limits=limits, **options) as planned:
        findings, taken = profiling.measure(planned, **vars(work))
    if flags.as_json:
        print(json.dumps(asdict(findings) | vars(work)), flush=True)
    else:
        print(*profile_tables.lines(findings), sep="\n", flush=True)
    if trace:
        try:
            destinations.write(trace, json.dumps(taken.trace()).encode())
        except OSError as error:
            raise InputError(f"cannot write {trace}: {error.strerror}") from None


def _check_work(prompt: int, gen: int) -> None:
    if not prompt and not gen:
        raise InputError("--prompt and --gen are both 0, so there is nothing to measure")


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
