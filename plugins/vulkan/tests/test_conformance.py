"""The suite on the first device, and parts of it on the paths that this does not take."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("needs_vulkan")

EVERY_OP = Path(__file__).parents[2] / "every_op.py"
NEWER = "OPDOCK_TEST_NEWER_LAVAPIPE"
"""The prefix of conda-forge's lavapipe and validation layer, which have cooperative matrices."""


@pytest.fixture(autouse=True)
def _newer_validation_layer(monkeypatch):
    """Debian 12's leaks 3.8 KiB for each program, which the suite finds."""
    if prefix := os.environ.get(NEWER):
        monkeypatch.setenv("VK_LAYER_PATH", f"{prefix}/share/vulkan/explicit_layer.d")
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{prefix}/lib")


def test_every_op():
    done = subprocess.run([sys.executable, EVERY_OP, "vulkan"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_conformance(opdock_conform):
    opdock_conform("vulkan")


@pytest.fixture
def conform(opdock, tmp_path):
    def run(*arguments, **environment):
        options = "--profile", "quick", "--seed", 0, "--json", "report.json"
        result = opdock("conform", "vulkan", *options, *arguments, **environment)
        assert result.returncode == 0, result.stdout + result.stderr
        (report,) = json.loads((tmp_path / "report.json").read_text())["devices"]
        return report

    return run


@pytest.mark.slow
def test_staging(conform):
    report = conform(
        "--layer", "protocol", "--layer", "ops", "--op", "binary", OPDOCK_VULKAN_WITHOUT="mapping"
    )
    assert "mapping" not in report["device"]["driver"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 16])
def test_other_subgroup_sizes(conform, needs_vulkan, size):
    if "llvmpipe" not in needs_vulkan.description:
        pytest.skip("only lavapipe's subgroups can be set")
    ops = "--op", "reduce", "--op", "softmax", "--op", "layer_norm"
    report = conform("--layer", "ops", *ops, LP_NATIVE_VECTOR_WIDTH=str(32 * size))
    assert f"subgroups of {size}" in report["device"]["driver"].split(", ")


@pytest.mark.slow
def test_cooperative_matrices(opdock, conform, lacking):
    if not (prefix := os.environ.get(NEWER)):
        lacking(f"{NEWER} is not set")
    report = conform(
        *("--layer", "ops", "--op", "matmul"),
        VK_ICD_FILENAMES=f"{prefix}/share/vulkan/icd.d/lvp_icd.x86_64.json",
    )
    assert "f16" in report["precisions"]


@pytest.mark.slow
def test_without_subgroups(conform):
    ops = "--op", "reduce", "--op", "layer_norm", "--op", "matmul", "--op", "attention"
    report = conform("--layer", "ops", *ops, OPDOCK_VULKAN_WITHOUT="subgroups")
    assert "subgroups" not in report["device"]["driver"]


@pytest.mark.slow
def test_the_kernels_own_tests_on_cooperative_matrices(lacking):
    if not (prefix := os.environ.get(NEWER)):
        lacking(f"{NEWER} is not set")
    files = (Path(__file__).with_name(f"test_{x}.py") for x in ("attention", "tiles", "long_axes"))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-k", "on_matrices or tile", *files],
        env=os.environ | {"VK_ICD_FILENAMES": f"{prefix}/share/vulkan/icd.d/lvp_icd.x86_64.json"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
