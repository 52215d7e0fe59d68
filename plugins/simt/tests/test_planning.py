"""What planning asks of a runtime, seen through one that only records it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, dtypes, open_device, ops
from opdock.backend import Buffer, Program, Step, View
from opdock.dtypes import f16, f32, i32
from opdock_simt import packing, planning
from opdock_simt.device import SimtDevice
from opdock_simt.runtime import ARGUMENT_BYTES, TRIAL_BYTES, Limits, Runtime
from opdock_simt.source import grid_types
from opdock_testing.weight_types import converted_types

LARGE_GPU = Limits(warp=32, max_blocks=2**31 - 1, processors=132)


class Unrunnable(Program):
    def run(self):
        raise AssertionError("these tests only plan")

    def close(self):
        pass


class Recorder(Runtime):
    def __init__(self, limits=LARGE_GPU):
        self.limits, self.work, self._host = limits, [], open_device("reference")

    def info(self):
        return self._host.info

    def allocate(self, size, purpose):
        return self._host.allocate(size, purpose)

    def bind(self, work):
        self.work += work
        return Unrunnable()

    def bind_timed(self, by_step):
        raise NotImplementedError

    def close(self):
        self._host.close()


def planned(graph, runtime=None):
    runtime = runtime or Recorder()
    with Scheduler(SimtDevice(runtime)) as scheduler:
        scheduler.compile(graph)
    return runtime.work


def names(work):
    return Counter(launch.kernel.name for launch in work)


def projections(rows, count, features=32):
    graph = Graph()
    x = graph.input("x", f32, (rows, 64))
    for at in range(count):
        weight = Weight.from_array(f"w{at}", np.ones((features, 64)), dtypes.q8_0)
        graph.output(f"y{at}", ops.matmul(x, graph.tensor(weight)))
    return graph


def attention(segments, tokens=1, sequences=1, columns=None):
    graph = Graph()
    keys, values = (
        [graph.tensor(State(name, f16, (256, 2, 64))) for _ in range(segments)] for name in "kv"
    )
    q, spans = graph.input("q", f32, (tokens, 8, 64)), graph.input("spans", i32, (tokens, 3))
    pages = graph.input("pages", i32, (sequences, columns or 4 * segments))
    graph.output("y", ops.attention(keys, values, q, pages, spans, page_size=64, scale=1.0))
    return graph


@pytest.mark.parametrize(("rows", "launches"), [(1, {"matvec": 1}), (64, {"matmul": 3})])
def test_matmuls_of_one_operand_quantize_it_once(rows, launches):
    assert names(planned(projections(rows, 3))) == {"quantize": 1, **launches}


@pytest.mark.parametrize(
    ("rows", "tiles", "kernel"),
    [(8, 132, "matvec"), (9, 132, "matmul"), (63, 131, "matvec"), (64, 1, "matmul")],
)
def test_tiles_must_be_full_or_fill_the_gpu(rows, tiles, kernel):
    assert names(planned(projections(rows, 1, 64 * tiles))) == {"quantize": 1, kernel: 1}


@pytest.mark.parametrize(
    ("unit", "tokens", "sequences", "kernel", "kind"),
    [
        ("ampere", 16, 16, "attention_decode", "f32"),
        ("ampere", 512, 16, "attention_flash", "f16"),
        (None, 512, 16, "attention_f32", "f32"),
    ],
)
def test_attention_over_a_whole_context_needs_little_workspace(
    monkeypatch, unit, tokens, sequences, kernel, kind
):
    answers, supports = [], planning.supports
    monkeypatch.setattr(
        planning, "supports", lambda *x: answers.append(supports(*x)) or answers[-1]
    )
    runtime = Recorder(replace(LARGE_GPU, matrix_unit=unit))
    work = planned(attention(1, tokens, sequences, columns=2048), runtime)
    assert names(work) == {kernel: 1, "join_splits": 1}
    assert answers[-1].precision.kind == kind
    assert answers[-1].workspace < 8 << 20


def large_matmul(rows, features, depth, dtype):
    a, out = (View.dense(None, 0, f32, (rows, width)) for width in (depth, features))
    step = Step(
        ops.matmul, (), (a, weights := View.dense(None, 0, dtype, (features, depth))), (out,), {}
    )
    weights = replace(weights, packing=packing.choose(step, weights))
    return replace(step, inputs=(a, weights), workspace=View.dense(None, 0, i32, (1 << 30,)))


@pytest.mark.parametrize("rows", [16, 32, 64, 128, 256, 512])
@pytest.mark.parametrize(("features", "depth"), [(1024, 4096), (4096, 14336), (14336, 4096)])
def test_a_prefill_of_any_length_fills_a_large_gpu(rows, features, depth):
    step = large_matmul(rows, features, depth, dtypes.q4_0)
    work = planning.launches(step, replace(LARGE_GPU, matrix_unit="ampere"))
    (matmul,) = (launch for launch in work if launch.kernel.matrix_units)
    assert matmul.blocks >= 0.8 * LARGE_GPU.processors


@pytest.mark.parametrize(
    ("rows", "dtype", "unit", "kind"),
    [
        (9, f16, "rdna3", "f16"),
        (8, f16, "rdna3", "f32"),
        (64, f16, None, "f32"),
        (64, f32, "rdna3", "f32"),
    ],
)
def test_only_matmuls_on_matrix_units_declare_f16(rows, dtype, unit, kind):
    limits = replace(LARGE_GPU, matrix_unit=unit)
    assert planning.supports(large_matmul(rows, 64, 64, dtype), limits).precision.kind == kind


@pytest.mark.parametrize("processors", [2, 132])
@pytest.mark.parametrize("shape", [(17, 4096, 14336), (100, 1024, 4096), (4096, 128_256, 8192)])
def test_a_trial_is_small_and_its_winner_runs(shape, processors):
    def fastest(shape_class, candidates, size, grids):
        assert size <= TRIAL_BYTES
        (launch,) = grids(tile := candidates[-1], None)
        assert launch.blocks * tile.rows * tile.features * 256 <= processors << 27
        winners.append(launch.kernel)
        return tile

    winners = []
    limits = replace(LARGE_GPU, processors=processors, matrix_unit="ampere", fastest=fastest)
    assert [planning.launches(large_matmul(*shape, f16), limits)[0].kernel] == winners


def test_the_kernels_read_every_weight_type_that_cpu_reads():
    assert converted_types(SimtDevice(Recorder())) <= converted_types("cpu")


@pytest.mark.parametrize("dtype", grid_types(), ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(1, 512), (1, 256), (128, 512), (128, 256)])
def test_a_kernel_that_reads_a_type_has_its_grid_and_no_other(dtype, rows, depth):
    """Without the grid, it would take the blocks for another type's. Half rows are not packed."""
    graph, data = Graph(), np.zeros(dtype.nbytes(4 * 512), np.uint8)
    weight = graph.tensor(Weight.from_bytes("w", dtype, (4, 512), data))
    x, ids = graph.input("x", f32, (rows, 1, depth)), graph.input("ids", i32, (rows, 1))
    graph.output("copy", ops.copy(weight[:, :depth], f32))
    graph.output("rows", ops.gather_rows(weight[:, :depth], ids[:, 0]))
    graph.output("matmul", ops.matmul(x[:, 0], weight[:, :depth]))
    graph.output("experts", ops.matmul_experts(weight.reshape(2, 2, 512)[..., :depth], x, ids))
    grids = [[x for x in each.kernel.macros(32) if "READS_" in x] for each in planned(graph)]
    assert [x for x in grids if x] == [[f"#define READS_{dtype} 1"]] * 4


