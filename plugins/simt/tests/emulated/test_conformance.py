"""The conformance suite, through each plugin's host code and the unchanged kernels."""

import json
from pathlib import Path

import pytest

from opdock_simt.runtime import StepDownWarning

EVERY_OP = Path(__file__).parents[3] / "every_op.py"
FULL = {"cuda": "cuda13 sm_90", "hip": "rocm7 gfx90a --integrated"}
PARTS = ["ops graphs protocol models", "limits", "claims"]
# The other kind of memory, for the layer that replays G2's fault.
OTHER = {"cuda": "cuda12 sm_87 --integrated", "hip": "rocm7 gfx90a"}


def test_every_op(emulate):
    done = emulate(FULL["cuda"], EVERY_OP, "cuda")
    assert done.returncode == 0, done.stderr
    assert StepDownWarning.MARK not in done.stderr
    assert "stand-in driver" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "machine", "layers"),
    [
        *((device, machine, layers) for device, machine in FULL.items() for layers in PARTS),
        *((device, machine, "models") for device, machine in OTHER.items()),
    ],
)
def test_the_quick_suite_passes(emulate, tmp_path, device, machine, layers):
    options = [word for layer in layers.split() for word in ("--layer", layer)]
    options += ["--profile", "quick", "--seed", 0, "--timeout", 120, "--json", "report.json"]
    done = emulate(machine, "-m", "opdock", "conform", device, *options)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    assert StepDownWarning.MARK not in done.stderr
    assert "stand-in driver" not in done.stderr
    (report,) = json.loads((tmp_path / "report.json").read_text())["devices"]
    statuses = {subject["name"]: subject["status"] for subject in report["subjects"]}
    assert "passed" in statuses.values()
    if layers == "claims":
        assert statuses["copy between devices"] == statuses["all-reduce"] == "passed"
