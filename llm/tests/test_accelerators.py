"""A model on a device that runs only some ops, beside `cpu`."""

import dataclasses
import re

import numpy as np
import pytest

from opdock import FallbackWarning, InputError, dtypes, open_device
from opdock.backend import Declined, Packing
from opdock.simulated import Capped, Wrapper
from opdock_llm import Model
from opdock_llm.model import PlannedModel
from opdock_llm.planning.report import describe_memory
from opdock_testing.cases import FAMILIES, gguf_of
from opdock_testing.running import TOKENS, whole

pytestmark = [
    pytest.mark.usefixtures("needs_cpu"),
    pytest.mark.filterwarnings("ignore::opdock.FallbackWarning"),
]


class Accelerator(Wrapper):
    suffix = "+accelerator"

    def __init__(self, inner=None, ops=("matmul",), sizes=()):
        super().__init__(inner or open_device("cpu", threads=1))
        self.ops, self.sizes, self.purposes, self.ran = ops, sizes, set(), set()

    @property
    def info(self):
        return dataclasses.replace(super().info, accelerator=True, batch_sizes=self.sizes)

    def supports(self, step):
        if step.op.name not in self.ops:
            return Declined("it has no such unit")
        if self.sizes and step.inputs[0].shape[0] not in self.sizes:
            return Declined("it has no such shape")
        return super().supports(step)

    def allocate(self, size, purpose):
        self.purposes.add(purpose)
        return super().allocate(size, purpose)

    def compile(self, steps):
        self.ran |= {step.op.name for step in steps}
        return super().compile(steps)


def assert_state_stays_on_cpu(model, accelerator):
    plan = model.planned.plan
    at = plan.devices.index(accelerator)
    assert "state" not in accelerator.purposes
    assert not any(plan.model.budget.rooms.devices[at].page_bytes.values())
    # A segment of state is far larger than all that a decode step may copy.
    decode = plan.model.schedule(1)
    segment = min(
        x.segment(name, 0).nbytes for x in plan.model.graphs.cache.pools for name in x.rows
    )
    assert decode.memory[at]["scratch"] < segment
    assert not [note for note in decode.notes if note.kind == "decomposed"]


@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
@pytest.mark.parametrize(
    ("named", "options", "sizes"),
    [([], {}, ()), (["cpu"], {}, (1, 16)), ([], {"gpu_layers": 1}, (8,))],
    ids=["alone", "beside cpu", "one layer"],
)
def test_it_gets_the_matmuls_and_cpu_keeps_the_state(write_gguf, family, named, options, sizes):
    path = gguf_of(write_gguf, FAMILIES[family])
    with (
        Accelerator(sizes=sizes) as device,
        Model.load(path, [device, *named], kv_type="f32", threads=1, **options) as model,
    ):
        np.testing.assert_array_equal(model.logits(TOKENS), whole(path))
        assert device.ran == {"matmul"}
        assert options or model.planned.plan.shares == {0: 1}
        assert_state_stays_on_cpu(model, device)
        reason = "is on cpu, as cpu+accelerator does not run scatter_rows or attention"
        assert reason in describe_memory(model.planned.plan)


def test_layers_that_it_has_no_room_for_go_to_cpu(tiny_llama):
    path = tiny_llama()
    device = Accelerator(Capped(open_device("cpu", threads=1), 320 << 10), sizes=(1, 8))
    with pytest.warns(UserWarning, match="only 1 of 2 layers fit"):
        model = Model.load(path, device, kv_type="f32", threads=1)
    with device, model:
        np.testing.assert_array_equal(model.logits(TOKENS), whole(path))
        assert_state_stays_on_cpu(model, device)
        assert (model.engine.context_length, model.planned.plan.model.chunk) == (2048, 8)


def test_one_that_runs_attention_keeps_the_cache_but_not_the_recurrent_state(write_gguf):
    path = gguf_of(write_gguf, FAMILIES["qwen35"])
    with (
        Accelerator(ops=("matmul", "attention", "scatter_rows", "gather_rows")) as device,
        Model.load(path, device, kv_type="f32", threads=1) as model,
    ):
        np.testing.assert_array_equal(model.logits(TOKENS), whole(path))
        assert "attention" in device.ran
        (moved,) = model.planned.plan.moved_state
        assert moved.startswith("The recurrent state")


def test_one_whose_attention_has_a_limit_keeps_the_cache_only_within_it(tiny_llama):
    class Short(Accelerator):
        def supports(self, step):
            is_long = step.op.name == "attention" and step.inputs[1].shape[1] > 8
            return Declined("the context is too long") if is_long else super().supports(step)

    for context, moved in (256, False), (2048, True):
        with (
            Short(ops=("matmul", "attention", "scatter_rows", "gather_rows")) as device,
            Model.load(tiny_llama(), device, context=context, threads=1) as model,
        ):
            assert bool(model.planned.plan.moved_state) == moved


def test_each_sizes_own_packing_of_the_weights_is_reserved(tiny_llama):
    class Repacking(Accelerator):
        def packing(self, step, weight):
            return Packing(f"for {step.inputs[0].shape[0]} rows", weight.end - weight.offset)

    def reserved(*sizes):
        with Repacking(sizes=sizes) as device, PlannedModel(tiny_llama(), device) as planned:
            return planned.plan.model.budget.rooms.devices[0].reserved["weights"]

    assert reserved(1, 8, 32) >= 3 * reserved(8)


def test_any_device_that_declines_a_type_of_cache_leaves_it_to_the_next(write_gguf):
    class NoBlocks(Wrapper):
        suffix = "+plain"

        def supports(self, step):
            return Declined("no blocks") if dtypes.q8_0 in step.types else super().supports(step)

    path = gguf_of(write_gguf, FAMILIES["llama"] | {"head_dim": 32})
    with (
        NoBlocks(open_device("cpu", threads=1)) as device,
        pytest.warns(FallbackWarning, match="The KV cache of the layers on cpu.plain is on cpu"),
        Model.load(path, device, kv_type="q8_0") as model,
    ):
        assert model.planned.plan.model.schedule(1).memory[0]["state"] == 0


def test_a_split_by_tensor_is_refused(tiny_llama):
    with (
        Accelerator() as first,
        Accelerator() as second,
        pytest.raises(InputError, match=r"does not run scatter_rows or attention.*split by layer"),
    ):
        Model.load(tiny_llama(), [first, second], split_mode="tensor")


@pytest.mark.slow
def test_a_real_model_takes_few_copies(smollm):
    with Accelerator() as device, Model.load(smollm, device, threads=1) as model:
        assert_state_stays_on_cpu(model, device)
        explained = model.planned.plan.model.schedule(1).explain()
    # Each of 30 layers sends four inputs, and gets back the results of seven matmuls.
    assert int(re.search(r"copies between devices: (\d+)", explained)[1]) <= 30 * 11 + 1
