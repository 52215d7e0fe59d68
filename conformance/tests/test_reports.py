"""`opdock check-report` and `opdock compare-reports`, on reports from the suite's own writer."""

import json
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
import typer

from opdock import InputError, installed
from opdock_conformance.file_commands import check_report, compare_reports
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.reports import document, stored
from opdock_conformance.results import Failure, Report, Result, Settings

FEW = SUBJECTS[:4]
FIRST = str(FEW[0])
WRONG = {"failure": Failure("out[0] is 6\nand more")}
WAIVED = WRONG | {"waiver": "known"}
SKIPPED = {"routes": Counter(declined=20)}


def report(subjects=FEW, *, seed=1, shard=None, driver="1.0", **first):
    """A run of a suite of four subjects. The keywords change the first one's result."""
    results = [Result(x, Counter(native=20), {"f32"}, 0.02) for x in subjects]
    results[0] = replace(results[0], **first)
    info = replace(installed().resolve("reference"), driver=driver)
    written = document.document([Report(info, Settings("quick", seed), results, 1)])
    written["devices"][0] |= {"planned": list(map(str, FEW)), "complete": subjects == FEW}
    return json.loads(json.dumps(written | {"shard": shard}))


def edited(written, **keys):
    written["devices"][0] |= keys
    return written


@pytest.fixture
def run(tmp_path, capsys):
    """Runs a command on documents or bytes, and gives its exit status and what it printed."""
    numbers = count()

    def write(content):
        path = tmp_path / f"{next(numbers)}.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    def run(command, *reports):
        paths = list(map(write, reports))
        try:
            command(paths) if command is check_report else command(*paths)
        except typer.Exit as end:
            return end.exit_code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


def test_the_reader_knows_the_format_that_is_written():
    assert (stored.FORMAT, stored.VERSION) == (document.FORMAT, document.VERSION)


def test_a_whole_report_is_whole_even_if_the_device_failed(run):
    written = document.document(
        [
            Report(
                installed().resolve("reference"), Settings("quick", 0), [*map(Result, SUBJECTS)], 1
            )
        ]
    )
    assert run(check_report, written)[0] == 0
    status, shown = run(check_report, report(**WRONG) | {"a later key": 1})
    assert (status, "reference failed (quick, seed 1)" in shown) == (0, True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x["subjects"].pop(), "lacks 1 of 4 subjects"),
        (lambda x: x["subjects"].append(x["subjects"][0]), f"more than once: {FIRST}"),
        (lambda x: x["subjects"][0].update(name="other"), "not planned: ops/other"),
        (lambda x: x["subjects"][0].update(status="passed"), f"inconsistent: {FIRST}"),
        (lambda x: x["subjects"][1].update(cases=1), "inconsistent"),
        (lambda x: x["counts"].update(failed=0), '"counts" is'),
        (lambda x: x["routes"].update(native=1), '"routes" is'),
        (lambda x: x.update(status="passed"), '"status" is passed, but its subjects give failed'),
        (lambda x: x.update(complete=False), '"complete" is false'),
        (lambda x: x.update(complete=False, planned=None), "partial or interrupted"),
        (lambda x: x.pop("subjects"), "damaged at 'devices.0.subjects'"),
        (lambda x: x["subjects"][2].update(status="fine"), "devices.0.subjects.2.status"),
    ],
)
def test_a_report_that_is_not_whole_says_why(run, spoil, cause):
    spoil((written := report(**WRONG))["devices"][0])
    status, shown = run(check_report, written)
    assert (status, cause in shown) == (1, True), shown


