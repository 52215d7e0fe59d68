"""The check of a workload finds faults wherever they are, and blames the GPU only for its own."""

from functools import partial

import numpy as np
import pytest

from opdock import Graph, Schedule, State, UnavailableError, Weight, Workload, open_device, ops
from opdock.backend import Finished
from opdock.dtypes import f16, f32, i32
from opdock.simulated import Wrapper
from opdock_conformance import automatic
from opdock_conformance.calls import counting
from opdock_conformance.cases import ViolationError
from opdock_conformance.isolation import HostError, Isolated
from opdock_conformance.workloads import judging
from opdock_conformance.workloads.recipes import _RECIPES
from opdock_conformance.workloads.rehearsal import Stage, rehearsals


class Tampering(Wrapper):
    """Changes the last input of each step before it runs, or its output afterwards."""

    def __init__(self, last_input=None, output=None):
        super().__init__(open_device("reference"))
        self.last_input, self.output = last_input, output

    def launch(self, program, steps):
        (step,) = steps
        change(step.inputs[-1], self.last_input)
        program.run().wait()
        change(step.outputs[0], self.output)
        return Finished()


def change(view, edit):
    if edit:
        memory = view.buffer.read(0, view.end)
        edit(values := np.array(view.load(memory)))
        view.store(memory, values)
        view.buffer.write(0, memory)


def samples_of(build, device):
    graph = Graph()
    graph.output("out", build(graph))
    return [*Workload("it", [Schedule.of(graph, [device])]).samples(device).values()]


def failures(build, **tampering):
    with Stage(device := Tampering(**tampering)) as stage:
        answers = [x.attempt(stage) for x in rehearsals(samples_of(build, device))]
    assert answers
    return "\n".join(str(x) for x in answers if isinstance(x, ViolationError))


def matmul(graph, rows=512):
    weight = Weight("w", f32, (40, 32), f32.encode(np.zeros((40, 32))))
    return ops.matmul(graph.input("x", f32, (rows, 32)), graph.tensor(weight))


def attention(graph, tokens=512, sequences=4, columns=8):
    keys, values = (graph.tensor(State(name, f16, (256, 1, 8))) for name in "kv")
    q, pages = graph.input("q", f32, (tokens, 2, 8)), graph.input("p", i32, (sequences, columns))
    spans = graph.input("spans", i32, (tokens, 3))
    return ops.attention(keys, values, q, pages, spans, page_size=16, scale=0.3)


def norm(graph):
    return ops.rms_norm(graph.input("x", f32, (512, 8)), graph.input("w", f32, (8,)), eps=1e-5)


def convolution(graph, tokens):
    channels = 8
    states, x = State("s", f32, (8, 1, channels)), graph.input("x", f32, (tokens, channels))
    weight, slots = graph.input("w", f32, (channels, 2)), graph.input("slots", i32, (tokens, 2))
    return ops.causal_conv1d(graph.tensor(states), x, weight, slots)


@pytest.mark.parametrize("build", [matmul, attention, norm])
def test_every_row_is_judged(build):
    assert not failures(build)
    assert "out[255, " in failures(build, output=lambda out: out[255].fill(0))


def test_a_long_context_is_read_at_both_ends():
    def first_half(spans):
        spans[:, 2] //= 2

    def second_half(spans):
        spans[:, 1] = spans[:, 2] // 2

    build = partial(attention, tokens=1, sequences=1, columns=8192)
    assert not failures(build)
    assert failures(build, last_input=first_half)
    assert failures(build, last_input=second_half)


def test_a_query_must_read_its_own_sequence():
    assert failures(attention, last_input=lambda spans: spans[:, 0].fill(0))


def always_in_place(slots):
    starts = np.flatnonzero(slots[:, 0] != -1)
    for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True):
        if slots[start, 0] >= 0:
            slots[stop - 1, 1] = slots[start, 0]


def never_fresh(slots):
    slots[slots[:, 0] < -1, 0] = 0


def no_snapshots(slots):
    slots[:-1][slots[1:, 0] == -1, 1] = -1


@pytest.mark.parametrize(
    ("fault", "tokens"), [(always_in_place, 1), (never_fresh, 1), (no_snapshots, 4)]
)
def test_a_recurrence_forks_starts_fresh_and_takes_snapshots(fault, tokens, monkeypatch):
    monkeypatch.setattr("opdock.workload._SEGMENT_BYTES", 1)  # As if each slot were a real one.
    build = partial(convolution, tokens=tokens)
    assert not failures(build)
    assert failures(build, last_input=fault)


def test_each_built_in_op_has_a_recipe():
    assert set(_RECIPES) == set(ops.ALL)


def test_the_time_limit_is_for_each_sample():
    with open_device("reference") as device:
        samples = [x for n in (1, 2) for x in samples_of(partial(matmul, rows=n), device)]
    assert [x.sample for x in rehearsals(samples)] == samples


def test_an_exception_in_the_judge_is_not_the_fault_of_the_device(monkeypatch):
    monkeypatch.setattr(judging, "tolerance", lambda *_: 1 / 0)
    with Stage(device := open_device("reference")) as stage:
        (rehearsal,) = rehearsals(samples_of(matmul, device))
        assert isinstance(automatic._Triaged(rehearsal).attempt(stage), HostError)


def test_a_first_check_that_is_killed_gives_no_verdict(demo, tmp_path, monkeypatch):
    demo("import os\nNumpyDevice.compile = lambda *_: os.kill(os.getpid(), 15)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match="SIGTERM"):
        automatic.check_first_use("demo")


def test_a_worker_that_cannot_start_gives_no_verdict(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "no such encoding")
    with pytest.raises(UnavailableError, match="did not start"):
        automatic.check_first_use("reference")


def test_an_interrupt_just_after_a_failure_does_not_lose_it(demo, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    demo("NumpyDevice.compile = lambda *_: 1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    with Isolated("demo") as isolated:
        monkeypatch.setattr(isolated, "_spoiled", interrupt)
        try:
            answer = isolated.attempt(counting(8))
        except KeyboardInterrupt:
            answer = None
        assert isinstance(answer, ViolationError)
        with pytest.raises(KeyboardInterrupt):
            isolated.attempt(counting(8))
