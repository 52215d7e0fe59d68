"""`opdock conform` and `opdock replay`, on the template with faults planted in it."""

import json
import re
import shlex
from collections import Counter
from xml.etree import ElementTree

import pytest

from opdock import installed
from opdock_conformance.checker import record
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Failure, Report, Result, Settings

WRONG_TAIL = """
UNARY["abs"] = lambda x: np.where(np.arange(x.shape[-1]) < 8, abs(x), 99)
"""
BRIEF_SHRINK = """
import opdock_conformance.runner
opdock_conformance.runner._SHRINK_SECONDS = 3
"""
"""Each step of a shrink starts a new process if it loses the device, until the time is up."""
UNARY = "conform", "demo", "--profile", "quick", "--seed", 1, "--op", "unary", "--layer", "ops"


def command(label, output):
    return shlex.split(re.search(f"{label}: opdock (.*)", output)[1])


def verdict(opdock):
    backends = json.loads(opdock("devices", "--json").stdout)["backends"]
    return next(x for x in backends if x["backend"] == "demo")["devices"][0]["verdict"]


def test_a_pass_shows_progress_and_a_table_and_leaves_no_files(opdock, tmp_path):
    result = opdock("conform", "reference", "--profile", "quick", "--op", "softmax", "--op", "rope")
    assert result.returncode == 0
    assert "%] reference: rope" in result.stderr
    assert re.search(r"rope +\d+ +f32 +0.00 +ok", result.stdout)
    assert "reference passed (a partial run)" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_failure_is_shrunk_saved_and_replayed(opdock, demo):
    demo(WRONG_TAIL)
    result = opdock(*UNARY)
    assert result.returncode == 1
    assert "out[8] is 99" in result.stdout
    assert "x: f32[9]\n" in result.stdout
    replay = command("To replay it", result.stdout)
    assert (
        command("To replay it", opdock(*command("To search again", result.stdout)).stdout) == replay
    )
    for flags in [], ["--no-isolation"]:
        again = opdock(*replay, *flags)
        assert (again.returncode, "FAILED: out[8] is 99" in again.stdout) == (1, True)
    assert opdock(*replay, "--device", "reference").returncode == 0
    demo()
    assert opdock(*replay).returncode == 0


@pytest.mark.slow
def test_an_ops_later_failures_are_brief_and_fail_fast_stops_at_the_first(opdock, demo):
    demo(WRONG_TAIL + 'UNARY["neg"] = np.abs')
    result = opdock(*UNARY)
    assert "ops/unary neg failed\n" in result.stderr
    assert [result.stdout.count(x) for x in ("FAIL ops/", "To replay", "shrunk case")] == [2, 2, 1]
    result = opdock(*UNARY, "-x")
    assert (result.returncode, "Subjects: 1 failed." in result.stdout) == (1, True)


@pytest.mark.parametrize(
    "method", ["NumpyDevice.allocate", "NumpyDevice.compile", "CallList.run", "NumpyBuffer.read"]
)
@pytest.mark.slow
def test_a_method_that_gives_nothing_is_named(opdock, demo, method):
    demo(f"{method} = lambda *_: None")
    assert f"`{method.partition('.')[2]}` gave None, not a " in opdock(*UNARY, "-x").stdout


@pytest.mark.slow
def test_a_partial_run_leaves_a_failed_verdict(opdock, demo):
    demo(f"import os\nif 'FAULT' in os.environ: {WRONG_TAIL.strip()}")
    assert verdict(opdock) is None
    opdock(*UNARY, FAULT="1")
    partial = opdock(*UNARY)
    assert partial.returncode == 0
    assert "stands until all of `opdock conform demo --profile quick` passes" in partial.stdout
    assert verdict(opdock)["status"] == "failed"


