import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

GPU_CHECK = Path(__file__).resolve().parents[3] / "benchmarks" / "gpu_check"

STEPS_DOWN = """
import warnings
from opdock_simt.runtime import StepDownWarning

ExampleBackend = next(x for x in list(globals().values()) if getattr(x, "name", "") == "demo")
plain_open = ExampleBackend.open


def warn_and_open(*arguments):
    warnings.warn("the shortcut failed its check", StepDownWarning)
    return plain_open(*arguments)


ExampleBackend.open = warn_and_open
"""


@pytest.fixture
def gpu_check(tmp_path):
    """Gives the exit status, and the report or else the message."""

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, GPU_CHECK, *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
        )
        report = tmp_path / "gpu_check.md"
        return result.returncode, report.read_text() if report.exists() else result.stderr

    return run


@pytest.fixture
def stages(monkeypatch):
    monkeypatch.syspath_prepend(GPU_CHECK)
    return importlib.import_module("stages")


@pytest.mark.slow
def test_it_reports_each_figure(gpu_check, needs_cpu):
    status, report = gpu_check(
        "cpu", "--small", "--stage=bandwidth", "--stage=ops", "--stage=model"
    )
    assert status == 0, report
    assert report.startswith("# gpu_check of cpu: passed (a partial run)")
    for row in "copy", "matmul q4_k, one row", "attention f16, one token", "opdock q4_0":
        assert re.search(rf"^\| {row} \| \d", report, re.MULTILINE), report
    for row in "opdock q4_0 --depth=16", "opdock q4_0 --parallel=16", "q4_0", "f16":
        assert re.search(rf"^\| {row} \| \d", report, re.MULTILINE), report
    assert "The driver copies at" in report
    assert "matmul(f32[16, 128], q4_0[128, 128])" in report


def test_it_fails_on_a_step_down(gpu_check, demo):
    demo()
    assert gpu_check("demo", "--stage=fast-paths")[0] == 0
    demo(STEPS_DOWN)
    status, report = gpu_check("demo", "--stage=fast-paths")
    assert status == 1
    assert "FAILED (fast-paths)" in report
    assert "the shortcut failed its check" in report


def test_it_stops_a_stage_that_runs_out_of_time(gpu_check):
    status, report = gpu_check("reference", "--stage=conformance", "--seconds=0.5")
    assert status == 1
    assert "it was stopped after" in report


def test_a_stopped_process_leaves_its_last_words(stages, tmp_path):
    check = stages.Check("cpu", tmp_path, True, 4, None)
    with pytest.raises(stages.StageError, match=r"stopped after .*\nin matmul"):
        check.run("-S", "-c", "import time; print('in matmul'); time.sleep(60)")


def test_an_answer_that_is_not_json_fails_its_stage(stages, tmp_path):
    with pytest.raises(stages.StageError, match="not JSON\nnoise"):
        stages.Check("cpu", tmp_path, True, 60, None).ask("-S", "-c", "print('noise')")


@pytest.mark.parametrize("library", ["cuBLAS", "hipBLAS"])
def test_only_the_blas_may_not_be_absent(stages, library):
    verdicts = {"NCCL": "absent: there is no other GPU", library: "ok"}
    check = SimpleNamespace(device="cuda:0", ask=lambda *arguments: verdicts)
    assert f"- {library}: ok" in list(stages.fast_paths(check))
    verdicts[library] = "absent: it does not load"
    with pytest.raises(stages.StageError, match=f"{library}: absent"):
        list(stages.fast_paths(check))


@pytest.mark.parametrize(("at", "dtype"), [(0, "q4_0"), (1, "f16")])
@pytest.mark.parametrize(("token", "value"), [(0, 1.1), (-1, 1.1), (-1, np.nan)])
def test_one_wrong_token_fails_the_comparison(stages, at, dtype, token, value):
    ours, theirs = np.ones((2, 2, 20, 8))
    ours[at, token] = value
    with pytest.raises(stages.StageError, match=f"from cpu in {dtype}$"):
        list(stages.compare(ours, theirs, "cpu"))


def test_it_refuses_an_unknown_device(gpu_check):
    status, message = gpu_check("nothing:3")
    assert status == 2
    assert "unknown device 'nothing:3'" in message
