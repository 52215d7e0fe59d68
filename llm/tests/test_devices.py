"""One model over several devices."""

import collections
import contextlib
import dataclasses
import functools
import json

import gguf
import numpy as np
import pytest

from opdock import DeviceError, InputError, OutOfMemoryError, Registry, hookimpl, open_device
from opdock.backend import Backend
from opdock.simulated import Capped, Faulty, Lazy, Wrapper
from opdock_llm import Drafting, Model
from opdock_llm.commands.placement_flags import PlacementFlags
from opdock_llm.model import open_runner
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.placement import Placement
from opdock_llm.planning.sections import Sections
from opdock_testing.cases import FAMILIES, folder_of, gguf_of
from opdock_testing.conversion import fuse_qkv
from opdock_testing.running import TOKENS, TOLERANCE, distance, whole

from .test_architectures_shared import MODELS as SAMPLES

pytestmark = pytest.mark.usefixtures("needs_cpu")

MIB = 1 << 20
MODES = pytest.mark.parametrize("mode", ["layer", "tensor"])


class Metered(Lazy):
    """Counts its runs, and the bytes that it holds by purpose."""

    def __init__(self, inner=None):
        super().__init__(inner or open_device("cpu", threads=1))
        self.held, self.most, self.runs = collections.Counter(), collections.Counter(), 0

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        close = buffer.close
        buffer.close = lambda: (self.held.subtract({purpose: size}), close())
        self.held[purpose] += size
        self.most |= self.held
        return buffer

    def launch(self, program, steps):
        self.runs += 1
        return super().launch(program, steps)


@contextlib.contextmanager
def placed(path, devices, chunk=512, **placement):
    options = {"limits": Limits(chunk=chunk), "placement": Placement(**placement)}
    with open_runner(path, devices, threads=1, **options) as (runner, planned):
        runner.planned = planned
        yield runner


def layers_by_device(model):
    plan, layers = model.planned.plan, model.planned.parts.architecture.layer_count
    return {at: round(share * layers) for at, share in plan.shares.items()}


def replies(model, prompts, count=6):
    """The logits of each request, all at once, with the same tokens fed back on every device."""
    seen = [[] for _ in prompts]
    requests = [
        model.engine.submit(
            prompt,
            max_tokens=count,
            sampler=lambda x, rows=rows: rows.append(x.copy()) or len(rows),
        )
        for prompt, rows in zip(prompts, seen, strict=True)
    ]
    assert [len(list(request)) for request in requests] == [count] * len(prompts)
    return np.array(seen), requests


