"""Each file that a release wrote opens whole, and one that is newer or damaged says so."""

import base64
import dataclasses
import json
import re
import shutil
import zlib
from collections import Counter
from pathlib import Path
from typing import get_args
from xml.etree import ElementTree

import numpy as np
import pytest
from compatibility import FROZEN

from opdock import InputError, Verdict, installed, open_device, verdicts
from opdock.backend import DeviceInfo
from opdock_conformance import saved, waivers
from opdock_conformance.cases import RAN, Outcome, Part, Route
from opdock_conformance.export import archive
from opdock_conformance.file_commands import export
from opdock_conformance.judge import Picture
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.reports import comparison, document, files, stored, wholeness
from opdock_conformance.results import Failure, Report, Result, Settings

SAMPLES = FROZEN / "samples"
CASES = sorted(SAMPLES.glob("cases-*/*.json"))
COSTLY = ("Broad", "Churn", "Exhaustion", "Far", "Largest")
"""These cases take seconds or gigabytes to replay, and the frozen plugin's run includes each."""

DEVICE = DeviceInfo(
    name="example",
    description="a sample",
    driver="1.2",
    kind="gpu",
    total_memory=1,
    free_memory=1,
    shares_host_memory=False,
    max_buffer=1,
    alignment=4,
)
SOURCE = "opdock-example 0.1.0"


