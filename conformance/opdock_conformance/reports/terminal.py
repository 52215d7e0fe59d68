"""A run of the suite as a person sees it: progress, each failure, and a table."""

import itertools
import shlex
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from hypothesis.configuration import set_hypothesis_home_dir
from opdock_conformance.checking import RAN, Route
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from opdock.backend import Device
from opdock_conformance.runner import Result, case_count, examine
from opdock_conformance.strategies import Subject


def conform(device: Device, subjects: Sequence[Subject], profile: str, seed: int) -> bool:
    """Run and report `subjects`, and say whether the device passed."""
    console, info, began = Console(highlight=False, markup=False), device.info, time.monotonic()
    print(
        f"{info.name}: {info.description} ({info.driver}); profile {profile}, seed {seed}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # Else it leaves a folder wherever the command ran.
        results = _run(device, subjects, profile, seed)
        set_hypothesis_home_dir(None)
    failed = [result for result in results if result.failure]
    for result in failed:
        assert result.failure
        console.print(f"\nFAIL {result.subject}", style="bold red")
        options = ["--op", result.subject.op.name, "--profile", profile, "--seed", str(seed)]
        again = f"To run it again: {shlex.join(['opdock', 'conform', info.name, *options])}"
        case = f"The shrunk case: {result.failure.case}\n" if result.failure.case else ""
        print(textwrap.indent(f"{result.failure.message}\n{case}{again}", "  "))
    console.print(_table(results))
    cases = sum(result.routes[route] for result in results for route in RAN)
    verdict = f"FAILED {len(failed)} of" if failed else "passed all"
    console.print(
        f"{info.name} {verdict} {len(results)} subjects: {cases:,} cases in "
        f"{time.monotonic() - began:.0f} s",
        style="bold red" if failed else "bold green",
    )
    return not failed


def _run(device: Device, subjects: Sequence[Subject], profile: str, seed: int) -> list[Result]:
    console, results = Console(stderr=True, highlight=False, markup=False), []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        total, done = sum(case_count(subject, profile) for subject in subjects), 0
        task = bar.add_task("", total=total)
        for op, group in itertools.groupby(subjects, key=lambda subject: subject.op):
            if not console.is_terminal:
                console.print(f"[{done / total:4.0%}] {op}")
            for subject in group:
                bar.update(task, description=f"{subject!s:20}", completed=done)
                results.append(examine(device, subject, profile, seed, lambda: bar.advance(task)))
                done += case_count(subject, profile)
    return results


def _table(results: Sequence[Result]) -> Table:
    seen = {"native"}.union(*(result.routes for result in results)) - {"empty"}
    routes = [route for route in get_args(Route) if route in seen]
    table = Table("op", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for route in routes:
        table.add_column(route, justify="right")
    table.add_column("precision")
    table.add_column("error/bound", justify="right")
    table.add_column("result")
    for op, group in itertools.groupby(results, key=lambda result: result.subject.op):
        rows = list(group)
        counts = sum((row.routes for row in rows), Counter[Route]())
        table.add_row(
            op.name,
            *(str(counts[route] or "") for route in routes),
            " ".join(sorted({precision for row in rows for precision in row.precisions})),
            f"{max(row.worst for row in rows):.2f}",
            Text("FAIL", "bold red") if any(row.failure for row in rows) else Text("ok", "green"),
        )
    return table