@pytest.fixture(scope="module")
def q4_k(tiny_llama):
    """Six layers of Q4_K, 20 MiB in all, with eight KV heads."""
    rng, width, kind = np.random.default_rng(0), 512, gguf.GGMLQuantizationType.Q4_K

    def blocks(rows, columns):
        data = rng.integers(256, size=(rows, columns // 256, 144), dtype=np.uint8)
        data[..., :4] = np.array([2e-4, 1.5e-3], np.float16).view(np.uint8)  # Centred on zero.
        return data.reshape(rows, -1), kind

    shapes = {"attn_q": (2048, width), "attn_k": (1024, width), "attn_v": (1024, width)}
    shapes |= {"ffn_gate": (2048, width), "ffn_up": (2048, width)}
    shapes |= {"attn_output": (width, 2048), "ffn_down": (width, 2048)}
    ones = np.ones(width, np.float32)
    tensors = {"token_embd.weight": blocks(261, width), "output_norm.weight": ones}
    for at in range(6):
        tensors |= {f"blk.{at}.{name}.weight": blocks(*shape) for name, shape in shapes.items()}
        tensors |= {f"blk.{at}.{name}_norm.weight": ones for name in ("attn", "ffn")}
    settings = {"block_count": 6, "embedding_length": width, "context_length": 128}
    settings |= {
        "attention.head_count": 16,
        "attention.head_count_kv": 8,
        "attention.key_length": 128,
    }
    return tiny_llama(settings, tensors)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_family_gives_the_logits_of_one_device(tmp_path, write_gguf, family):
    file, folder = gguf_of(write_gguf, FAMILIES[family]), folder_of(tmp_path, FAMILIES[family])
    expected = whole(file)
    np.testing.assert_array_equal(whole(file, "cpu+lazy,cpu,cpu+lazy"), expected)
    got = whole(file, "cpu+lazy,cpu,cpu+lazy", split_mode="tensor", tensor_split="3,1,2")
    assert distance(got, expected) < TOLERANCE
    assert distance(whole(folder, "cpu+linked,cpu+linked", split_mode="row"), expected) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_mode_halves_every_family(write_gguf, family):
    path = gguf_of(write_gguf, FAMILIES[family], edit=fuse_qkv if family == "phi2" else dict)
    with placed(path, "cpu") as one, placed(path, "cpu,cpu", split_mode="tensor") as two:
        (total, *_), halves = one.plan.schedule(1).memory, two.plan.schedule(1).memory[:2]
        assert "copies between devices: 1," in two.plan.schedule(1).explain()  # The logits.
        assert all(half["weight"] < 0.58 * total["weight"] for half in halves)
        few = any(cache.heads == 1 for cache in one.architecture.caches.values())
        assert few or [half["state"] for half in halves] == [total["state"] // 2] * 2


@MODES
@pytest.mark.parametrize(
    ("devices", "shares"),
    [(["cpu"] * 2, None), (["cpu+lazy"] * 2, "24,12"), (["cpu+lazy", "cpu", "cpu+lazy"], "1,5,2")],
)
@pytest.mark.parametrize("model", SAMPLES)
@pytest.mark.slow
def test_a_sample_gives_the_logits_of_one_device(shared, model, devices, shares, mode):
    path, tokens = shared / "models" / model / "model.gguf", _sample_tokens(shared, model)
    got = whole(path, devices, tokens, split_mode=mode, tensor_split=shares)
    assert abs(got - _alone(path, tokens)).max() < TOLERANCE


def _sample_tokens(shared, model):
    return tuple(np.load(shared / "models" / model / "expected.npz")["tokens"].tolist())


@functools.cache
def _alone(path, tokens):
    return whole(path, tokens=tokens)


@MODES
@pytest.mark.parametrize("family", ["gemma4moe", "qwen35moe"])
def test_devices_of_different_kinds_share_a_model(tmp_path, family, mode):
    path = folder_of(tmp_path, FAMILIES[family])
    got = whole(path, "cpu+cramped,reference,cpu+minimal", split_mode=mode, tensor_split=[1, 1, 1])
    assert distance(got, whole(path)) < TOLERANCE


@MODES
@pytest.mark.parametrize("shares", [(1, 1), (24, 12), (1, 1, 1)])
def test_each_device_holds_its_share_of_q4_k_weights_and_cache(q4_k, mode, shares):
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(Metered()) for _ in shares]
        got = whole(q4_k, devices, TOKENS[:4], split_mode=mode, tensor_split=shares)
    for purpose in "weight", "state":
        held = np.array([device.most[purpose] for device in devices])
        np.testing.assert_allclose(held / held.sum(), np.array(shares) / sum(shares), rtol=0.1)
    with Metered() as alone:
        expected = whole(q4_k, alone, TOKENS[:4])
    assert sum(device.most["weight"] for device in devices) < 1.02 * alone.most["weight"]
    # A sum in another order can tip the rounding of an int8 activation.
    assert distance(got, expected) <= (0 if mode == "layer" else 0.02)


def test_without_int8_activations_cut_blocks_give_the_logits_of_whole_ones(q4_k):
    got = whole(q4_k, ["reference"] * 3, TOKENS[:2], split_mode="tensor", tensor_split="3,1,2")
    assert distance(got, whole(q4_k, "reference", TOKENS[:2])) < TOLERANCE


@MODES
@pytest.mark.parametrize("caps", [pytest.param((16, 16), marks=pytest.mark.slow), (19, 11)])
def test_a_model_too_large_for_either_device_runs_on_the_pair(q4_k, mode, caps):
    names = [f"cpu+capped={cap}" for cap in caps]
    with pytest.raises(OutOfMemoryError, match=rf"weight 2\d\.\d MiB.* {caps[0]}\.0 MiB is free"):
        Model.load(q4_k, names[0], gpu_layers="all")
    with Model.load(q4_k, names, split_mode=mode, threads=1) as model:
        assert set(model.planned.plan.shares) == {0, 1}
        assert model.engine.context_length == 128
        replies(model, [[at] * 100 for at in range(2)], count=2)
    with pytest.raises(OutOfMemoryError, match=rf"capped={caps[1]}: needs .* {caps[1]}\.0 MiB is"):
        Model.load(q4_k, names, split_mode=mode, tensor_split="1,9")


def test_layers_that_do_not_fit_move_to_the_cpu_with_a_warning(q4_k):
    with pytest.warns(UserWarning, match="only 3 of 6 layers fit cpu.capped=16 .* 3 run on"):
        got = whole(q4_k, "cpu+capped=16", TOKENS[:4])
    np.testing.assert_array_equal(got, whole(q4_k, "cpu", TOKENS[:4]))
    with pytest.raises(OutOfMemoryError, match=r"16\.0 MiB is free"):
        Model.load(q4_k, "cpu+capped=16", fit=False)


@pytest.mark.parametrize(
    ("devices", "placement", "layers"),
    [
        ("cpu+lazy", {"gpu_layers": 2}, {1: 4, 0: 2}),
        ("cpu+lazy", {"gpu_layers": 99}, {0: 6}),
        ("cpu", {"gpu_layers": 2}, {0: 6}),
        ("cpu+lazy,cpu+lazy", {"gpu_layers": 3, "tensor_split": "1/2"}, {2: 3, 0: 1, 1: 2}),
        ("cpu+lazy,cpu+lazy", {"split_mode": "none"}, {0: 6}),
        ("cpu+lazy,cpu+lazy", {"tensor_split": "0,1", "split_mode": "tensor"}, {1: 6}),
        ("cpu+lazy,cpu+lazy", {"tensor_split": "1e-320,1", "split_mode": "tensor"}, {1: 6}),
        ("cpu,cpu", {}, {0: 3, 1: 3}),
        ("cpu+capped=200,cpu+capped=100", {}, {0: 4, 1: 2}),
        ("cpu+capped=9000,cpu+capped=100", {}, {0: 5, 1: 1}),
        ("cpu+capped=9000,cpu+capped=1", {}, {0: 6}),
    ],
)
def test_layers_go_where_they_are_asked_to(q4_k, devices, placement, layers):
    with placed(q4_k, devices, **placement) as runner:
        assert list(layers_by_device(runner).items()) == list(layers.items())
        weights = [x["weight"] / (3.4 * MIB) for x in runner.plan.schedule(1).memory]
        assert {at: round(x) for at, x in enumerate(weights) if x} == layers


def test_what_two_sections_use_counts_once_for_each_device_that_has_either():
    sizes = {"tied": 1000, "shared cache": 100, "a": 1, "b": 2, "c": 4}
    sections = Sections(
        [["tied"], ["a", "shared cache"], ["b"], ["c", "shared cache"], ["tied"]], ()
    )
    size = sections.sizer(sizes.get, head=10)
    assert [size(0, 3), size(0, 1), size(1, 2), size(2, 3), size(3, 3)] == [1117, 1101, 2, 1114, 0]


def test_shares_without_devices_take_the_gpus_that_there_are(tiny_llama, monkeypatch):
    class Gpu(Wrapper):
        def __init__(self, index):
            super().__init__(open_device("cpu", threads=1))
            self.changes = {"name": f"gpu:{index}", "kind": "gpu", "total_memory": 1 + index}

        info = property(lambda self: dataclasses.replace(self.inner.info, **self.changes))

    class Gpus(Backend):
        name, interface = "gpu", (1, 0)

        def devices(self):
            return [Gpu(index).info for index in range(2)]

        def open(self, index, options):
            return Gpu(index)

    class Plugin:
        opdock_backends = staticmethod(hookimpl(lambda: [Gpus()]))

    registry = Registry({"gpu": Plugin(), "cpu": pytest.importorskip("opdock_cpu.plugin")})
    monkeypatch.setattr("opdock_llm.model.devices.installed", lambda: registry)
    monkeypatch.setattr("opdock_llm.model.devices.open_device", registry.open)

    def used(devices=None, **placement):
        with placed(tiny_llama(), devices, **placement) as runner:
            return [info.name for info in runner.planned.plan.holders]

    assert used() == ["gpu:1"]
    assert used(tensor_split="1,1") == used(split_mode="tensor") == ["gpu:0", "gpu:1"]
    assert used("gpu:0,cpu") == ["gpu:0"]
    assert used(gpu_layers=1) == ["cpu", "gpu:1"]
    assert used(gpu_layers=0) == ["cpu"]
    with pytest.warns(UserWarning, match="3 shares, but there is only gpu:0, gpu:1"):
        assert used(tensor_split="1,1,1") == ["gpu:0", "gpu:1"]


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"tensor_split": "1,2,3"}, "3 shares, but .* 2 devices"),
        ({"tensor_split": [1]}, "1 share, but .* 2 devices"),
        *(({"tensor_split": x}, "a number for each") for x in ("", "1,,2", "a,b", "0,0", "1,-1")),
        *(({"tensor_split": x}, "a number for each") for x in ("1,nan", "1,inf", 3, [1, "2"], [])),
        ({"tensor_split": "1,1", "split_mode": "none"}, "is none"),
        ({"split_mode": "rows"}, "must be one of layer, tensor"),
        ({"gpu_layers": -2}, "gpu_layers must be"),
        ({"gpu_layers": 1.0}, "gpu_layers must be"),
        ({"gpu_layers": 1, "split_mode": "tensor"}, "leaves 1 of 2 layers on the CPU"),
    ],
)
def test_a_split_that_cannot_work_is_refused(tiny_llama, placement, message):
    with pytest.raises(InputError, match=message):
        Model.load(tiny_llama(), "cpu+lazy,cpu+lazy", **placement)


