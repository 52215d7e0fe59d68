import gc
import json
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from opdock import (
    DeviceError,
    Graph,
    InputError,
    Profile,
    Scheduler,
    State,
    TensorParallel,
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.backend import Dataflow, Declined, TimedCallList, Timing
from opdock.dtypes import f16, f32, i32
from opdock.simulated import Faulty, Lazy, Linked, Minimal, Wrapper
from opdock_testing.counting import lines_run

pytestmark = pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")

RNG = np.random.default_rng(0)
X = {"x": RNG.standard_normal((4, 32), np.float32)}


def reference():
    return open_device("reference")


def network(layers=2, dtype=f32):
    graph = Graph()
    x = graph.input("x", f32, (4, 32))
    for layer in range(layers):
        with graph.scope(f"layer {layer}"):
            up, down = (Weight.from_array(n, RNG.standard_normal((32, 32)), dtype) for n in "ud")
            hidden = ops.matmul(ops.rms_norm(x, eps=1e-5), graph.tensor(up))
            x = ops.matmul(ops.softmax(hidden), graph.tensor(down))
    graph.output("y", x)
    return graph


def profiled(graph, *devices, inputs=X, **options):
    """A profile of one run, which must give what a plain run does."""
    with Scheduler(*devices, **options) as scheduler:
        plan = scheduler.compile(graph)
        with Profile(scheduler) as profile:
            got = plan.run(inputs)
        np.testing.assert_equal(got, plan.run(inputs))
    return profile


def names(profile):
    return [span.name for span in profile.spans]


class MatmulOnly(Wrapper):
    @property
    def info(self):
        return replace(super().info, name="npu", kind="software", accelerator=True)

    def supports(self, step):
        return super().supports(step) if step.op is ops.matmul else Declined("only matmul")


@pytest.mark.parametrize("name", ["reference", "cpu", "reference+lazy"])
def test_each_step_and_copy_has_a_span_within_the_run(name, request):
    if name == "cpu":
        request.getfixturevalue("needs_cpu")
    profile = profiled(network(), name)
    layer = ["rms_norm", "matmul", "softmax", "matmul"]
    assert names(profile) == ["upload", *layer, *layer, "download"]
    assert [x.scope for x in profile.spans] == ["", *["layer 0"] * 4, *["layer 1"] * 4, ""]
    assert not profile.stepwise
    assert not any(span.missing for span in profile.spans)
    (run,) = (section for section in profile.sections if section.name == "run")
    moments = [run.start, *(t for x in profile.spans for t in (x.start, x.stop)), run.stop]
    assert moments == sorted(moments)
    matmul = profile.spans[2]
    assert (matmul.flops, matmul.bytes) == (2 * 4 * 32 * 32, 4 * (32 * 32 + 2 * 4 * 32))


def test_a_plugin_for_1_0_runs_each_step_alone_and_is_never_asked_for_more():
    compiled = []

    class Old(Wrapper):
        def compile(self, steps):
            compiled.append(steps)
            return super().compile(steps)

        def compile_timed(self):
            raise AssertionError("this is a method of its own")

        def fuse(self, steps):
            return [range(2)]

    device = Old(reference())
    device.interface = (1, 0)
    profile = profiled(network(), device)
    assert profile.stepwise == {0}
    assert sum(bool(span.calls) for span in profile.spans) == 8
    assert [len(steps) for steps in compiled] == [8] + [1] * 8
    assert all(step.group is None for (step,) in compiled[1:])


def test_a_wrappers_own_compile_is_not_bypassed_and_gets_no_false_dataflow():
    whole = []

    class Compiler(Wrapper):
        def compile(self, steps):
            whole.append(isinstance(steps, Dataflow))
            return super().compile(steps)

    assert profiled(network(1), Compiler(reference())).stepwise == {0}
    assert whole == [True] + [False] * 4


class Reporting(Wrapper):
    """Gives the timings that it is told to."""

    def __init__(self, timings):
        super().__init__(reference())
        self._timings = timings

    def compile_timed(self, steps):
        program = TimedCallList([self.inner.compile(steps).run])
        program.timings = lambda: self._timings
        return program


def test_steps_that_ran_as_one_share_a_span():
    profile = profiled(network(1), Reporting([Timing((0, 1), 5, 5), Timing((3, 2), 5, 5)]))
    assert names(profile)[1:-1] == ["rms_norm+matmul", "matmul+softmax"]
    apart = profiled(network(1), "reference")
    assert profile.spans[1].flops == apart.spans[1].flops + apart.spans[2].flops


def test_timings_that_are_not_in_seconds_are_an_error():
    with pytest.raises(DeviceError, match="must be in seconds"):
        profiled(network(1), Reporting([Timing((0, 1, 2, 3), 0, 5000)]))


@pytest.mark.parametrize("steps", [(0, 1, 2), (0, 1, 2, 3, 3), (0, 1, 2, 4)])
def test_timings_that_do_not_cover_the_steps_are_an_error(steps):
    with pytest.raises(DeviceError, match="did not time each step once"):
        profiled(network(1), Reporting([Timing(steps, 0, 0)]))


def test_the_parts_of_a_decomposed_call_name_it():
    profile = profiled(network(), Minimal(reference()))
    steps = [span for span in profile.spans if span.calls]
    assert all(bool(span.missing) == (span.name != "matmul") for span in steps)
    calls = {span.missing: span.scope for span in steps if span.missing}
    assert [(x.note.kind, x.note.op, scope) for x, scope in calls.items()] == [
        ("decomposed", op, f"layer {layer}") for layer in (0, 1) for op in ("rms_norm", "softmax")
    ]
    whole = profiled(network(), "reference").spans[1]
    assert (steps[0].missing.flops, steps[0].missing.bytes) == (whole.flops, whole.bytes)


def test_a_converted_weight_is_compared_with_the_stored_one():
    class NoBlocks(Wrapper):
        def supports(self, step):
            return Declined("no blocks") if dtypes.q8_0 in step.types else super().supports(step)

    span = profiled(network(1, dtypes.q8_0), NoBlocks(reference())).spans[2]
    assert (span.missing.note.kind, span.missing.note.op) == ("converted", "matmul")
    assert span.bytes - span.missing.bytes == 32 * (4 * 32 - 34)


def test_a_transfer_is_for_the_call_that_fell_back():
    profile = profiled(network(), MatmulOnly(reference()), "reference")
    transfers = [
        (x.missing.note.op, x.scope, x.device) for x in profile.spans if x.name == "transfer"
    ]
    softmax = [[("softmax", f"layer {at}", 1), ("softmax", f"layer {at}", 0)] for at in (0, 1)]
    norm = [("rms_norm", "layer 1", 1), ("rms_norm", "layer 1", 0)]
    assert transfers == [("rms_norm", "layer 0", 0), *softmax[0], *norm, *softmax[1]]
    assert {x.missing.note.kind for x in profile.spans if x.missing} == {"fallback"}
    assert {x.missing.device for x in profile.spans if x.missing} == {0}


@pytest.mark.parametrize("wrapper", [Lazy, Linked])
def test_a_tensor_split_keeps_scopes_and_times_its_all_reduces(wrapper):
    graph = Graph()
    up, down = (graph.tensor(Weight.from_array(n, RNG.standard_normal((32, 32)))) for n in "ud")
    with graph.scope("ffn"):
        y = ops.matmul(ops.unary("relu", ops.matmul(graph.input("x", f32, (4, 32)), up)), down)
        graph.output("y", ops.softmax(y))
    devices = wrapper(reference()), wrapper(reference())
    profile = profiled(graph, *devices, split=TensorParallel([1, 1]))
    assert Counter(names(profile))["all-reduce"] == 1
    assert {x.scope for x in profile.spans if "load" not in x.name} == {"ffn"}
    assert {x.device for x in profile.spans if x.name == "matmul"} == {0, 1}


def test_the_work_of_attention_follows_each_runs_spans():
    graph, cache = Graph(), State("cache", f16, (64, 2, 8))
    q, spans = graph.input("q", f32, (3, 4, 8)), graph.input("rows", i32, (3, 4))[:, 1:]
    table, pages = graph.tensor(cache), graph.constant([[0, 1], [2, 3]], i32)
    graph.output("y", ops.attention(table, table, q, pages, spans, page_size=16, scale=1))
    runs = [
        ([(0, 0, 5), (0, 0, 6), (1, 2, 9)], 5 + 6 + 7, 6 + 7),
        ([(0, 0, 99), (-1, -1, -1), (2, 0, 9)], 32, 32),  # Positions and sequences out of range.
    ]
    with Scheduler("reference") as scheduler, Profile(scheduler) as profile:
        plan = scheduler.compile(graph)
        for rows, _, _ in runs:
            plan.run({"q": np.ones(q.shape), "rows": [(0, *row) for row in rows]})
    operands = 4 * (2 * q.size + pages.size + spans.size)
    assert [(x.flops, x.bytes) for x in profile.spans if x.calls] == [
        (4 * seen * 4 * 8, operands + 2 * cells * 2 * 8 * 2) for _, seen, cells in runs
    ]


@pytest.mark.parametrize(("ids", "rows"), [("input", 2), ("state", 2), ("computed", 4)])
def test_a_table_counts_only_the_rows_in_use(ids, rows):
    graph, values, state = Graph(), [7, 7, 3, -1], State("ids", i32, (4,))
    given = graph.input("ids", i32, (4,))
    chosen = {"input": given, "state": graph.tensor(state), "computed": given + 0}[ids]
    table = graph.tensor(Weight.from_array("table", np.ones((100, 32)), dtypes.q8_0))
    graph.output("y", ops.gather_rows(table, chosen))
    with Scheduler("reference") as scheduler, Profile(scheduler) as profile:
        scheduler.write(state, values)
        scheduler.compile(graph).run({"ids": values})
    (span,) = (span for span in profile.spans if span.name == "gather_rows")
    assert (span.flops, span.bytes) == (0, rows * 34 + 4 * 4 + 4 * 4 * 32)


def test_a_failed_run_raises_from_its_result_and_the_next_works():
    with Scheduler(Faulty(reference(), run=1)) as scheduler, Profile(scheduler):
        plan = scheduler.compile(network())
        run = plan.submit(X)
        with pytest.raises(DeviceError, match="simulated"):
            run.result()
        assert plan.run(X)["y"].shape == (4, 32)


def test_a_profile_waits_for_earlier_runs_and_lets_go_of_plans():
    with Scheduler(Lazy(reference())) as scheduler:
        plan = scheduler.compile(network())
        earlier, expected = plan.submit(X), plan.run(X)
        pending = plan.submit(X)
        with Profile(scheduler) as profile:
            with pytest.raises(InputError, match="already"), Profile(scheduler):
                pass
            plan.run({"x": -X["x"]})
            np.testing.assert_equal([earlier.result(), pending.result()], [expected] * 2)
            gone, plan = weakref.ref(plan), None
            gc.collect()
            assert gone() is None
        count = len(profile.spans)
        scheduler.compile(network()).run(X)
        assert len(profile.spans) == count == 10


def test_after_a_profile_a_run_does_no_more_than_before(needs_cpu):
    with Scheduler("cpu") as scheduler:
        short, long = (scheduler.compile(network(layers)) for layers in (1, 8))
        for plan in short, long:
            plan.run(X)
        before = lines_run(long.run, X)
        with Profile(scheduler):
            long.run(X)
        long.run(X)  # This closes the timed programs.
        assert lines_run(long.run, X) == before == lines_run(short.run, X)


def test_the_trace_has_a_track_for_each_device_on_which_nothing_overlaps():
    fast_clock = Reporting([Timing((0,), 0, 0.015)])
    scheduler = Scheduler(MatmulOnly(fast_clock), "reference")
    with scheduler, Profile(scheduler) as profile, profile.section("step"):
        scheduler.compile(network()).run(X)
    events = json.loads(json.dumps(profile.trace(), allow_nan=False))["traceEvents"]
    tracks = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert sorted(tracks.values()) == ["host", "npu", "reference"]
    complete = [x for x in events if x["ph"] == "X"]
    assert [(x["name"], tracks[x["tid"]]) for x in complete] == [
        (span.name, profile.devices[span.device]) for span in profile.spans
    ]
    assert next(x["dur"] for x in complete if x["name"] == "matmul") <= 1.5e4
    assert max(x["dur"] for x in complete) > 1.5e3  # The seconds of the device are in microseconds.
    for track in tracks:
        moments = [t for x in complete if x["tid"] == track for t in (x["ts"], x["ts"] + x["dur"])]
        assert moments == sorted(moments)
    stack, marks = [], [x for x in events if x["ph"] in "BE"]
    for mark in marks:
        if mark["ph"] == "B":
            stack.append(mark["name"])
            assert stack in (
                ["step"],
                ["step", "compile"],
                ["step", "run"],
                ["step", "run", "launch"],
            )
        else:
            assert stack.pop() == mark["name"]
    assert not stack
    assert [x["ts"] for x in marks] == sorted(x["ts"] for x in marks)