def test_only_a_whole_run_that_is_as_deep_undoes_a_failed_verdict():
    info = installed().resolve("reference")

    def after(profile, failure=None):
        results = [Result(x, Counter(native=1), failure=failure) for x in SUBJECTS]
        record("reference", Report(info, Settings(profile, 0), results, 0))
        return installed().verdict(info).status

    assert after("standard", Failure("wrong")) == after("quick") == "failed"
    assert after("standard") == "passed"


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("__import__('ctypes').string_at(0)", "crashed with SIGSEGV"),
        pytest.param(
            "__import__('os')._exit(3)", "crashed with exit status 3", marks=pytest.mark.slow
        ),
        ("__import__('time').sleep(1e6)", "hung: no answer in 2 s"),
        pytest.param("lose()", "DeviceLostError", marks=pytest.mark.slow),
        pytest.param(
            "UNARY.clear() or BINARY.clear() or 1 / 0", "ZeroDivisionError", marks=pytest.mark.slow
        ),
        pytest.param(
            "os.abort() if os.fork() else time.sleep(1e3)",
            "crashed with SIGABRT",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_run_outlives_its_device(opdock, demo, tmp_path, fault, symptom):
    demo(f"""{BRIEF_SHRINK}
import os, time
def lose():
    UNARY.clear()
    raise __import__("opdock").DeviceLostError("gone")
UNARY["abs"] = lambda x: {fault}
""")
    result = opdock(*UNARY, "--timeout", 2, "--json", "report.json")
    (run,) = json.loads((tmp_path / "report.json").read_text())["devices"]
    failed = {x["name"] for x in run["subjects"] if x["status"] != "passed"}
    # A case of `relu` may run `abs` just before it, as a decoy.
    assert (result.returncode, failed - {"unary relu"}) == (1, {"unary abs"})
    assert symptom in result.stdout
    assert symptom in opdock(*command("To replay it", result.stdout), "--timeout", 2).stdout


@pytest.mark.parametrize("method", ["NumpyBackend.open", "CallList.run"])
@pytest.mark.slow
def test_a_device_that_always_crashes_fails(opdock, demo, method):
    demo(f"{BRIEF_SHRINK}{method} = lambda *_: __import__('os').abort()")
    result = opdock("conform", "demo", "--profile", "quick")
    assert (result.returncode, "SIGABRT" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("fault", "flags", "symptom"),
    [
        (
            "NumpyBackend.devices = lambda self: [NumpyDevice().info]\n"  # It closes none.
            "NumpyDevice.close = lambda self: os.abort()",
            ["--layer", "protocol"],
            "FAIL protocol/close",
        ),
        ("host_memory = lambda: (1 << 30, 0)", ["--op", "unary"], "almost no case that can run"),
    ],
)
@pytest.mark.slow
def test_a_fault_outside_any_kernel_fails(opdock, demo, fault, flags, symptom):
    demo(f"import os\n{fault}")
    result = opdock("conform", "demo", "--profile", "quick", *flags)
    assert (result.returncode, symptom in result.stdout) == (1, True)


def test_a_gpu_that_fails_its_first_check_is_passed_over(opdock, demo, tmp_path):
    as_gpu = """
import dataclasses
plain = NumpyDevice.info.fget
NumpyDevice.info = property(lambda self: dataclasses.replace(plain(self), kind="gpu"))
"""
    demo(WRONG_TAIL + as_gpu)
    result = opdock("bench", "--ops", "--prompt", 0, "--runs", 1, "--quant", "q4_0", "--json")
    assert "checking demo before its first use" in result.stderr
    assert "passing over demo" in result.stderr
    assert json.loads(result.stdout)["device"] != "demo"


def test_reports_say_what_failed_and_keep_text_as_text(opdock, demo, tmp_path):
    demo(
        WRONG_TAIL
        + r"""
def neg(x):
    raise ValueError("<script>\x00&")
UNARY["neg"] = neg
"""
    )
    opdock(*UNARY, "reference", "--json", "a/r.json", "--junit", "r.xml", "--html", "r.html")
    report = json.loads((tmp_path / "a/r.json").read_text())
    assert (report["format"], report["version"], report["seed"]) == ("opdock-report", 1, 1)
    assert [run["status"] for run in report["devices"]] == ["failed", "passed"]
    assert [run["ops"][0]["state"] for run in report["devices"]] == ["failed", "native"]
    pictures = report["devices"][0]["subjects"][1]["failure"]["pictures"]
    assert pictures["shrunk"]["rows"] == ["........x"]
    suite = ElementTree.parse(tmp_path / "r.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures")) == ("13", "2")
    assert "<script>" in suite.find("testcase/failure").get("message")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert 'd="M8 0H9v1H8z"' in page
    assert not re.search(r"<script|src=|https?:", page)


