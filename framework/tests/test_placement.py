"""Placement by cost, beside a device that has only some ops."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from opdock import FallbackWarning, Graph, GraphError, Scheduler, State, Weight, open_device, ops
from opdock.backend import Declined, Precision, Supported
from opdock.dtypes import f32
from opdock.simulated import Minimal, Wrapper

pytestmark = pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")

RNG = np.random.default_rng(0)


class Only(Wrapper):
    """Has these ops, or with none every op, and logs the programs that it compiles."""

    def __init__(self, *names, inner="cpu"):
        super().__init__(open_device(inner))
        self.names, self.suffix, self.programs = names, "+only" * bool(names), []

    @property
    def info(self):
        return replace(super().info, accelerator=bool(self.names))

    def supports(self, step):
        has = not self.names or step.op.name in self.names
        return super().supports(step) if has else Declined("it lacks the op")

    def compile(self, steps):
        self.programs.append([step.op.name for step in steps])
        return super().compile(steps)


def weight(graph, *shape):
    return graph.tensor(Weight.from_array("w", RNG.standard_normal(shape) / shape[-1] ** 0.5))


def placed(graph, *devices):
    """The plan, once its results are seen to be the reference's."""
    inputs = {name: RNG.standard_normal(x.shape) for name, x in graph.inputs.items()}
    with Scheduler("reference") as exact, Scheduler(*devices) as scheduler:
        expected, plan = exact.compile(graph).run(inputs), scheduler.compile(graph)
        for name, got in plan.run(inputs).items():
            np.testing.assert_allclose(got, expected[name], rtol=1e-3, atol=1e-4)
    return plan


def norm_matmul_softmax():
    graph = Graph()
    x = ops.rms_norm(graph.input("x", f32, (4, 64)), weight(graph, 64), eps=1e-5)
    graph.output("y", ops.softmax(ops.matmul(x, weight(graph, 32, 64))))
    return graph


@pytest.mark.parametrize("names", [["matmul"], ["matmul", "binary", "unary"]])
def test_the_next_device_gets_a_fused_op_whole(names):
    first, cpu = Only(*names), Only()
    plan = placed(norm_matmul_softmax(), first, cpu)
    assert (first.programs, cpu.programs) == ([["matmul"]], [["rms_norm"], ["softmax"]])
    assert "rms_norm falls back to cpu (cpu+only: it lacks the op" in plan.explain()
    assert "decomposed" not in plan.explain()


def test_a_decomposition_that_stays_on_the_device_needs_no_other():
    cpu = Only()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert "no fallback" in placed(norm_matmul_softmax(), Minimal(Only()), cpu).explain()
    assert not cpu.programs


def test_a_norm_is_not_decomposed_into_f16_whose_squares_would_overflow():
    half, cpu = Minimal(Only()), Only()
    accepts = half.supports
    half.supports = lambda step: (
        replace(answer, precision=Precision("f16", result="f16"))
        if isinstance(answer := accepts(step), Supported) and step.op.narrow_since
        else answer
    )
    placed(norm_matmul_softmax(), half, cpu)
    assert cpu.programs == [["rms_norm"]]


def test_parts_on_a_fast_device_come_before_the_whole_on_the_reference():
    first, minimal, reference = Only("matmul"), Only(inner="cpu+minimal"), Only(inner="reference")
    placed(norm_matmul_softmax(), first, minimal, reference)
    assert (first.programs, len(minimal.programs), reference.programs) == ([["matmul"]], 2, [])


@pytest.mark.parametrize(("rows", "calls", "moves"), [(4, 1, True), (4096, 40, False)])
def test_light_calls_stay_with_their_neighbours_unless_they_repay_the_copies(rows, calls, moves):
    graph = Graph()
    x = ops.rms_norm(graph.input("x", f32, (rows, 32)), eps=1e-5)
    for _ in range(calls):
        x = ops.softmax(x)
    graph.output("y", ops.rms_norm(x, eps=1e-5))
    first = Only("softmax")
    text = placed(graph, first, Only()).explain()
    assert (not first.programs) == ("softmax runs on cpu with its neighbours" in text) == moves


def test_a_matmul_and_a_call_on_a_weight_never_move():
    graph = Graph()
    x = ops.softmax(graph.input("x", f32, (2, 4)))
    x = ops.softmax(ops.matmul(x, x)) * weight(graph, 2)
    graph.output("y", ops.softmax(x))
    placed(graph, first := Only("matmul", "binary"), Only())
    assert first.programs == [["matmul"], ["binary"]]


def test_independent_calls_are_gathered_into_runs():
    graph = Graph()
    x = graph.input("x", f32, (4, 64))
    q, k, v = (ops.softmax(ops.matmul(x, weight(graph, 32, 64))) for _ in "qkv")
    graph.output("y", q + k + v)
    placed(graph, first := Only("matmul"), cpu := Only())
    assert (first.programs, len(cpu.programs)) == ([["matmul"] * 3], 1)


def test_no_call_overtakes_one_that_reads_what_it_overwrites():
    graph = Graph()
    x = graph.input("x", f32, (4, 64))
    shared = ops.matmul(x, weight(graph, 32, 64))
    before = ops.softmax(shared)
    ops.matmul(x, weight(graph, 32, 64), out=shared)
    graph.output("y", before + shared)
    placed(graph, first := Only("matmul"), Only())
    assert first.programs == [["matmul"], ["matmul"]]


def test_a_call_on_state_stays_at_its_home():
    graph, state = Graph(), State("total", f32, (4, 8), device=1)
    ops.copy(
        ops.matmul(graph.input("x", f32, (4, 8)), weight(graph, 8, 8)), out=graph.tensor(state)
    )
    with Scheduler(first := Only(), second := Only()) as scheduler:
        scheduler.compile(graph)
    assert (first.programs, second.programs) == ([["matmul"]], [["copy"]])


class Whole(ops.Op):
    name = "tests.whole"

    def __call__(self, x):
        return self.emit([x], f32, x.shape)

    def reference(self, x):
        return x + 1


def test_an_op_with_no_decomposition_goes_to_a_device_that_has_it():
    graph = Graph()
    graph.output("y", Whole()(graph.input("x", f32, (3,))))
    placed(graph, Only(), reference := Only(inner="reference"))
    assert reference.programs == [["tests.whole"]]
    with pytest.raises(GraphError, match=r"no device runs .* no decomposition"):
        placed(graph, Only())
