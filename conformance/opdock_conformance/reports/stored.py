"""A JSON report as it is read back. Keys that are not declared here are ignored."""

import json
import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from opdock import InputError
from opdock_conformance.versions import check_version

FORMAT, VERSION = "opdock-report", 1
"""The newest format that is read. Importing the writer's would load the whole suite."""
MAX_BYTES = 1 << 28

Count = Annotated[int, Field(ge=0, lt=2**53)]


class DamagedReportError(InputError):
    """The file says that it is a report, but it is cut short or has a missing or wrong value."""


class _Stored(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class StoredFailure(_Stored):
    text: str


class StoredSubject(_Stored):
    layer: str
    name: str
    op: str | None
    type: str | None
    status: Literal["passed", "skipped", "failed", "waived", "not run"]
    cases: Count
    routes: dict[str, Count]
    precisions: list[str]
    worst_error_over_bound: float
    waiver: str | None = None
    failure: StoredFailure | None = None

    @property
    def clean(self) -> bool:
        return self.status in ("passed", "skipped")

    def __str__(self) -> str:
        return f"{self.layer}/{self.name}"


class StoredInfo(_Stored):
    name: str
    description: str
    driver: str
    features: str | None = None
    hardware_id: str | None = None


class StoredPairs(_Stored):
    op: str
    declined: list[list[str]]


class StoredRun(_Stored):
    """One device's part of a report."""

    device: StoredInfo
    plugin: str | None
    status: str
    level: str = "full"
    complete: bool
    counts: dict[str, Count]
    cases: Count
    routes: dict[str, Count]
    subjects: list[StoredSubject]
    planned: list[str] | None = None
    pairs: list[StoredPairs] | None = None

    @property
    def facts(self) -> dict[str, object]:
        """What decides which kernels ran. Identical cards have the same facts."""
        own = {"plugin": self.plugin, "level": self.level}
        return self.device.model_dump(exclude={"hardware_id"}) | own


class StoredModel(_Stored):
    name: str
    flags: list[str]

    def __str__(self) -> str:
        return shlex.join([self.name, *self.flags])


class StoredReport(_Stored):
    profile: str
    seed: int
    versions: dict[str, str]
    devices: Annotated[list[StoredRun], Field(min_length=1)]
    shard: Annotated[str, Field(pattern=r"^[0-9]{1,9}/[0-9]{1,9}$")] | None = None
    model: StoredModel | None = None

    @property
    def facts(self) -> dict[str, object]:
        """The settings and versions that all of its devices share."""
        model = self.model and str(self.model)
        return {"profile": self.profile, "seed": self.seed, "model": model, **self.versions}

    @property
    def runs(self) -> dict[str, StoredRun]:
        """The runs by device. One that was checked twice, under two spellings, gets a number."""
        runs, seen = {}, Counter[str]()
        for run in self.devices:
            seen[name := run.device.name] += 1
            runs[name if seen[name] == 1 else f"{name} #{seen[name]}"] = run
        return runs


def load(path: Path) -> StoredReport:
    text = _read(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _starts_as_a_report(text):
            raise DamagedReportError(f"{path} is cut short or damaged: {error}") from None
        cause = f"it is not JSON: {error}" if text.strip() else "it is empty"
        raise InputError(f"{path} is not a report of `opdock conform --json`: {cause}") from None
    if not _names_the_format(document):
        raise InputError(f'{path} is not a report: it has no "format": "{FORMAT}"')
    try:
        check_version(document.get("version"), VERSION)
        return StoredReport.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DamagedReportError(f"{path} is damaged at {place!a}: {first['msg']}") from None
    except ValueError as error:
        raise InputError(f"cannot use the report in {path}: {error}") from None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is not a report: it is over 256 MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8, UTF-16 or UTF-32 text") from None


def _names_the_format(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def _starts_as_a_report(text: str) -> bool:
    with suppress(ValueError):
        return _names_the_format(from_json(text.encode(), allow_partial=True))
    return False