@MODES
def test_two_cpus_do_not_count_the_hosts_memory_twice(q4_k, monkeypatch, mode):
    monkeypatch.setattr("opdock.backend.MappedBuffer.host_memory", lambda: (1 << 30, 16 * MIB))
    with pytest.raises(OutOfMemoryError, match=r"the host.*weights 2\d\.\d MiB.*16\.0 MiB is free"):
        Model.load(q4_k, "cpu,cpu", split_mode=mode)


@MODES
def test_two_handles_on_one_gpu_do_not_count_its_memory_twice(q4_k, mode):
    class Gpu(Wrapper):
        def __init__(self, name, free):
            super().__init__(open_device("cpu", threads=1))
            self.changes = {"name": name, "free_memory": free * MIB, "shares_host_memory": False}

        info = property(lambda self: dataclasses.replace(self.inner.info, **self.changes))

    with Gpu("gpu:0", 16) as one, Lazy(Gpu("gpu:0", 16)) as again, Gpu("gpu:1", 32) as other:
        with pytest.raises(OutOfMemoryError, match=r"gpu:0, which is open 2 times.*16\.0 MiB is"):
            Model.load(q4_k, [one, again], split_mode=mode, gpu_layers="all")
        with placed(q4_k, [one, again, other], split_mode=mode) as runner:
            assert layers_by_device(runner) == {0: 1, 1: 1, 2: 4}


