"""`--cpu-moe`, `--n-cpu-moe`, `--n-cpu-ffn` and `-ot`: weights that leave their layer's device."""

import collections
import dataclasses
import re

import numpy as np
import pytest

from opdock import InputError, OutOfMemoryError
from opdock_llm import Drafting, Model
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.planning.report import describe_memory
from opdock_testing.cases import FAMILIES, folder_of, gguf_of
from opdock_testing.running import TOKENS, TOLERANCE, distance, whole

from .test_devices import Metered, placed

pytestmark = pytest.mark.usefixtures("needs_cpu")

GPU = "cpu+lazy"
MOE = FAMILIES["qwen3moe"]


class Gpu(Metered):
    """A simulated GPU that counts the ops that it runs."""

    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    @property
    def info(self):
        return dataclasses.replace(super().info, name="card:0", kind="gpu")

    def launch(self, program, steps):
        self.ops.update(step.op.name for step in steps)
        return super().launch(program, steps)


@pytest.fixture
def gpu():
    with Gpu() as device:
        yield device


@pytest.fixture(scope="module")
def moe(write_gguf):
    return gguf_of(write_gguf, MOE)


@pytest.fixture(scope="module")
def heavy(write_gguf):
    """Two layers, each with 9 MiB of experts."""
    return gguf_of(write_gguf, MOE | {"moe_intermediate_size": 2048, "hidden_size": 64})


def moved(path, **flags):
    """The device of each tensor that the flags place."""
    with ModelFlags(model=str(path), **{"device": GPU, "thread_count": 1} | flags).plan() as x:
        return {weight.name: each.device for each in x.plan.overridden for weight in each.weights}


@pytest.mark.parametrize("family", ["qwen3moe", "gemma4moe", "qwen35moe"])
def test_experts_compute_on_the_cpu_and_the_rest_on_the_gpu(tmp_path, gpu, family):
    path = folder_of(tmp_path, FAMILIES[family])
    with Model.load(path, gpu, kv_type="f32", threads=1, cpu_moe=True) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), whole(path))
        on_gpu, on_cpu, _ = (
            room.reserved for room in model.planned.plan.model.budget.rooms.devices
        )
        (experts,) = model.planned.plan.overridden
    assert gpu.ops["attention"] > 0 < gpu.ops["top_k"]
    assert gpu.ops["matmul_experts"] == 0
    assert gpu.most["weight"] == pytest.approx(on_gpu["weights"], abs=256)  # Plans have constants.
    assert gpu.most["scratch"] <= on_gpu["scratch"]
    assert on_cpu["weights"] >= sum(weight.nbytes for weight in experts.weights) > 0


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_a_layers_experts_are_one_visit_to_the_cpu(moe, mode):
    got = whole(moe, [GPU, GPU], split_mode=mode, cpu_moe=True)
    assert distance(got, whole(moe)) < TOLERANCE
    with placed(moe, [GPU, GPU], split_mode=mode, cpu_moe=True) as runner:
        first, second, cpu = re.split(r"\n(?=cpu)", runner.plan.schedule(1).explain())[:3]
    assert "matmul_experts" not in first + second
    assert "attention" not in cpu
    assert f"; {MOE['num_hidden_layers']} programs" in cpu


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.parametrize(
    "overrides", [{"exps": "cpu"}, {"attn_k|ssm|ffn_down|embd": "cpu"}, {"": "cpu+linked"}]
)
def test_any_tensors_may_move_under_either_split(write_gguf, mode, overrides):
    path = gguf_of(write_gguf, FAMILIES["qwen35moe"])
    got = whole(path, [GPU, "cpu+linked"], split_mode=mode, override_tensor=overrides)
    assert distance(got, whole(path)) < TOLERANCE


def test_a_model_that_fits_only_without_its_experts_keeps_every_layer_on_the_gpu(heavy):
    flags = {"model": str(heavy), "device": "cpu+capped=12", "context": 64, "thread_count": 1}
    with pytest.raises(OutOfMemoryError, match=r"; --cpu-moe would fit$"):
        ModelFlags(**flags, gpu_layers="all").plan()
    with Model(ModelFlags(**flags, cpu_moe_layers=1).plan()) as model:
        assert model.planned.plan.shares == {0: 1}
        report = describe_memory(model.planned.plan)
        assert np.isfinite(model.logits(TOKENS)).all()
    assert "Placed on cpu by --n-cpu-moe 1: 3 tensors, 9.0 MiB" in report
    assert re.search(r"Memory on cpu: .*\n  weights: 9\.0 MiB", report)


def test_the_flags_pick_llama_cpps_tensors(moe, tiny_llama):
    first = {f"blk.0.ffn_{name}_exps.weight": 1 for name in ("gate", "up", "down")}
    assert moved(moe, cpu_moe_layers=1) == first
    assert moved(moe, override_tensor=[r"blk\.0{1,2}\..*(up|gate)_exps=CPU,0.*down_e=CPU"]) == first
    assert moved(moe, cpu_moe=True, override_tensor=[f"blk.1={GPU}"]).items() >= {
        *first.items(),
        ("blk.1.ffn_up_exps.weight", 0),
    }
    dense = {name.replace("_exps", ""): 1 for name in first}
    assert moved(tiny_llama(), cpu_ffn_layers=1) == dense


def test_with_no_layers_on_the_gpu_it_holds_only_what_is_named(moe, gpu):
    got = whole(moe, gpu, gpu_layers=0, override_tensor={"exps": gpu.info.name})
    np.testing.assert_array_equal(got, whole(moe))
    assert gpu.ops["matmul_experts"] > 0 == gpu.ops["attention"]


def test_a_draft_model_stays_on_the_gpu(moe, gpu):
    with Model.load(moe, gpu, threads=1, cpu_moe=True, drafting=Drafting(model=moe)) as model:
        assert len(list(model.engine.submit(TOKENS, max_tokens=8))) == 8
    assert gpu.ops["matmul_experts"] > 0


def test_an_override_with_no_effect_is_mentioned(tiny_llama, moe, capsys):
    with pytest.warns(UserWarning, match="--cpu-moe has no effect"):
        moved(tiny_llama(), cpu_moe=True)
    moved(moe, device="cpu", cpu_moe=True)
    assert "--cpu-moe: no effect, as every layer is on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exps", "takes REGEX=DEVICE"),
        ("exps=CPU,attn", "takes REGEX=DEVICE"),
        ("(exps=CPU", "is no regular expression"),
        ("exps=CUDA1", r"exps=cuda:1 names a device that the model is not on; it has cpu\+lazy"),
    ],
)
def test_a_bad_override_is_refused(moe, text, message):
    with pytest.raises(InputError, match=message):
        moved(moe, override_tensor=[text])
