"""The candidates of the tiled matmuls, and the choice among them."""

from collections import defaultdict

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, dtypes, ops
from opdock.backend import Finished, Step, View
from opdock.dtypes import f32, i32
from opdock_vulkan.planning import tiles

SLOW = pytest.mark.slow


def weight(dtype, *shape):
    rng = np.random.default_rng(0)
    if dtype.block > 32:  # Such bytes are all finite, whatever they mean.
        data = rng.integers(48, size=(*shape[:-1], dtype.nbytes(shape[-1])), dtype=np.uint8)
    else:
        data = dtype.encode(rng.normal(size=shape))
    return Weight.from_bytes("w", dtype, shape, data), dtype.decode(data).astype(float)


@pytest.fixture
def compiled(monkeypatch):
    """The constants of each tiled kernel that is recorded."""
    from opdock_vulkan.pipelines import Pipelines

    kernels, look_up = [], Pipelines.__getitem__

    def note(pipelines, kernel):
        if "TILE" in (constants := dict(kernel.constants)):
            kernels.append(constants)
        return look_up(pipelines, kernel)

    monkeypatch.setattr(Pipelines, "__getitem__", note)
    return kernels


@pytest.mark.parametrize(
    ("name", "depth", "experts"),
    [
        ("q4_k", 256, 0),
        pytest.param("q6_k", 512, 3, marks=SLOW),
        pytest.param("q8_0", 160, 0, marks=SLOW),
        pytest.param("bf16", 48, 3, marks=SLOW),
        pytest.param("f16", 201, 0, marks=SLOW),
        pytest.param("f32", 201, 0, marks=SLOW),
    ],
)
def test_every_tile_gives_the_same_bits(open_vulkan, compiled, monkeypatch, name, depth, experts):
    rng, (stored, w) = (
        np.random.default_rng(0),
        weight(dtypes.named(name), experts or 1, 140, depth),
    )
    a, ids = rng.normal(size=(135, 1, depth)).astype(np.float32), rng.integers(-1, 4, (135, 2))
    a[7, 0, 3] = 1e7  # Past f16.
    graph = Graph()
    if experts:
        y = ops.matmul_experts(graph.tensor(stored), graph.constant(a), graph.constant(ids, i32))
        op, operands = ops.matmul_experts, [w, a.astype(float).repeat(2, 1), ids]
    else:
        y = ops.matmul(graph.constant(a[:, 0]), graph.tensor(stored)[0])
        op, operands = ops.matmul, [a[:, 0].astype(float), w[0]]
    graph.output("y", y)

    device, results, seen = open_vulkan(), [], []
    supports, sides = device.supports, tiles.sides
    device.supports = lambda step: seen.append((step, supports(step))) or seen[-1][1]
    with Scheduler(device) as scheduler:
        results.append(scheduler.compile(graph).run()["y"])
        step, answer = seen[-1]
        for side in (candidates := sides(step, device._abilities))[1:]:
            monkeypatch.setattr(tiles, "sides", lambda *_, side=side: [side])
            results.append(scheduler.compile(graph).run()["y"])
    assert [each["TILE"] for each in compiled] == candidates
    assert len(candidates) > 1
    (bound,) = op.tolerance(operands, {}, answer.precision)
    assert (abs(results[0] - op.reference(*operands)) <= bound).all()
    assert len({result.tobytes() for result in results}) == 1


def compile_matmul(device, rows, columns, depth, dtype=dtypes.q4_0, experts=0):
    graph = Graph()
    if experts:
        w, a = weight(dtype, experts, columns, depth)[0], graph.input("a", f32, (rows, 1, depth))
        y = ops.matmul_experts(graph.tensor(w), a, graph.input("ids", i32, (rows, 1)))
    else:
        w = graph.tensor(State("w", dtype, (columns, depth)))
        y = ops.matmul(graph.input("a", f32, (rows, depth)), w)
    graph.output("y", y)
    with Scheduler(device) as scheduler:
        scheduler.compile(graph)


@pytest.fixture
def clock(monkeypatch, compiled):
    """Runs nothing. A program takes the time that is set for the tile that it was compiled with."""
    from opdock_vulkan.pipelines import Pipelines
    from opdock_vulkan.program import VulkanProgram

    class Clock:
        def __init__(self):
            self.now, self.runs, self.seconds = 0.0, [], defaultdict(lambda: 0.002)

    clock, create = Clock(), VulkanProgram.__init__

    def note(program, *arguments):
        create(program, *arguments)
        program.side = compiled[-1]["TILE"]

    def run(program):
        clock.runs.append(program.side)
        clock.now += clock.seconds[program.side]
        return Finished()

    first, build = {}, Pipelines._create

    def build_once(pipelines, kernel):
        """lavapipe compiles each new set of constants, which takes most of a second."""
        return build(pipelines, first.setdefault(kernel.name, kernel))

    monkeypatch.setattr(Pipelines, "_create", build_once)
    monkeypatch.setattr(VulkanProgram, "__init__", note)
    monkeypatch.setattr(VulkanProgram, "run", run)
    monkeypatch.setattr("opdock_vulkan.tuning.perf_counter", lambda: clock.now)
    return clock


def test_small_matmuls_reach_every_tile_with_no_timing(open_vulkan, compiled, clock):
    device = open_vulkan(tunes=True)
    for rows in 40, 70, 100:
        compile_matmul(device, rows, 8, 32)
    assert [each["TILE"] for each in compiled] == [64, 32, 128]
    assert not clock.runs


def test_a_class_of_large_matmuls_is_timed_once(open_vulkan, compiled, clock):
    clock.seconds[64] = 0.001
    compile_matmul(open_vulkan(tunes=False), 512, 1024, 1024)
    assert (compiled[-1]["TILE"], clock.runs) == (128, [])
    compile_matmul(open_vulkan(tunes=True), 512, 1024, 1024)
    assert (compiled[-1]["TILE"], set(clock.runs)) == (64, {32, 64, 128})
    clock.runs.clear()
    compile_matmul(open_vulkan(tunes=True), 384, 1000, 4096)
    assert (compiled[-1]["TILE"], clock.runs) == (64, [])


def test_a_tie_goes_to_the_largest_tile_that_the_rows_fill(open_vulkan, compiled, clock):
    for rows, side in (512, 128), (64, 64):
        compile_matmul(open_vulkan(tunes=True), rows, 2048, 1024)
        assert compiled[-1]["TILE"] == side


def test_tuning_takes_little_memory_and_gives_it_back(open_vulkan, clock, monkeypatch):
    from opdock_vulkan.buffers import Store

    device, buffers, allocate = open_vulkan(tunes=True), [], Store.allocate
    view = lambda *shape: View.dense(None, 0, f32, shape)  # noqa: E731
    step = Step(ops.matmul, (), (view(4096, 8192), view(65536, 8192)), (view(4096, 65536),), {})
    monkeypatch.setattr(Store, "allocate", lambda *x: buffers.append(allocate(*x)) or buffers[-1])
    assert device._tuner.abilities_for([step]).tuned_sides
    assert 32 << 20 < sum(buffer.size for buffer in buffers) < 64 << 20
    assert not any(buffer._region for buffer in buffers)


@SLOW
@pytest.mark.parametrize("experts", [0, 2])
def test_a_real_tuning_run(open_vulkan, compiled, experts):
    compile_matmul(open_vulkan(tunes=True), 512, 256, 512, experts=experts)
    assert {each["TILE"] for each in compiled} == {32, 64, *[128] * (not experts)}