def test_shards_are_whole_together(run):
    one, two = report(FEW[::2], shard="1/2"), report(FEW[1::2], shard="2/2")
    two["devices"][0]["device"] |= {"free_memory": 1, "hardware_id": "its twin"}
    assert run(check_report, two, one)[0] == 0
    for others, cause in [
        ([], "missing shards: 2/2"),
        ([one, two], "given more than once: 1/2"),
        ([report(FEW[1:], shard="2/2")], "in more than one report"),
        ([report(FEW[1:2], shard="2/2")], f"lacks 1 of 4 subjects: {FEW[3]}"),
        ([two | {"shard": "2/3"}], "its number of shards is 3, not 2"),
        ([two | {"shard": "3/2"}], "no shard 3/2"),
        ([two | {"seed": 2}], "its seed is 2, not 1"),
        ([two | {"versions": two["versions"] | {"numpy": "0"}}], "its numpy is '0'"),
        ([two | {"devices": two["devices"] * 2}], "it has reference, reference #2"),
        ([report(FEW[1::2], shard="2/2", driver="2.0")], "its driver for reference is '2.0'"),
    ]:
        status, shown = run(check_report, one, *others)
        assert (status, cause in shown) == (1, True), shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_report_opens_as_an_editor_saves_it(run, encoding):
    text = json.dumps(report(driver="pilote é"), indent=1, ensure_ascii=False)
    assert run(check_report, text.replace("\n", "\r\n").encode(encoding))[0] == 0


def test_a_report_that_is_cut_short_is_not_whole_and_is_not_compared(run):
    cut = json.dumps(report()).encode()[:-200]
    status, shown = run(check_report, cut)
    assert (status, "0.json is cut short" in shown) == (1, True)
    with pytest.raises(InputError, match="cut short"):
        run(compare_reports, report(), cut)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>", "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b"\xe9t\xe9", "not UTF-8"),
        ([], 'no "format"'),
        ({"format": "opdock-case"}, 'no "format"'),
        ({"format": "opdock-report", "version": 99}, "version 99"),
    ],
    ids=range(7),
)
def test_another_file_is_refused_by_name(run, content, cause):
    with pytest.raises(InputError, match=f"0.json.*{cause}"):
        run(check_report, content)


@pytest.mark.parametrize(
    ("old", "new", "status", "shown"),
    [
        ({}, {"driver": "2.0"}, 0, "  driver: 1.0 -> 2.0\n"),
        ({}, WRONG, 1, f"Newly fail (1):\n    {FIRST}: out[0] is 6\n"),
        ({}, WAIVED, 1, "(waived: known)"),
        (SKIPPED, WRONG, 1, "Newly fail"),
        (WRONG, WAIVED, 0, "Still fail"),
        (WAIVED, {}, 0, f"Fixed (1):\n    {FIRST}\n"),
        (WRONG, SKIPPED, 1, "No longer run"),
        ({}, {"abandoned": True}, 1, "No longer run"),
        ({}, {"subjects": FEW[1:]}, 1, f"{FIRST}: the new report lacks it"),
        (SKIPPED, {"subjects": FEW[1:]}, 0, "No regressions."),
        ({"subjects": FEW[1:]}, WRONG, 0, "the old report did not run them"),
        ({}, {"routes": Counter(native=19, decomposed=1)}, 1, "20 of 20 cases -> 19 of 20"),
        ({}, {"routes": Counter(native=19, decomposed=1), "seed": 2}, 0, "The cases differ"),
        ({}, {"routes": Counter(native=2, converted=18), "seed": 2}, 1, "No longer native"),
        ({}, {"routes": Counter({"native": 15, "too large": 5})}, 0, "No regressions."),
        ({}, {"precisions": {"f32", "f16"}, "seed": 2}, 1, "f32 -> f16; f32"),
        ({"precisions": {"f32", "f16"}}, {"precisions": {"f16"}}, 1, "f16; f32 -> f16"),
        ({"precisions": {"f32", "f16"}}, {"precisions": {"f16"}, "seed": 2}, 0, "by chance"),
        ({"precisions": {"f32", "f16"}}, {}, 0, "No regressions."),
        ({}, {"precisions": {"f32, exp within 0"}}, 0, "No regressions."),
        ({"precisions": {"int8/32"}}, {"precisions": {"int8/256"}}, 1, "Looser"),
        ({"precisions": {"f32", "int8/32"}}, {"precisions": {"f16", "int8/32"}}, 1, "Looser"),
        ({"precisions": {"int8/32"}}, {"precisions": {"f16"}, "worst": 0.9}, 0, "No regressions."),
        ({}, {"precisions": {"a later one"}}, 1, "Looser"),
        ({}, {"worst": 0.5}, 1, "0.02 -> 0.50"),
        ({}, {"worst": 0.1}, 0, "No regressions."),
        ({}, {"worst": 0.5, "seed": 2}, 0, "perhaps by chance"),
    ],
)
def test_changes_are_told_apart(run, old, new, status, shown):
    result = run(compare_reports, report(**old), report(**new))
    assert (result[0], shown in result[1]) == (status, True), result[1]


