from dataclasses import replace

import pytest
from plugins.opencl.tests.fused_samples import QUICK, SLOW, check

from opdock import open_device


@pytest.fixture
def device(opencl):
    with open_device("opencl") as device:
        # Rows of a norm are then shared among blocks, as on a GPU.
        device.runtime.limits = replace(device.runtime.limits, processors=22)
        yield device


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_a_fusion_takes_few_launches_and_keeps_the_results(device, name):
    check(device, (QUICK | SLOW)[name])