@pytest.mark.parametrize(
    ("width", "k", "blocks"), [(128, 8, [1]), (32_000, 64, [8, 4]), (262_208, 128, [65, 65])]
)
def test_top_k_of_a_vocabulary_takes_two_launches_and_of_experts_one(width, k, blocks):
    graph = Graph()
    graph.output("ids", ops.top_k(graph.input("x", f32, (1, width)), k=k)[1])
    assert [launch.blocks for launch in planned(graph)] == blocks


def test_a_long_grid_is_cut_at_the_limit():
    graph = Graph()
    graph.output("y", ops.softmax(graph.input("x", f32, (2500, 3))))
    work = planned(graph, Recorder(Limits(warp=64, max_blocks=1000, processors=1)))
    starts = [int(np.frombuffer(launch.arguments[0], np.int64)[0]) for launch in work]
    assert (starts, [launch.blocks for launch in work]) == ([0, 1000, 2000], [1000, 1000, 500])


def test_a_long_context_fills_the_gpu_with_a_launch_for_every_16_segments():
    work = planned(attention(33))
    assert names(work) == {"attention_decode": 3, "join_splits": 1}
    assert work[0].blocks >= 128


def test_the_longest_argument_list_is_within_the_stated_limit():
    arguments = planned(attention(1))[0].arguments
    assert sum(8 if isinstance(x, Buffer) else len(x) for x in arguments) <= ARGUMENT_BYTES


def test_experts_are_sorted_only_for_many_tokens():
    def kernels(tokens):
        graph = Graph()
        experts = graph.tensor(Weight.from_array("experts", np.ones((8, 4, 32)), f16))
        a, ids = graph.input("a", f32, (tokens, 1, 32)), graph.input("ids", i32, (tokens, 2))
        graph.output("y", ops.matmul_experts(experts, a, ids))
        return names(planned(graph))

    assert kernels(1) == {"matvec": 1}
    assert kernels(64) == {"route": 1, "matmul": 1}
