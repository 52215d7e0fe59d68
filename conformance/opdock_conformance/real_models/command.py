"""`opdock conform --model`: its flags, its progress and its reports."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import Progress as Bar

from opdock import InputError, installed
from opdock_conformance import commands, destinations, interrupts
from opdock_conformance.options import CASES_FOLDER
from opdock_conformance.real_models.checking import ModelCheck, ModelReport
from opdock_conformance.real_models.differences import Difference, describe
from opdock_conformance.real_models.job import RUN, SAMPLES, ModelJob, Progress
from opdock_conformance.reports import files
from opdock_conformance.reports.document import Document, document
from opdock_conformance.results import Settings

PROFILE = "model"

_FORMS = {"json": files.as_json, "junit": files.as_junit, "html": files.as_html}
_HONOURED = {"devices", "model", "model_flags", "timeout", "fail_fast", *_FORMS}


def conform_model(context: typer.Context) -> None:
    """Check each device that the command names on its model."""
    given = context.params
    model, flags = _model_and_flags(context)
    listed = [name.strip() for each in given["devices"] or () for name in each.split(",")]
    infos = {name: installed().resolve(name) for name in listed or [installed().resolve().name]}
    forms = [(Path(given[name]), render) for name, render in _FORMS.items() if given[name]]
    commands._check_destinations([path for path, _ in forms], CASES_FOLDER, None)
    for path, _ in forms:
        if destinations.resolved(path) == destinations.resolved(Path(model)):
            raise InputError(f"cannot write {path}: it is the model")
    settings = Settings(PROFILE, 0, given["timeout"], fail_fast=given["fail_fast"])
    reports: list[ModelReport] = []

    def check(name: str) -> None:
        interrupted = False
        with _progress(name) as show:
            checking = ModelCheck(name, infos[name], ModelJob(model, flags), settings, show)
            try:
                with interrupts.allowed():
                    checking.run()
            except BaseException as error:
                interrupted = isinstance(error, KeyboardInterrupt)
                raise
            finally:
                show(None)
                if (report := checking.report(interrupted=interrupted)).results:
                    reports.append(report)
                    _show(report, model)

    def failed() -> bool:
        return any(report.status == "failed" for report in reports)

    with commands._keeping_results(failed):
        try:
            for name in infos:
                if reports:  # The next device may take the whole machine down.
                    regular = {path: x for path, x in forms if not destinations.is_stream(path)}
                    files.write_all(regular, _document(reports, model, flags))
                check(name)
        finally:
            written = not reports or files.write_all(dict(forms), _document(reports, model, flags))
        if failed() or not written:
            raise typer.Exit(commands.FAILED if failed() else commands.BAD_INPUT)


def _model_and_flags(context: typer.Context) -> tuple[str, list[str]]:
    if not (model := context.params["model"]):
        raise InputError("name a model with --model")
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in _HONOURED and source and source.name == "COMMANDLINE":
            raise InputError(f"{option.opts[0]} is for the suite, and means nothing with --model")
    try:
        return model, shlex.split(context.params["model_flags"] or "")
    except ValueError as error:
        raise InputError(f"--model-flags: {str(error).lower()}") from None


@contextmanager
def _progress(device: str) -> Iterator[Callable[[Progress | Difference | None], None]]:
    """A bar on a terminal, and elsewhere a line for each tenth. None takes the bar away."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    said: set[object] = set()

    def once(key: object, text: str, style: str = "") -> None:
        if key not in said:
            said.add(key)
            console.print(text, style=style)

    def show(event: Progress | Difference | None) -> None:
        if event is None:
            bar.stop()
        elif isinstance(event, Difference):
            once(event.site.kind, f"wrong: {event.site.text.splitlines()[0].rstrip(':')}", "red")
        elif console.is_terminal:
            if event.layer not in said:  # Each layer has its own pace, and so its own estimate.
                said.add(event.layer)
                bar.reset(task)
            bar.update(task, description=f"{device}: {event.activity}", completed=event.share)
        else:
            text = f"[{event.share:4.0%}] {device}: {event.activity}"
            once((event.layer, int(10 * event.share)), text)

    with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"{device}: planning", total=1)
        yield show


def _show(report: ModelReport, model: str) -> None:
    info, paragraphs = report.info, describe(report.differences)
    print(f"{info.name}: {info.description}{f' ({info.driver})' * bool(info.driver)}; {model}")
    for paragraph in paragraphs:
        print(f"\nFAIL {paragraph}")
    if report.withheld:
        print(f"\nNot run, as their like had crashed or hung the device: {report.withheld:,} steps")
    if report.numerics:
        lines = (f"  {op}: {'; '.join(each)}" for op, each in report.numerics.items())
        print("\nJudged by the numerics that it declares:", *lines, sep="\n")
    cases = {
        x: sum(y.cases for y in report.results if y.subject.layer == x) for x in (SAMPLES, RUN)
    }
    if paragraphs:
        outcome = f"FAILED on {len(paragraphs):,} kind{'s' * (len(paragraphs) > 1)} of step"
    else:
        level = " at the accelerator level" * info.accelerator
        outcome = f"passed{level}" if report.complete else "was stopped"
    print(
        f"\n{info.name} {outcome}{' (a partial run)' * (not report.complete)}. "
        f"Right: {cases[SAMPLES]:,} samples, and {cases[RUN]:,} checks of a real run, "
        f"in {report.seconds:.0f} s. "
        f"The worst error among them is {max(x.worst for x in report.results):.2f} of its bound."
    )
    sys.stdout.flush()


def _document(reports: Sequence[ModelReport], model: str, flags: Sequence[str]) -> Document:
    """The suite's report, with the model, and without what is only for drawn cases."""
    made = document(reports)
    made["model"] = {"name": model, "flags": list(flags)}
    for run, report in zip(made["devices"], reports, strict=True):
        run["planned"] = None  # A model's subjects are known only once they have run.
        for subject, result in zip(run["subjects"], report.results, strict=True):
            if result.failure:
                subject["failure"]["text"] = result.failure.message
    return made
