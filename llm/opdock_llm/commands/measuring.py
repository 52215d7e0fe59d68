"""`opdock plan`, `bench` and `diff`."""

import json
from typing import Annotated

import typer
from typer import Option

from opdock import InputError, installed, open_device
from opdock_llm.commands.groups import with_groups
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.moot import MootFlags
from opdock_llm.commands.placement_flags import PlacementFlags, device_flag
from opdock_llm.commands.source_flags import SourceFlags
from opdock_llm.commands.text_input import argument_text
from opdock_llm.planning.limits import ALL_FREE, Limits


@with_groups
def plan(flags: ModelFlags, _moot: MootFlags) -> None:
    """Show where a model's ops would run and what memory they would take. It allocates nothing."""
    from opdock_llm.planning.report import describe_memory, describe_steps

    with flags.plan() as planned:
        print(describe_steps(planned.plan), describe_memory(planned.plan), sep="\n\n")


@with_groups
def bench(
    source: SourceFlags,
    where: PlacementFlags,
    prompt: Annotated[int, Option(metavar="N", min=0, help="Tokens to prefill.")] = 512,
    gen: Annotated[int, Option(metavar="N", min=0, help="Steps to decode.")] = 64,
    depth: Annotated[int, Option(metavar="N", min=0, help="Tokens already in each sequence.")] = 0,
    parallel: Annotated[
        int, Option("--parallel", "-np", metavar="N", min=1, help="Sequences that decode at once.")
    ] = 1,
    runs: Annotated[int, Option(metavar="N", min=1, help="Take the median of this many.")] = 3,
    by_op: Annotated[
        bool, Option("--ops", help="Time each op. With no MODEL, at a 1B model's shapes.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a model's prefill and decode in tokens per second, or each op's speed."""
    from opdock_llm.measuring.bench import measure
    from opdock_llm.model import open_runner

    if not prompt and not gen:
        raise InputError("--prompt and --gen are both 0, so there is nothing to measure")
    work = {"prompt": prompt, "gen": gen, "depth": depth, "parallel": parallel, "runs": runs}
    model = source.path if source.names_a_model else None
    kv_type, quant, threads = source.kv_type, source.quant, source.threads
    if by_op:
        from opdock_llm.measuring import op_bench

        with open_device(where.devices, threads=threads) as opened:
            rows = op_bench.measure(opened, model, kv_type=kv_type, quant=quant, **work)
            infos = [opened.info]
        figures: dict[str, object] = {"ops": [row.as_dict() for row in rows]}
        lines = op_bench.table(rows)
    elif model is None:
        raise InputError("name a MODEL, or give --ops to time the ops alone")
    else:
        limits = Limits(state_budget=ALL_FREE)
        with open_runner(
            model,
            where.devices,
            kv_type=kv_type,
            quant=quant,
            threads=threads,
            limits=limits,
            placement=where.placement,
        ) as (runner, planned):
            rates, infos = measure(runner, **work), planned.plan.holders
        figures, lines = (
            {**rates},
            [f"{name:8}{rate:9.1f} tokens/s" for name, rate in rates.items()],
        )
    if as_json:
        names, drivers = ",".join(x.name for x in infos), ",".join(x.driver for x in infos)
        print(json.dumps({**figures, "device": names, "driver": drivers, **work}))
    else:
        print(*(f"{x.name}: {x.description} ({x.driver})" for x in infos), *lines, sep="\n")


@with_groups
def diff(
    source: SourceFlags,
    device: Annotated[str | None, device_flag("The one to check.")] = None,
    prompt: Annotated[
        str | None,
        Option(
            "--prompt",
            "-p",
            metavar="TEXT",
            callback=argument_text,
            help="By default, three sentences.",
        ),
    ] = None,
) -> None:
    """Name the first op of a model that departs from the reference."""
    from opdock_llm.measuring.diff import agrees

    model, named = source.path, PlacementFlags(device=device).devices
    name = installed().resolve().name if named is None else named
    with installed().open(name, threads=source.threads, vet=False) as opened:
        right = agrees(opened, model, prompt, kv_type=source.kv_type, quant=source.quant)
    raise typer.Exit(0 if right else 1)