@pytest.mark.parametrize("gpu_layers", ["auto", "all"])
def test_layers_make_way_for_a_draft_model(tmp_path, gpu_layers):
    """It lies on the first device, which has no room for it beside half of the layers."""
    wide = FAMILIES["llama"] | {"intermediate_size": 1024}
    path, draft = (folder_of(tmp_path / str(n), wide | {"num_hidden_layers": n}) for n in (12, 4))
    options = {"context": 128, "parallel": 1, "chunk": 16, "drafting": Drafting(model=draft)}
    with Model.load(path, ["cpu+capped=7"] * 2, gpu_layers=gpu_layers, **options) as model:
        assert layers_by_device(model) == {0: 4, 1: 8}
        replies(model, [TOKENS])


@MODES
def test_a_context_that_one_device_cannot_hold_is_refused_with_one_that_fits(tiny_llama, mode):
    path, names = tiny_llama({"context_length": 1 << 20}), "cpu+capped=900,cpu+capped=16"
    options = {"split_mode": mode, "tensor_split": "1,1", "parallel": 1}
    with pytest.raises(OutOfMemoryError, match=r"free on cpu.capped=16.*-c \d+ would fit") as error:
        Model.load(path, names, context=1 << 18, **options)
    most = int(str(error.value).split()[-3])
    with Model.load(path, names, context=most, **options) as model:
        assert model.engine.context_length == most > 1 << 16


