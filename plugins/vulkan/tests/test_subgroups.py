"""A device with no subgroup arithmetic, and the size of the subgroups on one that has it."""

import re
import shutil
import subprocess
from importlib import resources

import numpy as np
import pytest

from opdock import Graph, Scheduler, ops
from opdock_vulkan.spirv import shader, without_subgroups

BASIC = "GroupNonUniform"  # Vulkan 1.1 gives it to every device.


@pytest.fixture
def subgroup_capabilities(lacking):
    """Those of a valid module, by SPIRV-Tools."""
    if not shutil.which("spirv-dis"):
        lacking("there is no spirv-dis")

    def read(code):
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, check=True)
        text = subprocess.check_output(["spirv-dis", "--raw-id", "-"], input=code).decode()
        return set(re.findall(r"OpCapability ((?:Group|Subgroup)\w*)", text))

    return read


def test_every_shader_can_do_without_subgroups(subgroup_capabilities):
    paths = (resources.files("opdock_vulkan") / "spirv").iterdir()
    for source in (shader(path.name.removesuffix(".spv")) for path in paths):
        if (code := without_subgroups(source.code)) != source.code:
            assert "SUBGROUP_SIZE" in source.constants
            assert subgroup_capabilities(code) <= {BASIC}


@pytest.mark.parametrize("without", ["subgroups", ""])
def test_what_is_loaded(open_vulkan, subgroup_capabilities, monkeypatch, without):
    from opdock_vulkan.api import ffi, vk

    loaded, create = [], vk.vkCreateShaderModule

    def note(device, wishes, allocator):
        loaded.append(ffi.buffer(wishes.pCode, wishes.codeSize)[:])
        return create(device, wishes, allocator)

    monkeypatch.setattr(vk, "vkCreateShaderModule", note)
    graph, x = Graph(), np.random.default_rng(0).normal(size=(3, 700))
    graph.output("y", ops.softmax(graph.constant(x)))
    with Scheduler(device := open_vulkan(without)) as scheduler:
        y = scheduler.compile(graph).run()["y"]
        assert ("subgroups" in device.info.driver) == (not without)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    (code,) = loaded
    assert (subgroup_capabilities(code) == {BASIC}) == bool(without)


@pytest.mark.parametrize(
    ("vendor", "usual", "least", "arithmetic", "expected"),
    [
        (0x1002, 64, 32, True, 32),
        (0x1002, 64, 64, True, 64),
        (0x8086, 32, 8, True, 16),
        (0x14E4, 16, 16, False, 1),
    ],
)
def test_the_size_that_is_asked_for(needs_vulkan, vendor, usual, least, arithmetic, expected):
    from opdock_vulkan.api import vk
    from opdock_vulkan.features import Features
    from opdock_vulkan.hardware import usable

    features = Features(usable()[0].handle)
    features.properties.vendorID, features.properties11.subgroupSize = vendor, usual
    features._sizes.minSubgroupSize, features._sizes.maxSubgroupSize = least, usual
    if not arithmetic:
        features.properties11.subgroupSupportedOperations &= ~vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    assert not list(features.missing())
    assert features.subgroup_size() == expected
