from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
from plugins.opencl.tests.fused_samples import QUICK, SLOW, Sample, check

from opdock import Scheduler, open_device


@pytest.fixture
def device(opencl):
    with open_device("opencl") as device:
        # Rows of a norm are then shared among blocks, as on a GPU.
        device.runtime.limits = replace(device.runtime.limits, processors=22)
        yield device


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_a_fusion_takes_few_launches_and_keeps_the_results(device, name):
    check(device, (QUICK | SLOW)[name])


def test_steps_that_run_as_one_have_one_timing(device):
    sample = Sample()
    QUICK["projections"](sample)
    spy = mock.patch.object(device, "compile", wraps=device.compile)
    with spy as compiled, Scheduler(device) as scheduler:
        plan = scheduler.compile(sample.graph)
        plan.run(sample.inputs)
        with closing(device.compile_timed(*compiled.call_args.args)) as program:
            program.run().wait()
            assert [x.steps for x in program.timings()] == [(0, 1), (2, 3, 4, 5, 6)]