@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
def test_a_decode_step_is_one_program_on_each_device(tmp_path, family):
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(Metered()) for _ in range(3)]
        path = folder_of(tmp_path, FAMILIES[family])
        runner = stack.enter_context(placed(path, devices, tensor_split="1,1,1"))
        sequence = runner.cache.begin()
        for token in TOKENS[:5]:
            runner.extend(sequence, [token])
        assert [device.runs for device in devices] == [5, 5, 5]


def test_prefill_chunks_overlap_on_the_devices(tmp_path):
    """When the first device starts a chunk, the others have earlier ones that nobody waited for."""
    overlaps = []

    class Watching(Lazy):
        def launch(self, program, steps):
            overlaps.append(sum(bool(device._backlog) for device in others))
            return super().launch(program, steps)

    path = folder_of(tmp_path, FAMILIES["qwen35"])
    with contextlib.ExitStack() as stack:
        first, *others = (
            stack.enter_context(x(open_device("cpu"))) for x in (Watching, Lazy, Lazy)
        )
        runner = stack.enter_context(placed(path, [first, *others], chunk=4, tensor_split="1,1,1"))
        runner.extend(runner.cache.begin(), TOKENS)
    assert overlaps[:5] == [0, 1, 2, 2, 2]


@MODES
@pytest.mark.parametrize("family", [pytest.param("gemma4", marks=pytest.mark.slow), "qwen35"])
def test_state_that_is_forked_spilled_and_fetched_stays_right(tmp_path, family, mode):
    """Long chats through a small budget, on devices that refuse what they have no room for."""
    path, rng = folder_of(tmp_path, FAMILIES[family]), np.random.default_rng(0)
    prompts = [rng.integers(3, 90, 100).tolist() for _ in range(8)]
    prompts += [[*prompts[0][:99], 1, 2], [*prompts[1][:99], 3], prompts[0] + [1, 2, 3, 4, 5]]
    options = {"split_mode": mode, "tensor_split": "2,1,1", "threads": 1, "parallel": 2}
    with contextlib.ExitStack() as stack:
        devices = [
            stack.enter_context(Metered(Capped(open_device("cpu", threads=1), 8 * MIB)))
            for _ in range(3)
        ]
        model = stack.enter_context(
            Model.load(
                path, devices, state_budget=400 << 10, cache_ram=8 * MIB, chunk=64, **options
            )
        )
        got, reused = [], []
        for prompt in prompts:
            logits, (request,) = replies(model, [prompt])
            got.append(logits)
            reused.append(request.cached_tokens)
            assert (
                sum(x.held["state"] for x in devices)
                <= model.engine.state_allocated + 64
                <= 401 << 10
            )
        assert model.engine.cache_ram_used
        assert min(reused[-3:]) > 90
    with Model.load(path, "cpu,cpu,cpu", **options) as cold:
        for prompt, logits in zip(prompts[-3:], got[-3:], strict=True):
            np.testing.assert_array_equal(replies(cold, [prompt])[0], logits)
            cold.engine.evict()


@pytest.mark.parametrize(
    ("name", "mode"), [("cpu+lazy", "layer"), ("cpu+linked", "layer"), ("cpu+linked", "tensor")]
)
def test_requests_that_crowd_each_other_out_keep_their_bits(tmp_path, name, mode):
    path, rng = folder_of(tmp_path, FAMILIES["qwen35"]), np.random.default_rng(1)
    start = rng.integers(3, 90, 70).tolist()
    prompts = [start[: rng.integers(70)] + rng.integers(3, 90, 50).tolist() for _ in range(6)]
    options = {"split_mode": mode, "tensor_split": "1,1,1", "threads": 1}
    with Model.load(path, [name] * 3, chunk=8, state_budget=200 << 10, **options) as model:
        got, _ = replies(model, prompts, count=4)
        assert not model.engine.failed_steps
    with Model.load(path, "cpu,cpu,cpu", **options) as alone:
        for prompt, logits in zip(prompts, got, strict=True):
            np.testing.assert_array_equal(alone.logits([*prompt, 1, 2, 3])[-4:], logits)


