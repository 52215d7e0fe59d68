"""The tests that need a cluster, in one module so that it starts once."""

import json
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from importlib.metadata import version

import numpy as np
import psutil
import pytest

from opdock import (
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    Graph,
    OutOfMemoryError,
    Profile,
    Scheduler,
    UnavailableError,
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.backend import Step, View
from opdock_llm import Model
from opdock_llm.model import open_runner
from opdock_llm.planning.placement import Placement
from opdock_testing.cases import FAMILIES, folder_of
from opdock_testing.interrupts import in_child
from opdock_testing.running import TOKENS, TOLERANCE, distance, token_by_token, whole

pytestmark = pytest.mark.usefixtures("needs_cpu", "cluster")


@pytest.fixture(scope="module")
def pair(cluster):
    with ExitStack() as stack:
        yield [stack.enter_context(open_device(f"ray:{at}/cpu", threads=1)) for at in (0, 1)]


@pytest.fixture(scope="module")
def moody(cluster):
    with open_device("ray:1/moody") as device:
        yield device


def doubling(device, label="", purpose="scratch"):
    """A buffer of four ones, and a program that doubles them."""
    buffer = device.allocate(16, purpose)
    buffer.write(0, dtypes.i32.encode([1] * 4))
    x = View(buffer, 0, dtypes.i32, (4,), (1,))
    step = Step(ops.binary, (), (x, x), (x,), {"kind": "add"}, label=label)
    return buffer, device.compile([step])


def values(buffer):
    return buffer.read(0, 16).view(np.int32).tolist()


def test_a_device_describes_itself_and_only_the_drivers_node_has_the_hosts_memory(pair):
    assert [(x.info.name, x.info.shares_host_memory) for x in pair] == [
        ("ray:0/cpu", True),
        ("ray:1/cpu", False),
    ]


def test_the_command_lists_the_workers_devices(capsys):
    from opdock_ray.plugin import ray_devices

    ray_devices()
    names = [line.split(": ")[0].strip() for line in capsys.readouterr().out.splitlines()]
    assert {"ray:0", "ray:0/cpu", "ray:1", "ray:1/moody"} <= {*names}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ray:2", r"no node '2'; its nodes are ray:0 .* ray:1"),
        ("ray:127.0.0.1", "several nodes"),
        ("ray:1/tpu", "ray:1: unknown device 'tpu'; the devices are .*moody"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(name, message):
    with pytest.raises(UnavailableError, match=message):
        open_device(name)


def test_another_version_on_the_worker_is_named(tmp_path, monkeypatch):
    message = rf"opdock-ray is 9\.9 .* here, but {version('opdock-ray')} .* on ray:1"
    (info := tmp_path / "opdock_ray-9.9.dist-info").mkdir()
    (info / "METADATA").write_text("Name: opdock-ray\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=message):
        open_device("ray:1/cpu")


@pytest.mark.parametrize("only", [("--op", "rope"), ("--layer", "protocol")], ids=lambda x: x[1])
@pytest.mark.slow
def test_a_part_of_the_suite_passes(opdock, tmp_path, only):
    quick = "--profile", "quick", "--seed", 1, "--timeout", 120, "--json", "report.json"
    result = opdock("conform", "ray:0/cpu", *only, *quick)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "report.json").read_text())["devices"][0]["counts"]["passed"]


@pytest.mark.parametrize("family", ["llama", "gemma4moe", "qwen35moe"])
def test_a_decode_step_is_one_round_trip_for_each_device(pair, trips, tmp_path, family):
    path = folder_of(tmp_path, FAMILIES[family])
    with open_runner(path, pair, kv_type="f32", threads=1) as (runner, _):
        sequence, rows, counts = runner.cache.begin(), [], []
        for token in TOKENS[:12]:
            trips.clear()
            rows.append(runner.extend(sequence, [token]))
            counts.append(sorted(Counter(actor for actor, *_ in trips).values()))
    assert counts[1:] == [[1, 1]] * 11
    assert np.array_equal(rows, token_by_token(path, tokens=TOKENS[:12]))


def test_tensor_mode_takes_two_round_trips_a_layer(pair, trips, tmp_path):
    path, placement = folder_of(tmp_path, FAMILIES["llama"]), Placement(split_mode="tensor")
    with open_runner(path, pair, kv_type="f32", placement=placement) as (runner, _):
        sequence = runner.cache.begin()
        for token in TOKENS[:3]:
            trips.clear()
            logits = runner.extend(sequence, [token])
        counts = Counter(actor for actor, *_ in trips).values()
        assert len(counts) == 2
        assert max(counts) <= 2 * runner.architecture.layer_count + 3  # Embedding, head, logits.
    assert distance(logits, whole(path)[2]) < TOLERANCE


@pytest.mark.slow
def test_smollm_answers_over_two_workers(pair, smollm, trips):
    with Model.load(smollm, pair, context=64, parallel=1) as model:
        trips.clear()
        answer = model.generate("What is the capital of France?", max_tokens=8, temperature=0)
        assert "Paris" in "".join(answer)
        assert len({actor for actor, *_ in trips}) == 2


def layers(weights, rows):
    graph = Graph()
    x = graph.input("x", dtypes.f32, (rows, 256))
    for weight in weights:
        x = ops.matmul(ops.rms_norm(x, eps=1e-6), graph.tensor(weight))
    graph.output("y", x)
    return graph


def test_planning_asks_once_about_each_kind_of_step_and_weights_go_once(pair, trips):
    def cost(action):
        trips.clear()
        action()
        return len(trips), sum(len(piece) for _, *pieces in trips for piece in pieces)

    weights = [Weight.from_array(f"w{at}", np.eye(256)) for at in range(20)]
    size = sum(weight.nbytes for weight in weights)
    with Scheduler(pair[1]) as scheduler:
        assert cost(lambda: scheduler.schedule(layers(weights, 3)))[0] < 10
        assert cost(lambda: scheduler.schedule(layers(weights, 3)))[0] == 1  # For the free memory.
        assert size < cost(lambda: scheduler.compile(layers(weights, 3)))[1] < 1.05 * size
        assert cost(lambda: scheduler.compile(layers(weights, 5)))[1] < 0.05 * size


def test_transfers_larger_than_a_part_arrive_whole(pair, monkeypatch):
    monkeypatch.setattr("opdock_ray.device.PART_BYTES", 100_003)
    monkeypatch.setattr("opdock_ray.link.PART_BYTES", 250_000)
    rng = np.random.default_rng(0)
    weights = [Weight.from_array("w", rng.standard_normal((256, 256)))]
    inputs = {"x": rng.standard_normal((400, 256))}
    with Scheduler(pair[1]) as far, Scheduler("cpu") as near:
        got, expected = (x.compile(layers(weights, 400)).run(inputs)["y"] for x in (far, near))
    assert np.array_equal(got, expected)


def test_bytes_that_came_with_a_reply_are_never_stale(moody, trips):
    buffer, program = doubling(moody)
    program.run().wait()
    assert values(buffer) == [2] * 4
    trips.clear()
    program.run().wait()
    assert (values(buffer), len(trips)) == ([4] * 4, 1)
    program.run().wait()
    buffer.write(4, dtypes.i32.encode([7]))
    assert values(buffer) == [8, 7, 8, 8]
    program.run().wait()
    assert values(buffer) == [16, 14, 16, 16]
    program.run()
    program.run().wait()
    assert values(buffer) == [64, 56, 64, 64]


@pytest.mark.parametrize("in_main", [False, True])
def test_an_op_that_the_worker_cannot_import_is_decomposed(moody, monkeypatch, in_main):
    class Twice(ops.Op):
        name = "tests.twice"

        def __call__(self, x, *, out=None):
            return self.emit([x], x.dtype, x.shape, out)

        def reference(self, x):
            return 2 * x

        def decompose(self, x, *, out, tile_bytes):
            ops.binary("add", x, x, out=out)

    if in_main:  # Now the driver can pickle it, but the worker has another `__main__`.
        Twice.__module__, Twice.__qualname__ = "__main__", "Twice"
        monkeypatch.setattr("__main__.Twice", Twice, raising=False)
    graph = Graph()
    graph.output("y", Twice()(graph.constant([1.0, 3.0])))
    with Scheduler(moody) as scheduler:
        plan = scheduler.compile(graph)
        assert plan.run()["y"].tolist() == [2, 6]
        assert "cannot import the op" in plan.explain()


def test_errors_keep_their_types_and_the_device_goes_on(moody):
    with pytest.raises(OutOfMemoryError, match=r"(?s)ray:1/moody: unlucky.*opdock_moody\.py"):
        moody.allocate(13, "state")
    with pytest.raises(DeviceError, match="KeyError: 'a bug'"):
        moody.allocate(14, "state")
    (_, bad), (buffer, good) = doubling(moody, "fail"), doubling(moody)
    first, second = bad.run(), good.run()
    second.wait()
    with pytest.raises(DeviceError, match="a bad run"):
        first.wait()
    assert values(buffer) == [2] * 4


def test_a_failed_write_fails_the_run_that_it_came_with(moody):
    buffer, program = doubling(moody)
    buffer.write(16, np.zeros(4, np.uint8))
    with pytest.raises(DeviceError, match="outside a buffer"):
        program.run().wait()
    assert values(buffer) == [1] * 4
    with pytest.raises(DeviceError, match="outside a buffer"):
        moody.allocate(16, "weight").write(16, np.zeros(4, np.uint8))


def assert_lost(device, fence, reason):
    with pytest.raises(DeviceLostError, match=f"ray:1/moody is lost: .*{reason}"):
        fence.wait()
    with pytest.raises(DeviceLostError, match=reason):
        device.allocate(16, "state")


@pytest.mark.slow
def test_a_slow_worker_lives_and_a_frozen_one_is_lost(monkeypatch):
    monkeypatch.setenv("OPDOCK_RAY_SILENCE", "3")
    with open_device("ray:1/moody") as device:
        worker = psutil.Process(int(device.info.driver))
        buffer, program = doubling(device, "sleep 4")
        fence = program.run()
        with pytest.raises(DeviceTimeoutError):
            fence.wait(0.01)
        fence.wait()
        assert values(buffer) == [2] * 4
        worker.send_signal(signal.SIGSTOP)
        assert_lost(device, program.run(), "silent for 3 s")


@pytest.mark.slow
def test_a_run_that_never_ends_loses_its_worker(monkeypatch):
    monkeypatch.setenv("OPDOCK_RAY_TIMEOUT", "10")
    with open_device("ray:1/moody") as device:
        worker = psutil.Process(int(device.info.driver))
        assert_lost(device, doubling(device, "sleep 1000")[1].run(), "more than 10 s")
        worker.wait(60)


@pytest.mark.parametrize("order", [1, -1], ids=["last", "first"])
def test_a_worker_that_dies_fails_each_request_and_the_model_still_closes(pair, tmp_path, order):
    path = folder_of(tmp_path, FAMILIES["llama"])
    with (
        open_device("ray:1/moody") as doomed,
        Model.load(path, [pair[0], doomed][::order], tensor_split="1,1", parallel=1) as model,
    ):
        worker = psutil.Process(int(doomed.info.driver))

        def sampler(logits):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
            return 5

        for _ in range(2):
            with pytest.raises(DeviceLostError, match=r"ray:1/moody is lost: its worker is gone$"):
                list(model.engine.submit(TOKENS, max_tokens=8, sampler=sampler))


def test_an_interrupt_never_gives_one_call_the_reply_to_another(monkeypatch):
    from ray.actor import ActorMethod

    def sent_and_interrupted(*arguments, remote=ActorMethod.remote):
        remote(*arguments)
        raise KeyboardInterrupt

    with open_device("ray:1/cpu") as device:
        (first, _), (second, program) = (doubling(device, purpose="state") for _ in range(2))
        program.run().wait()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(ActorMethod, "remote", sent_and_interrupted)
            values(first)
        with pytest.raises(DeviceLostError, match="interrupted"):
            values(second)


def test_a_forked_child_is_refused_at_once_and_leaves_the_parent_its_worker(pair):
    def use_and_close():
        with pytest.raises(DeviceLostError, match="spawn"):
            program.run()
        with pytest.raises(UnavailableError, match="spawn"):
            open_device("ray:1/cpu")
        buffer.close()
        pair[1].close()

    buffer, program = doubling(pair[1])
    assert in_child(use_and_close)
    program.run().wait()
    assert values(buffer) == [2] * 4


@pytest.mark.parametrize("text", ["0", "nan", "soon"])
def test_a_bad_time_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("OPDOCK_RAY_TIMEOUT", text)
    with pytest.raises(UnavailableError, match="OPDOCK_RAY_TIMEOUT must be above 0"):
        open_device("ray")


def test_a_profile_has_the_workers_own_timings_unless_its_plugin_is_for_1_0(pair, moody):
    graph = Graph()
    graph.output("y", ops.softmax(graph.input("x", dtypes.f32, (2,)) * 2))
    for device, stepwise in (pair[0], set()), (moody, {0}):
        with Scheduler(device) as scheduler, Profile(scheduler) as profile:
            assert scheduler.compile(graph).run({"x": [1, 1]})["y"].tolist() == [0.5, 0.5]
        assert [span.name for span in profile.spans if span.calls] == ["binary", "softmax"]
        assert profile.stepwise == stepwise


def test_a_compiler_on_a_worker_gets_the_dataflow_and_reports_its_memory():
    graph = Graph()
    graph.output("y", ops.softmax(ops.reduce("sum", graph.input("x", dtypes.f32, (2, 2)))))
    with Scheduler("ray:1/compiler") as scheduler:
        plan = scheduler.compile(graph)
        assert plan.run({"x": np.ones((2, 2))})["y"].tolist() == [[1], [1]]
    assert (plan.schedule.memory[0]["program"], plan.memory[0]["program"]) == (200, 1)
