"""The check before a model's first use must reach every pipeline that the model's plans build."""

import re

import numpy as np
import pytest

from opdock.backend import Finished, Program
from opdock.simulated import Wrapper
from opdock_conformance.workloads.rehearsal import Stage, rehearsals
from opdock_llm import Model
from opdock_llm.planning.workloads import workloads
from opdock_testing import generated


class Idle(Program):
    def run(self):
        return Finished()


class Planned(Wrapper):
    """Notes the pipelines that each program would build, and runs nothing."""

    def __init__(self, inner):
        super().__init__(inner)
        self.kernels = set()

    def compile(self, steps):
        from opdock_vulkan import planning

        for unit in planning.units(steps, self.inner._abilities):
            self.kernels |= {x.kernel for x in unit.dispatches}
        return Idle()


@pytest.fixture
def path(tmp_path):
    weights = generated.weights(generated.SMALL, "Q4_0", pure=True)
    generated.write(tmp_path / "model.gguf", generated.SMALL, weights)
    return tmp_path / "model.gguf"


def samples_of(model, device):
    (workload,) = workloads(model.planned.parts, model.planned.plan)
    return workload.samples(device).values()


def test_the_samples_reach_every_pipeline_of_a_busy_engine(open_vulkan, path, monkeypatch):
    device, rng = Planned(open_vulkan()), np.random.default_rng(0)
    with Model.load(path, device, chunk=128) as model:
        samples = samples_of(model, device)
        lengths = 1, 2, 3, 7, 20, 50, 300, 1500, 5, 90
        requests = [
            model.engine.submit(
                rng.integers(512, size=n).tolist(), max_tokens=3 + at, sampler=lambda logits: 0
            )
            for at, n in enumerate(lengths)
        ]
        assert all([*request] for request in requests)
    used, device.kernels = device.kernels, set()
    monkeypatch.setattr(
        "opdock_conformance.workloads.rehearsal._flavours", lambda steps: ["normal"]
    )
    monkeypatch.setattr("opdock_conformance.workloads.rehearsal.judge_step", lambda *_, **__: 0)
    stage = Stage(device)
    for rehearsal in rehearsals(samples):
        rehearsal.check(stage)
    assert len(used) > 12
    assert used <= device.kernels


def test_the_kernels_pass_on_the_samples(open_vulkan, path):
    device = open_vulkan()
    with Model.load(path, device, chunk=16, parallel=2) as model:
        samples = samples_of(model, device)
    stage = Stage(device)
    assert all(x.check(stage).route == "native" for x in rehearsals(samples))


def test_a_verdict_can_tell_which_card_it_is_about(open_vulkan):
    assert re.fullmatch("(?!0{8})[0-9a-f]{8}", open_vulkan().info.hardware_id)