@pytest.mark.parametrize(
    "encoding",
    ["utf-16", *(pytest.param(x, marks=pytest.mark.slow) for x in ("utf-8", "utf-8-sig"))],
)
def test_a_waived_run_is_not_a_clean_pass(opdock, demo, tmp_path, encoding):
    demo(WRONG_TAIL)
    entry = '[[waiver]]\r\nsubject = "{}"\r\nreason = "driver 1.2 is wrong"\r\n'
    text = "version = 1\r\n" + entry.format("*/unary abs") + entry.format("ops/unary exp")
    (tmp_path / "w.toml").write_bytes(text.encode(encoding))
    result = opdock(*UNARY, "--waivers", "w.toml", "--json", "r.json", "--junit", "r.xml")
    assert result.returncode == 0
    assert "is not clean" in result.stdout
    assert "'ops/unary exp' was not needed" in result.stdout
    assert json.loads((tmp_path / "r.json").read_text())["devices"][0]["status"] == "waived"
    assert 'message="waived: driver 1.2 is wrong"' in (tmp_path / "r.xml").read_text()


@pytest.mark.parametrize(
    ("wrong", "returncode"),
    [
        ("(abs(values) > 100), np.inf", 0),
        ("(abs(values) > 0.5), np.inf", 1),
        ("(abs(values) > 100), np.uint32(0x7FC17FC1).view(np.float32)", 1),
        ("(abs(values) > 100), 100", 1),
    ],
    ids=["an overflow", "on ordinary operands too", "unwritten", "a finite wrong value"],
)
@pytest.mark.slow
def test_a_waiver_of_overflows_hides_no_other_fault(opdock, demo, tmp_path, wrong, returncode):
    demo(f"""
def rank_wrongly(x, values, indices, k):
    top_k(x, values, indices, k)
    values[...] = np.where(np.isfinite(values) & {wrong}, values)
KERNELS["top_k"] = rank_wrongly
""")
    entry = 'subject = "*/top_k", overflow_above = 100, reason = "its values are narrow"'
    (tmp_path / "w.toml").write_text(f"version = 2\nwaiver = [{{{entry}}}]")
    flags = "--profile", "quick", "--seed", 1, "--op", "top_k", "--layer", "ops", "-j", 1
    result = opdock("conform", "demo", *flags, "--waivers", "w.toml")
    assert result.returncode == returncode, result.stdout
    assert ("its failures are WAIVED" in result.stdout) == (returncode == 0)


def test_a_waiver_covers_only_its_device(opdock, demo, tmp_path):
    demo(WRONG_TAIL)
    (tmp_path / "w").write_text('version = 1\nwaiver = [{subject="*", reason="r", device="cpu"}]')
    assert opdock(*UNARY, "--waivers", "w").returncode == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reference", "tpu"], "unknown device 'tpu'"),
        (["--op", "conv"], "unknown op 'conv'"),
        (["--op", "rope", "--layer", "graphs"], "leave out --op"),
        (["--json", "."], "is a folder"),
        (["--json", "x", "--html", "x"], "a file of its own"),
        (["--waivers", "absent"], "cannot read absent"),
        (["cpu", "--self-test"], "takes only"),
    ],
)
def test_bad_usage_is_refused(refused, arguments, cause):
    assert cause in refused("conform", *arguments)
