"""The quick suite on the first device, and parts of it on the paths that this would not take."""

import json
import os

import pytest

pytestmark = pytest.mark.usefixtures("needs_vulkan")

NEWER = "OPDOCK_TEST_NEWER_LAVAPIPE"
"""The prefix of conda-forge's lavapipe and validation layer, which have cooperative matrices."""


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


def test_staging(conform):
    report = conform(
        "--layer", "protocol", "--layer", "ops", "--op", "binary", OPDOCK_VULKAN_WITHOUT="mapping"
    )
    assert "mapping" not in report["device"]["driver"]


@pytest.mark.parametrize("size", [4, 16])
def test_other_subgroup_sizes(conform, needs_vulkan, size):
    if "llvmpipe" not in needs_vulkan.description:
        pytest.skip("only lavapipe's subgroups can be set")
    ops = "--op", "reduce", "--op", "softmax", "--op", "layer_norm"
    report = conform("--layer", "ops", *ops, LP_NATIVE_VECTOR_WIDTH=str(32 * size))
    assert f"subgroups of {size}" in report["device"]["driver"].split(", ")


def test_cooperative_matrices(opdock, conform, lacking):
    if not (prefix := os.environ.get(NEWER)):
        lacking(f"{NEWER} is not set")
    report = conform(
        *("--layer", "ops", "--op", "matmul"),
        VK_ICD_FILENAMES=f"{prefix}/share/vulkan/icd.d/lvp_icd.x86_64.json",
        VK_LAYER_PATH=f"{prefix}/share/vulkan/explicit_layer.d",
        LD_LIBRARY_PATH=f"{prefix}/lib",
    )
    assert "f16" in report["precisions"]
