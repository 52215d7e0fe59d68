"""The pytest plugin, the JSON report, and the names that saved cases and waivers hold."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any, get_args
from unittest import mock

from compatibility.outline import Outline, leaves
from compatibility.surfaces.json_keys import keys_of
from opdock import installed
from opdock_conformance import pytest_plugin
from opdock_conformance.cases import Part, Route
from opdock_conformance.judge import Picture
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.reports.document import Document, document
from opdock_conformance.results import Failure, Report, Result, Settings


def describe() -> Outline:
    fixtures = (
        name
        for name, value in vars(pytest_plugin).items()
        if "fixture" in type(value).__name__.lower() and not name.startswith("_")
    )
    parts = {name: _fields(part) for name, part in sorted(Part.known.items())}
    return {
        "pytest fixtures": leaves(fixtures),
        "pytest options": _options(),
        "the keys of opdock conform --json": keys_of(full_report()),
        "the parts of a saved case": {name: x for name, x in parts.items() if x is not None},
        "the subjects that a waiver may name": leaves(sorted(map(str, SUBJECTS))),
    }


def full_report() -> Document:
    """One that has every key."""
    picture = Picture((1,), ("x",))
    failure = Failure("wrong", picture=picture, path=Path("case.json"))
    result = Result(SUBJECTS[0], Counter(get_args(Route)), failure=failure, first_picture=picture)
    return document([Report(installed().resolve("reference"), Settings("quick", 0), [result], 0)])


def _options() -> Outline:
    pytest_plugin.pytest_addoption(parser := mock.Mock())
    options: Outline = {}
    for (name,), how in parser.getgroup().addoption.call_args_list:
        default = f" = {how['default']}" if "default" in how else ""
        options[name + default] = leaves(how.get("choices", ()))
    return options


def _fields(part: Any) -> Outline | None:
    if not dataclasses.is_dataclass(part):
        return None
    return leaves(
        x.name + " [required]" * (x.default is x.default_factory is dataclasses.MISSING)
        for x in dataclasses.fields(part)
    )