def test_newly_declined_levels_count_if_both_reports_have_pairs(run):
    def declining(*levels, **first):
        pairs = [{"op": FEW[0].op, "covered": 9, "declined": list(levels)}]
        return edited(report(**first), pairs=pairs)

    old, new = declining(["a"], ["b", "c"]), declining(["a", "d"], ["c", "b"], ["c", "e"])
    status, shown = run(compare_reports, old, new)
    assert (status, f"levels (1):\n    {FEW[0].op}: c with e\n" in shown) == (1, True)
    assert run(compare_reports, declining(**WRONG), new)[0] == 0
    cramped = {"routes": Counter({"native": 15, "too large": 5})}
    assert run(compare_reports, declining(), declining(["a"], **cramped))[0] == 0
    assert run(compare_reports, old, declining(["f"], subjects=FEW[::2], shard="1/2"))[0] == 0
    del old["devices"][0]["pairs"]
    assert run(compare_reports, old, new)[0] == 0


def test_a_shard_answers_only_for_its_own_subjects(run):
    one, two = report(FEW[::2], shard="1/2"), report(FEW[1::2], shard="2/2")
    status, shown = run(compare_reports, report(), one)
    assert (status, "not compared: 2." in shown) == (0, True)
    assert run(compare_reports, one, report())[0] == 0
    assert run(compare_reports, report(), report(FEW[::2], shard="1/2", **WRONG))[0] == 1
    status, shown = run(compare_reports, report(), report(FEW[:1], shard="1/2"))
    assert (status, f"(1):\n    {FEW[2]}: the new report lacks it" in shown) == (1, True)
    with pytest.raises(InputError, match="no subject in common"):
        run(compare_reports, one, two)


def test_becoming_an_accelerator_is_a_regression(run):
    full, accelerator = report(), edited(report(), level="accelerator")
    del full["devices"][0]["level"]  # As in a report of 1.0.
    status, shown = run(compare_reports, full, accelerator)
    assert (status, "No longer at the full level" in shown) == (1, True)
    assert run(compare_reports, accelerator, full)[0] == 0
    assert "passed at the accelerator level" in run(check_report, accelerator)[1]


def test_reports_on_models_are_compared_only_with_their_like(run):
    def on(*flags, **first):
        return report(**first) | {"model": {"name": "m", "flags": flags}}

    assert run(compare_reports, on(), on(worst=0.5))[0] == 1
    status, shown = run(compare_reports, on(), on("-c", "8", worst=0.5))
    assert (status, "model: m -> m -c 8" in shown) == (0, True)
    with pytest.raises(InputError, match="a report on a model"):
        run(compare_reports, report(), on())


def test_cards_are_found_again_under_other_numbers(run):
    def cards(*each):
        runs = [report(**first)["devices"][0] for _, first in each]
        for at, (card, (model, _)) in enumerate(zip(runs, each, strict=True)):
            card["device"] |= {"name": f"vulkan:{at}", "description": model}
        return report() | {"devices": runs}

    old = cards(("A", {}), ("B", WRONG))
    status, shown = run(compare_reports, old, cards(("B", WRONG), ("A", {})))
    assert (status, "name: vulkan:0 -> vulkan:1" in shown) == (0, True)
    status, shown = run(compare_reports, old, cards(("A", {})))
    assert (status, "lacks this device" in shown) == (1, True)


def test_a_reports_text_stays_text(opdock, tmp_path):
    hostile = "[red]\x1b[2J\x9b\u202e\ud800\r\nNo regressions."
    for name, written in ("old", report()), ("new", report(driver=hostile, **WRONG)):
        (tmp_path / name).write_text(json.dumps(written))
    result = opdock("compare-reports", "old", "new")
    assert result.returncode == 1, result.stderr
    assert r"1.0 -> [red]\x1b[2J\x9b\u202e\ud800\r\nNo regressions." in result.stdout
