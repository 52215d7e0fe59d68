"""A run as a person sees it: progress, each failure, and a table."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import get_args

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from opdock import Verdict
from opdock_conformance.cases import Route, Subject
from opdock_conformance.checker import Progress
from opdock_conformance.options import Profile
from opdock_conformance.reports.document import explain
from opdock_conformance.reports.pairs import Pairs, pairs_of
from opdock_conformance.results import Report, Result, level_of
from opdock_conformance.search import estimate

_SECONDS_TO_SET_A_PACE = 3
_QUIET_SECONDS = 60
_SHOWN_WHOLE = 12
"""Failures after these take one line each, as do all but the first of an op."""
_STYLES = {"passed": "green", "waived": "bold yellow", "failed": "bold red", "not run": "bold red"}
_MARKS = {
    "failed": "FAIL",
    "not run": "NOT RUN",
    "waived": "WAIVED",
    "passed": "ok",
    "skipped": "-",
}


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 100
    return console


def _row(subject: Subject) -> str:
    return subject.op if subject.layer == "ops" else subject.layer


class _ProgressDisplay(Progress):
    """A bar on a terminal, and elsewhere a line for each row of the table, or each minute."""

    def __init__(self, bar: Bar, device: str, subjects: Sequence[Subject], profile: str) -> None:
        *starts, self._total = accumulate(
            (estimate(x, profile) * x.cost for x in subjects), initial=0.0
        )
        self._spans = dict(zip(subjects, pairwise([*starts, self._total]), strict=True))
        self._bar, self._device = bar, device
        self._task = bar.add_task(device, total=self._total, left="")
        self._last: Subject | None = None
        self._done = self._worked = 0.0
        self._began = self._said = time.monotonic()

    def ran(self, subject: Subject) -> None:
        (start, end), console = self._spans[subject], self._bar.console
        self._done = min(max(self._done, start) + subject.cost, end)
        self._worked += subject.cost
        left = self._time_left()
        self._bar.update(self._task, description=f"{subject!s:40}", completed=self._done, left=left)
        is_new = not self._last or _row(self._last) != _row(subject)
        if not console.is_terminal and (is_new or time.monotonic() > self._said + _QUIET_SECONDS):
            done, self._said = (start if is_new else self._done) / self._total, time.monotonic()
            line = f"[{done:4.0%}] {self._device}: {_row(subject) if is_new else subject}"
            console.print(f"{line} ({left})" if left else line)
        self._last = subject

    def _time_left(self) -> str:
        """The rest at the pace so far. Cases that were left out took no time, and set no pace."""
        elapsed = time.monotonic() - self._began
        if elapsed < _SECONDS_TO_SET_A_PACE or self._worked < self._total / 50:
            return ""
        seconds = (self._total - self._done) * elapsed / self._worked
        return f"about {f'{seconds:.0f} s' if seconds < 90 else f'{seconds / 60:.0f} min'} left"

    def ended(self, result: Result) -> None:
        if result.status == "failed":
            self._bar.console.print(f"{result.subject} failed", style=_STYLES["failed"])


@contextmanager
def progress(device: str, subjects: Sequence[Subject], profile: str) -> Iterator[Progress]:
    console = _console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}"
    with Bar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield _ProgressDisplay(bar, device, subjects, profile)


def show(report: Report, standing: Verdict | None) -> None:
    """Print a report. `standing` is an earlier verdict that this run does not replace."""
    console, info, settings = _console(), report.info, report.settings
    console.print(
        f"{info.name}: {info.description}{f' ({info.driver})' * bool(info.driver)}; "
        f"profile {settings.profile}, seed {settings.seed}",
        soft_wrap=True,
    )
    failures = sorted((x for x in report.results if x.failure), key=lambda x: bool(x.waiver))
    shown: set[str] = set()
    for result in failures:
        text, kind = explain(result, info.name, settings), result.subject.op or str(result.subject)
        if result.waiver or kind in shown or len(shown) >= _SHOWN_WHOLE:
            replays = [x for x in text.splitlines() if x.startswith(("The case", "To replay"))]
            text = "\n".join([result.waiver or text.partition("\n")[0], *replays])
        shown.add(kind)
        console.print(f"\n{_MARKS[result.status]} {result.subject}", style=_STYLES[result.status])
        console.print(textwrap.indent(text, "  "), soft_wrap=True)
    console.print("", _table(report.results))
    if numerics := report.verdict.numerics:
        console.print("Declared numerics, other than plain f32:")
        console.print(textwrap.indent("\n".join(numerics), "  "), soft_wrap=True)
    if pairs := list(pairs_of(report.results)):
        console.print(_pairs_line(pairs), soft_wrap=True)
    for waiver in settings.waivers:
        covered = [
            x for x in report.results if any(map(waiver.covers, (str(x.subject), x.waived_as)))
        ]
        if waiver.concerns(info.name) and covered and not any(x.waiver for x in covered):
            console.print(f"The waiver for {waiver.subject!r} was not needed.", soft_wrap=True)
    for op in dict.fromkeys(x.subject.op for x in failures if not x.subject.built_in):
        console.print(
            f"{op} is another package's op, so its failures are not in the device's verdict. "
            f"`opdock conform reference+minimal --op {op}` checks the op itself.",
            soft_wrap=True,
        )
    if report.counts["not run"]:
        console.print("After three crashes, hangs or lost devices, similar subjects were not run.")
    if standing and standing.status == "failed" and report.status != "failed":
        profile = standing.profile if standing.profile in [*Profile] else Profile.QUICK
        again = f"opdock conform {info.name} --profile {profile}"
        console.print(f"An earlier failure stands until all of `{again}` passes.", soft_wrap=True)
    console.print()
    console.print(_summary(report), style=_STYLES[report.status], soft_wrap=True)


def _pairs_line(pairs: Sequence[Pairs]) -> str:
    line = f"Pairs of levels that passed natively: {sum(x.covered for x in pairs):,}."
    if declined := [f"{each.op} {len(each.declined):,}" for each in pairs if each.declined]:
        line += f" Levels and pairs that never ran natively: {', '.join(declined)}."
        line += " The JSON and HTML reports list them."
    return line


def _summary(report: Report) -> str:
    judged = report.verdict.ops
    level = level_of(report.info) + f", on {', '.join(judged)}" * bool(judged)
    outcome = {
        "passed": "was interrupted" if report.interrupted else "passed",
        "waived": "is not clean: its failures are WAIVED",
        "failed": "FAILED",
    }[report.status]
    subjects = ", ".join(f"{report.counts[x]} {x}" for x in _MARKS if report.counts[x])
    return (
        f"{report.info.name} {outcome}"
        f"{' (a partial run)' * (not report.complete)}. Level: {level}. Subjects: {subjects}. "
        f"Cases passed: {sum(x.cases for x in report.results):,} in {report.seconds:.0f} s."
    )


def _briefly(precision: str) -> str:
    """The type of its operands, with a mark if there is more to it."""
    operands, more, _ = precision.partition(",")
    return operands + "*" * bool(more)


def _table(results: Sequence[Result]) -> Table:
    seen = {"native"}.union(*(result.routes for result in results)) - {"empty"}
    routes = [route for route in get_args(Route) if route in seen]
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for route in routes:
        table.add_column(route, justify="right", no_wrap=True)
    table.add_column("precision", overflow="fold")
    table.add_column("error", justify="right", no_wrap=True)
    table.add_column("result", no_wrap=True)
    rows: dict[str, list[Result]] = {}
    for result in results:
        rows.setdefault(_row(result.subject), []).append(result)
    for name, group in rows.items():
        counts = sum((each.routes for each in group), Counter[Route]())
        status = min((each.status for each in group), key=list(_MARKS).index)
        table.add_row(
            name,
            *(str(counts[route] or "") for route in routes),
            " ".join(sorted({_briefly(x) for each in group for x in each.precisions})),
            f"{max(x.worst for x in group):.2f}" if any(x.cases for x in group) else "",
            Text(_MARKS[status], _STYLES.get(status, "")),
        )
    return table