def holds(new, old):
    """Whether all of `old` is in `new`, whose objects may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def inflated(text):
    """Another build of zlib may give other bytes for the same array."""

    def plain(x):
        return {"bytes": zlib.decompress(base64.b64decode(x["zlib"]))} if "zlib" in x else x

    return json.loads(text, object_hook=plain)


@pytest.mark.parametrize(
    ("sample", "newest"),
    [
        ("cases-{}", saved.VERSION),
        ("export-{}", archive.VERSION),
        ("report-{}.json", document.VERSION),
        ("verdict-{}", verdicts.FORMAT_VERSION),
        ("waivers-{}.toml", waivers.VERSION),
    ],
)
def test_every_version_of_a_format_has_a_sample(sample, newest):
    assert all((SAMPLES / sample.format(version)).exists() for version in range(1, newest + 1))


def test_the_cases_have_every_kind_of_part():
    used = {name for path in CASES for name in re.findall(r'"\$": "(\w+)"', path.read_text())}
    assert {name for name, part in Part.known.items() if dataclasses.is_dataclass(part)} <= used


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_case_opens_whole_and_replays(path, tmp_path, needs_cpu):
    loaded = saved.load(path)
    again = saved.save(loaded, tmp_path)
    old = inflated(path.read_text()) | {"version": saved.VERSION}
    assert holds(inflated(again.read_text()), old)
    if type(loaded.case).__name__ not in COSTLY:
        with open_device("cpu+linked") as device:
            outcome = loaded.case.attempt(device)
        assert isinstance(outcome, Outcome), outcome
        assert outcome.route in RAN or type(loaded.case).__name__ == "Stored"  # `cpu` stores none.


def test_waivers_open_whole():
    assert waivers.load_waivers(SAMPLES / "waivers-1.toml") == (
        waivers.Waiver("ops/unary abs", "Driver 1.2 drops the sign.", "example"),
        waivers.Waiver("limits/*", "It has 1 GiB."),
    )
    assert waivers.load_waivers(SAMPLES / "waivers-2.toml") == (
        waivers.Waiver("*/matmul f16", "It rounds activations to f16.", "example", 65504),
    )


@pytest.fixture
def verdict_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_HOME", str(shutil.copytree(SAMPLES / "verdict-1", tmp_path / "v")))
    return next(tmp_path.glob("v/verdicts/*.json"))


def test_a_verdict_is_found_and_opens_whole(verdict_file):
    expected = Verdict(status="failed", profile="quick", seed=7, date="2026-12-25")
    assert verdicts.load(DEVICE, SOURCE) == expected


def key_paths(value, above=()):
    """The path to each key of a JSON document. The items of a list count as one."""
    if isinstance(value, dict):
        for key, below in value.items():
            yield (*above, key)
            yield from key_paths(below, (*above, key))
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, above)


def report_with_every_key():
    picture = Picture((1,), ("x",))
    failure = Failure("wrong", picture=picture, path=Path("case.json"))
    result = Result(SUBJECTS[0], Counter(get_args(Route)), failure=failure, first_picture=picture)
    device = installed().resolve("reference")
    return document.document([Report(device, Settings("quick", 0), [result], 0)])


def test_a_report_has_only_keys_that_are_still_written():
    report = json.loads((SAMPLES / "report-1.json").read_text("utf-8"))
    assert set(key_paths(report)) <= set(key_paths(report_with_every_key()))


def test_a_report_still_gives_its_other_forms():
    def tree(element):
        return [element.tag, element.attrib, (element.text or "").strip(), [*map(tree, element)]]

    report = json.loads((SAMPLES / "report-1.json").read_text("utf-8"))
    junit = ElementTree.fromstring(files.as_junit(report))
    assert holds(tree(junit), tree(ElementTree.parse(SAMPLES / "report-1.xml").getroot()))
    assert junit.find(".//property[@name='version']").get("value") == "1"
    for page in files.as_html(report), (SAMPLES / "report-1.html").read_text("utf-8"):
        assert 'content="opdock-report 1"' in page
        assert "Driver 1.2 drops the sign." in page


def test_a_report_is_checked_and_compared():
    report = stored.load(SAMPLES / "report-1.json")
    assert wholeness.problems([("sample", report)]) == [
        "example: the run was partial or interrupted, and has only 12 subjects"
    ]
    found = comparison.compare(report, report)
    assert (found.regressions, "  Still fail (2):" in found.lines()) == (0, True)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("export-*/*.npz")), ids=lambda path: path.stem)
def test_an_export_has_only_entries_that_are_still_written(path, tmp_path):
    """Each sample is the export of the saved case of its subject. Bounds may change."""
    with np.load(path) as old:
        subject, precision = (old[key].item().decode() for key in ("subject", "precision"))
        stem = re.sub(r"\W+", "-", subject)
        export([*SAMPLES.glob(f"cases-1/example-{stem}-*.json")], tmp_path, precision)
        with np.load(*tmp_path.glob("*.npz")) as new:
            for key in old.keys() - {"version", "opdock", "origin"}:
                assert (new[key].dtype, new[key].shape) == (old[key].dtype, old[key].shape), key
                if key.endswith("/expected"):
                    np.testing.assert_allclose(new[key], old[key], 1e-9)
                elif not key.endswith(("/low", "/high", "/also")):
                    np.testing.assert_array_equal(new[key], old[key], key)


SPOILED = pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: re.sub(r'(version"?(:| =)) 1', r"\1 99", text), "version 99"),
        (lambda text: text[:-12], ""),
        (lambda text: "", ""),
    ],
    ids=["newer", "cut short", "empty"],
)


@SPOILED
@pytest.mark.parametrize(
    ("sample", "load"),
    [
        (CASES[0], saved.load),
        (SAMPLES / "waivers-1.toml", waivers.load_waivers),
        (SAMPLES / "report-1.json", stored.load),
    ],
    ids=["case", "waivers", "report"],
)
def test_a_spoiled_file_is_refused_by_name(sample, load, spoil, cause, tmp_path):
    (path := tmp_path / sample.name).write_text(spoil(sample.read_text()))
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        load(path)


@SPOILED
def test_a_spoiled_verdict_is_passed_over_with_a_warning(verdict_file, spoil, cause):
    verdict_file.write_text(spoil(verdict_file.read_text()))
    with pytest.warns(UserWarning, match=f"{verdict_file.name}.*{cause}"):
        assert verdicts.load(DEVICE, SOURCE) is None
