import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from benchmarks.gpu_check import model

GPU_CHECK = Path(__file__).resolve().parents[3] / "benchmarks" / "gpu_check"

# Added to the template plugin, these make a device that misbehaves when it is opened.
ON_OPENING = """
import os, time, warnings
from pathlib import Path
from opdock_simt.runtime import StepDownWarning

ExampleBackend = next(x for x in list(globals().values()) if getattr(x, "name", "") == "demo")
plain_open = ExampleBackend.open


def misbehave(*arguments):
    if not Path("opened").exists():
        Path("opened").touch()
        {}
    return plain_open(*arguments)


ExampleBackend.open = misbehave
"""


@pytest.fixture
def gpu_check(tmp_path):
    """Gives the exit status, the report or else the message, and the JSON's stages."""

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, GPU_CHECK, "--small", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
        )
        if not (report := tmp_path / "gpu_check.md").exists():
            return result.returncode, result.stderr, None
        document = json.loads(report.with_suffix(".json").read_text())
        assert document["version"] == 1
        return result.returncode, report.read_text("utf-8"), document["stages"]

    return run


@pytest.mark.slow
def test_it_reports_each_figure(gpu_check, needs_cpu):
    timed = "bandwidth matvec decode-attention prefill-matmul flash-attention model ops"
    status, report, stages = gpu_check("cpu", *(f"--stage={x}" for x in timed.split()))
    assert status == 0, report
    assert report.startswith("# gpu_check of cpu: passed (a partial run)")
    assert all(stages[name]["rows"] for name in timed.split())
    for row in "the driver", "rms_norm", "q4_k[256, 256]", "q8_0", "prefill", "decode":
        assert re.search(rf"^\| {re.escape(row)} \| \d", report, re.MULTILINE), report
    speeds = [row for row in stages["model"]["rows"] if "decode_tokens_per_s" in row]
    assert [(row["sequences"], row["of_bandwidth"] > 0) for row in speeds] == [
        (1, 1),
        (1, 1),
        (8, 1),
    ]


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("warnings.warn('the shortcut is wrong', StepDownWarning)", "failed", "shortcut is wrong"),
        pytest.param("os.abort()", "failed", "it exited with -6", marks=pytest.mark.slow),
        pytest.param("time.sleep(600)", "timed out", "in misbehave", marks=pytest.mark.slow),
    ],
)
def test_it_goes_on_after_a_stage_that_goes_wrong(gpu_check, demo, fault, status, words):
    demo(ON_OPENING.format(fault))
    code, report, stages = gpu_check(
        "demo", "--stage=fast-paths", "--stage=bandwidth", "--seconds=45"
    )
    assert code == 1
    assert [stage["status"] for stage in stages.values()] == [status, "passed"], report
    assert f"failed (fast-paths {status};" in report
    assert words in report


def test_it_stops_a_stage_that_runs_out_of_time(gpu_check):
    code, _, stages = gpu_check("reference", "--stage=conformance", "--seconds=0.01")
    assert (code, stages["conformance"]["status"]) == (1, "timed out")


@pytest.mark.parametrize(("token", "value"), [(0, 1.2), (-1, 1.2), (-1, np.nan)])
def test_one_wrong_token_fails_the_comparison(token, value):
    ours, theirs = np.ones((2, 20, 8))
    ours[token] = value
    assert [row["ok"] for row in model.compare(ours, theirs)] == [token != 0, token == 0]


def test_it_refuses_an_unknown_device(gpu_check):
    status, message, _ = gpu_check("nothing:3")
    assert status == 2
    assert "unknown device 'nothing:3'" in message


@pytest.mark.slow
def test_it_needs_no_plugin_but_the_one_that_it_checks():
    script = (
        "import sys; sys.modules['opdock_simt'] = None\n"
        "from gpu_check import bandwidth, checks, command, hot_kernels, model\n"
        "assert not list(checks.fast_paths(None))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=GPU_CHECK.parent, check=True)
