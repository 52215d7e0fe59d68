"""The JSON report. The JUnit and HTML reports are made from it."""

import datetime
import itertools
import platform
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from opdock import installed
from opdock.backend import INTERFACE
from opdock_conformance.cases import RAN, Route
from opdock_conformance.reports.pairs import pairs_of
from opdock_conformance.results import Report, Result, Settings, level_of

FORMAT, VERSION = "opdock-report", 1

Document = dict[str, Any]

_WORST_FIRST = ("failed", "not run", "waived")


def document(reports: Sequence[Report]) -> Document:
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "profile": reports[0].settings.profile,
        "seed": reports[0].settings.seed,
        "shard": reports[0].settings.shard,
        "versions": {
            **{name: version(name) for name in ("opdock", "numpy", "hypothesis", "covertable")},
            "interface": "{}.{}".format(*INTERFACE),
            "python": platform.python_version(),
            "platform": platform.platform(),
        },
        "devices": list(map(_device, reports)),
    }


def explain(result: Result, device: str, settings: Settings) -> str:
    """What went wrong, with the case and the commands that show it again."""
    if not (failure := result.failure):
        return "it was not run, as the device had crashed, hung or been lost too often"
    lines = [failure.message]
    if failure.only_when:
        lines.append(f"It fails only when {' and '.join(failure.only_when)}.")
    elif failure.only_when is not None:
        lines.append("It fails at any size, with nothing unusual in the call or around it.")
    if failure.case:
        lines.append(f"The shrunk case: {failure.case}")
    if failure.save_error:
        lines.append(f"The case could not be saved in {settings.cases}: {failure.save_error}")
    if failure.path:
        lines.append(f"To replay it: {shlex.join(['opdock', 'replay', str(failure.path)])}")
    subject = result.subject
    again = ["opdock", "conform", device, "--layer", subject.layer]
    again += ["--op", subject.op] * bool(subject.op)
    again += ["--profile", settings.profile, "--seed", str(settings.seed)]
    return "\n".join([*lines, f"To search again: {shlex.join(again)}"])


def _device(report: Report) -> Document:
    def cell(result: Result) -> tuple[str, str]:
        return result.subject.op, result.subject.dtype

    of_ops = sorted((result for result in report.results if result.subject.op), key=cell)
    return {
        "device": asdict(report.info),
        "plugin": installed().distribution(report.info),
        "status": report.status,
        "level": level_of(report.info),
        "numerics": report.numerics,
        "complete": report.complete,
        "seconds": round(report.seconds, 1),
        "counts": {
            status: report.counts[status] for status in ("passed", "skipped", *_WORST_FIRST)
        },
        **_tally(report.results),
        "ops": [
            {"op": op, "type": dtype or None, **_cell(list(results))}
            for (op, dtype), results in itertools.groupby(of_ops, key=cell)
        ],
        "pairs": [asdict(each) for each in pairs_of(report.results)],
        "planned": report.planned,
        "subjects": [_subject(result, report) for result in report.results],
    }


def _tally(results: Sequence[Result]) -> Document:
    return {
        "cases": sum(result.cases for result in results),
        "routes": dict(sum((result.routes for result in results), Counter[Route]())),
        "precisions": sorted({each for result in results for each in result.precisions}),
        "worst_error_over_bound": round(max(result.worst for result in results), 4),
    }


def _cell(results: Sequence[Result]) -> Document:
    tally, statuses = _tally(results), {result.status for result in results}
    states = (
        *(status for status in _WORST_FIRST if status in statuses),
        *(route for route in RAN if route in tally["routes"]),
        "declined",
    )
    return {"state": states[0], **tally}


def _subject(result: Result, report: Report) -> Document:
    subject, failure = result.subject, result.failure
    entry = {
        "layer": subject.layer,
        "name": subject.name,
        "op": subject.op or None,
        "type": subject.dtype or None,
        "status": result.status,
        "seconds": round(result.seconds, 3),
        **_tally([result]),
    }
    if not result.clean:
        pictures = {"as found": result.first_picture, "shrunk": failure and failure.picture}
        entry["waiver"] = result.waiver
        entry["failure"] = {
            "text": explain(result, report.info.name, report.settings),
            "case_file": str(failure.path) if failure and failure.path else None,
            "pictures": {name: asdict(picture) for name, picture in pictures.items() if picture},
        }
    return entry
