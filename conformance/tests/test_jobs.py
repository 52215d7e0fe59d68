"""`--jobs`, `--shard`, and the estimate of the time that is left."""

import json
from dataclasses import replace

import pytest
from rich.console import Console
from rich.progress import Progress

from opdock import installed
from opdock_conformance import checker
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.reports import terminal
from opdock_conformance.results import Settings

UNARY = "conform", "demo", "--profile", "quick", "--seed", 1, "--op", "unary", "--layer", "ops"
SIGNS_IN = """
import os
UNARY["neg"] = lambda x: open(f"job-{os.getpid()}", "w").close() or -x
"""
AS_A_GPU = """
import dataclasses
plain = NumpyDevice.info.fget
NumpyDevice.info = property(lambda self: dataclasses.replace(plain(self), kind="gpu"))
"""
OPENS_ONCE = """
from opdock import UnavailableError
def open_once(self, index, options):
    try:
        os.mkdir("lock")
    except FileExistsError:
        raise UnavailableError("it is in use") from None
    return NumpyDevice()
NumpyBackend.open = open_once
"""


def subjects(path):
    (run,) = json.loads(path.read_text())["devices"]
    return {f"{x['layer']}/{x['name']}": (x["status"], x["routes"]) for x in run["subjects"]}


def test_jobs_share_the_same_cases(opdock, demo, tmp_path):
    demo(SIGNS_IN)
    assert opdock(*UNARY, "--jobs", 3, "--json", "three.json").returncode == 0
    assert len(list(tmp_path.glob("job-*"))) == 3
    assert opdock(*UNARY, "-j", 1, "--json", "one.json").returncode == 0
    assert subjects(tmp_path / "three.json") == subjects(tmp_path / "one.json")


@pytest.mark.parametrize(
    ("device", "flags"), [(AS_A_GPU, []), (OPENS_ONCE, ["-j", 2])], ids=["gpu", "exclusive"]
)
@pytest.mark.slow
def test_some_devices_get_one_job(opdock, demo, tmp_path, device, flags):
    demo(SIGNS_IN + device)
    result = opdock(*UNARY, *flags)
    assert result.returncode == 0, result.stdout
    assert len(list(tmp_path.glob("job-*"))) == 1


def test_shards_divide_the_subjects(opdock, demo, tmp_path):
    demo()
    for part in 1, 2:
        assert opdock(*UNARY, "--shard", f"{part}/2", "--json", f"{part}.json").returncode == 0
    first, second = (subjects(tmp_path / f"{part}.json") for part in (1, 2))
    assert sorted([*first, *second]) == sorted(
        str(x) for x in SUBJECTS if x.name.startswith("unary")
    )
    assert json.loads((tmp_path / "2.json").read_text())["shard"] == "2/2"


@pytest.mark.slow
def test_the_shards_of_a_run_are_whole_together(opdock, needs_cpu):
    for part in 1, 2:
        flags = "--seed", 0, "--shard", f"{part}/2", "--json", f"{part}.json"
        assert opdock("conform", "cpu", "--profile", "quick", *flags).returncode == 0
    assert opdock("check-report", "1.json").returncode == 1
    assert opdock("check-report", "1.json", "2.json").returncode == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shard", "0/2", "--seed", 1], "from 1 to N"),
        (["--shard", "two", "--seed", 1], "such as 2/4"),
        (["--shard", "1/2"], "needs --seed"),
        (["--shard", "999/999", "--seed", 1], "too few subjects"),
    ],
)
def test_a_bad_shard_is_refused(refused, flags, cause):
    assert cause in refused("conform", "reference", *flags)


def test_the_time_left_follows_the_pace(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: clock[0])
    chosen = [x for x in SUBJECTS if str(x) in ("ops/rms_norm", "ops/layer_norm")]
    bar = Progress(console=Console(force_terminal=False), disable=True)
    display = terminal._ProgressDisplay(bar, "demo", chosen, "quick")
    for subject in [*[chosen[0]] * 22, chosen[1]]:
        clock[0] += 2
        display.ran(subject)
    assert "[ 50%] demo: layer_norm (about 42 s left)" in capsys.readouterr().out


@pytest.mark.parametrize(("quota", "jobs"), [("max", 8), ("300000", 3), ("20000", 1)])
def test_jobs_keep_to_a_containers_quota(monkeypatch, tmp_path, quota, jobs):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr("opdock.host._CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    info = replace(installed().resolve("reference"), free_memory=1 << 40)
    assert checker._jobs(info, Settings("quick", 0, jobs=None)) == jobs