@MODES
def test_state_fills_no_device_past_its_room(tmp_path, mode):
    """The pools lie unevenly, so a budget in bytes alone would not be enough."""
    path = folder_of(tmp_path, FAMILIES["qwen35"])
    options = {"split_mode": mode, "tensor_split": "1,2", "state_budget": -1, "chunk": 16}
    with Model.load(path, "cpu+capped=1,cpu+capped=64", threads=1, parallel=2, **options) as model:
        for first in range(3, 43, 2):
            replies(model, [[first] * 12, [first + 1] * 12], count=2)
        assert not model.engine.failed_steps


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ("cpu+capped=64,cpu+capped=5", {"split_mode": "tensor", "tensor_split": "1,1"}),
        ("cpu+capped=12,cpu+capped=12", {"parallel": 1}),
        ("cpu+capped=24", {"parallel": 1, "gpu_layers": "all"}),
    ],
)
def test_a_model_that_loads_has_room_for_many_rows_of_logits(tmp_path, devices, options):
    """They outweigh all else here, and each shape of step has a plan with a buffer for them."""
    path = folder_of(tmp_path, FAMILIES["llama"] | {"vocab_size": 1 << 15, "hidden_size": 32})
    with Model.load(path, devices, threads=1, **options) as model:
        assert np.isfinite(model.logits([7] * 250)).all()


def test_logits_on_a_small_device_cost_it_neither_long_chunks_nor_requests(tmp_path):
    path = folder_of(tmp_path, FAMILIES["llama"] | {"vocab_size": 1 << 15, "hidden_size": 32})
    with placed(path, "cpu+capped=32") as runner:
        assert (runner.plan.chunk, runner.plan.parallel) == (512, 8)


def test_cached_plans_on_full_devices_fail_no_step(tmp_path):
    path = folder_of(tmp_path, FAMILIES["llama"] | {"vocab_size": 1 << 15, "hidden_size": 32})
    with Model.load(path, ["cpu+lazy+capped=8"] * 2, threads=1, tensor_split="1,1") as model:
        for count in range(1, 9):
            replies(model, [[at] * (9 * count + at) for at in range(count)], count=3)
        assert not model.engine.failed_steps


def test_no_more_layers_move_to_the_cpu_than_must(tmp_path):
    path = folder_of(tmp_path, FAMILIES["llama"] | {"num_hidden_layers": 24})
    device, limits = "cpu+capped=3", Limits(context=256, chunk=1)
    with (
        pytest.warns(UserWarning, match="fit"),
        open_runner(path, device, limits=limits) as (runner, runner.planned),
    ):
        fitted = layers_by_device(runner)[0]
    with pytest.raises(OutOfMemoryError):
        Model.load(path, device, gpu_layers=fitted + 1, context=256, chunk=1)


def test_tiny_buffers_get_short_chunks_and_so_small_plans(tmp_path):
    with placed(folder_of(tmp_path, FAMILIES["gemma4"]), "cpu+minimal+cramped") as runner:
        assert runner.plan.chunk == 8


@MODES
def test_a_failed_run_on_one_device_fails_no_later_request(tiny_llama, mode):
    with (
        Faulty(open_device("cpu"), run=2) as second,
        Model.load(tiny_llama(), ["cpu", second], split_mode=mode, chunk=8) as model,
    ):
        with pytest.raises(DeviceError, match="simulated"):
            model.logits(TOKENS)
        got = model.logits(TOKENS)
    with Model.load(tiny_llama(), "cpu,cpu", split_mode=mode) as model:
        np.testing.assert_array_equal(got, model.logits(TOKENS))


def test_devices_may_be_named_as_llama_server_does():
    assert (
        PlacementFlags(device="CUDA0,ROCm12,ray:1/Vulkan0").devices
        == "cuda:0,hip:12,ray:1/vulkan:0"
    )


def test_the_commands_take_several_devices(opdock, refused, tiny_llama):
    path, pair = tiny_llama(), ("--device", "cpu+lazy,cpu")
    shown = opdock("plan", path, *pair).stdout
    assert all(f"MiB, for layer {at}\n" in shown for at in range(2))
    shown = opdock("plan", path, *pair, "-sm", "tensor", "-ts", "3,1").stdout
    assert all(x in shown for x in ("75% of each layer", "25% of each layer", "all-reduces: 5"))
    report = opdock("bench", path, *pair, "-sm", "tensor", "--prompt", 8, "--gen", 2, "--json")
    assert json.loads(report.stdout)["device"] == "cpu+lazy,cpu"
    assert "only 1 of the 2 shares" in opdock("plan", path, *pair, "-ts", "1000,1").stderr
    assert "3 shares" in refused("run", path, *pair, "-ts", "1,1,1", "-p", "a")
