"""The results so far, as Markdown and as JSON."""

import datetime
import itertools
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from opdock import format_bytes, installed
from opdock.backend import DeviceInfo

from .processes import Result
from .settings import Row
from .stages import STAGES

FORMAT_VERSION = 1
_WORDS = {"gb": "GB", "tflop": "TFLOP", "blas": "BLAS", "l2": "L2", "us": "µs", "kv": "KV"}


class Report:
    def __init__(self, path: Path, info: DeviceInfo, names: Sequence[str], partial: bool) -> None:
        self.results = {name: Result() for name in names}
        self._path, self._info, self._partial = path, info, partial
        self._facts = {
            "device": info.name,
            "hardware": f"{info.description}, {info.kind}, {format_bytes(info.total_memory)}",
            "driver": ", ".join(filter(None, [info.driver, info.features])),
            "software": f"opdock {version('opdock')}, {installed().distribution(info)}",
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "date": datetime.date.today().isoformat(),
        }

    @property
    def status(self) -> str:
        statuses = {result.status for result in self.results.values()}
        if statuses - {"passed", "running", "not run"}:
            return "failed"
        return "passed" if statuses == {"passed"} else "unfinished"

    @property
    def headline(self) -> str:
        others = [f"{name} {x.status}" for name, x in self.results.items() if x.status != "passed"]
        details = "; ".join(filter(None, [", ".join(others), "a partial run" * self._partial]))
        return f"{self._info.name}: {self.status}" + f" ({details})" * bool(details)

    def save(self) -> None:
        """Each file is replaced whole, so a run that is killed leaves both readable."""
        document = {
            "version": FORMAT_VERSION,
            "status": self.status,
            "partial": self._partial,
            **self._facts,
            "stages": {name: asdict(result) for name, result in self.results.items()},
        }
        texts = {
            self._path: "\n".join(self._markdown()),
            self._path.with_suffix(".json"): json.dumps(document, indent=2),
        }
        for path, text in texts.items():
            draft = path.with_name(f".{path.name}")
            draft.write_text(text + "\n", "utf-8")
            draft.replace(path)

    def _markdown(self) -> Iterator[str]:
        yield f"# gpu_check of {self.headline}\n"
        yield from (f"- {name.capitalize()}: {fact}" for name, fact in self._facts.items())
        for name, result in self.results.items():
            if result.status != "not run":
                yield f"\n## {name}: {result.status}, {result.seconds:.0f} s"
                yield from [f"\n{result.reason}"] * bool(result.reason)
                for columns, rows in itertools.groupby(result.rows, list):
                    yield from _table(columns, list(rows))
                if result.output and (STAGES[name].shows_output or result.status != "passed"):
                    yield f"\n````text\n{result.output}\n````"


def _table(columns: Sequence[str], rows: Sequence[Row]) -> Iterator[str]:
    titles = (" ".join(_WORDS.get(word, word) for word in x.split("_")) for x in columns)
    yield f"\n| {' | '.join(title.replace(' per s', '/s') for title in titles)} |"
    yield "|" + "".join("---|" if isinstance(rows[0][x], str) else "--:|" for x in columns)
    for row in rows:
        yield f"| {' | '.join(_cell(row, column) for column in columns)} |"


def _cell(row: Mapping[str, object], column: str) -> str:
    match value := row[column]:
        case None:
            return ""
        case bool():
            return "yes" if value else "**NO**"
        case float() if column.startswith("of_"):
            return f"{value:.0%}"
        case float():
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return " ".join(str(value).replace("|", r"\|").split())
