"""`opdock diff` on devices that use the interface's freedoms, such as graph compilers."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from opdock import InputError, OutOfMemoryError, UnavailableError, dtypes, open_device, ops
from opdock.backend import (
    Buffer,
    CallList,
    Dataflow,
    Declined,
    NumpyBuffer,
    Precision,
    Supported,
    View,
    dataflows,
)
from opdock.simulated import Wrapper
from opdock_conformance.real_models import bisection
from opdock_conformance.real_models.memory import Snapshot, Weights
from opdock_llm.measuring.diff import agrees

pytestmark = pytest.mark.usefixtures("needs_cpu")


def change(view, edit):
    memory = view.buffer.read(0, view.end)
    view.store(memory, edit(np.array(view.load(memory))))
    view.buffer.write(0, memory)


class Stepwise(Wrapper):
    """`cpu`, with a program for each step, and a hook after each."""

    def __init__(self):
        super().__init__(open_device("cpu", threads=1))

    def packing(self, step, weight):
        return None

    def fuse(self, steps):
        return ()

    def compile(self, steps):
        calls = []
        for at, step in enumerate(steps):
            program = self.inner.compile([step])
            calls += lambda program=program: program.run().wait(), partial(self.after, steps, at)
        return CallList(calls)

    def after(self, steps, at):
        pass


class GraphCompiler(Stepwise):
    """Leaves NaN in place of each inner value. `edit` changes those of `op` as they pass on."""

    def __init__(self, op=None, edit=None):
        super().__init__()
        self.op, self.edit, self.graphs = op, edit, 0

    def after(self, steps, at):
        if not isinstance(steps, Dataflow):
            return
        if steps[at].op is self.op and not steps.value(out := steps[at].outputs[0]).live_out:
            change(out, self.edit)
        if at == len(steps) - 1:
            self.graphs += 1
            (graph,) = dataflows(steps)
            written = [view for step in graph for view in step.writes]
            kept = Snapshot(view for view in written if graph.value(view).live_out)
            for view in written:
                view.buffer.write(view.offset, np.full(view.end - view.offset, 0xFF, np.uint8))
            kept.restore()


@pytest.fixture
def diff(tiny_llama, capsys):
    """Gives what `diff` printed if it failed, and else nothing."""

    def run(device, model=None, prompt="abc"):
        with device:
            right = agrees(device, model or tiny_llama(), prompt, kv_type="f16", quant=None)
        shown = capsys.readouterr().out
        return "" if right else shown

    return run


def test_a_graph_compiler_need_not_store_inner_values(diff):
    assert not diff(device := GraphCompiler())
    assert device.graphs > 2  # Two are those of the undisturbed run.


def test_a_fault_that_needs_an_inner_value_is_bisected(diff):
    shown = diff(GraphCompiler(ops.glu, lambda x: x * 1.01))
    assert "at 2 steps as one program" in shown
    assert [x.split()[1][:3] for x in shown.splitlines() if "| " in x] == ["glu", "mat"]
    assert "wrong only as a graph" in shown


def test_inner_values_may_be_off_by_what_their_step_declares(diff):
    """The error is too large for the slack, and for the bound of the step that reads it."""

    class Narrow(GraphCompiler):
        def supports(self, step):
            answer = super().supports(step)
            return replace(answer, precision=Precision("bf16")) if step.op is ops.glu else answer

    assert not diff(Narrow(ops.glu, lambda x: x * (1 + 2.0**-8)))


def test_a_result_may_be_passed_on_before_it_is_rounded(diff):
    class Forwarding(Stepwise):
        def supports(self, step):
            rounds = step.op is ops.glu
            return (
                Supported(precision=Precision(result="bf16")) if rounds else super().supports(step)
            )

        def after(self, steps, at):
            for step in steps[max(0, at - 1) : at + (at == len(steps) - 1)]:
                if step.op is ops.glu:
                    change(step.outputs[0], lambda x: dtypes.bf16.decode(dtypes.bf16.encode(x)))

    assert not diff(Forwarding())


def test_a_last_bit_that_tips_the_caches_rounding_is_no_fault(diff):
    device = GraphCompiler(ops.rope, lambda x: x * (1 + 2.0**-21))
    assert not diff(device, prompt="the quick brown fox")


def test_supports_is_asked_as_the_planner_asks_it(diff):
    class Picky(Stepwise):
        def supports(self, step):
            if step.workspace or any(id(view.buffer) in real for view in step.views):
                return Declined("this is no step of a plan")
            answer = super().supports(step)
            return replace(answer, workspace=answer.workspace + 64)

        def allocate(self, size, purpose):
            buffer = super().allocate(size, purpose)
            real[id(buffer)] = buffer
            return buffer

    real = {}
    assert not diff(Picky())


def test_an_input_that_did_not_arrive_is_found(diff):
    class Lossy(Stepwise):
        def allocate(self, size, purpose):
            buffer = super().allocate(size, purpose)
            if purpose == "input":
                write = buffer.write
                buffer.write = lambda offset, data: write(offset, np.r_[data[:1] ^ 1, data[1:]])
            return buffer

    assert "at writing a batch's inputs\n  `read` gives 1 other" in diff(Lossy())


def test_a_lack_of_memory_is_no_wrong_step(diff):
    class Full(Stepwise):
        def compile(self, steps):
            raise OutOfMemoryError("another program took it")

    with pytest.raises(UnavailableError, match="another program took it"):
        diff(Full())


def test_a_model_that_overflows_everywhere_is_not_the_devices_fault(diff, tiny_llama):
    huge = np.random.default_rng(0).normal(0, 1e6, (32, 64)).astype(np.float32)
    with pytest.raises(InputError, match="try --kv-type f32"):
        diff(Stepwise(), tiny_llama(tensors={"blk.0.attn_v.weight": huge}))


def test_a_buffer_may_be_frozen():
    @dataclass(frozen=True)
    class Frozen(Buffer):
        written: list

        def write(self, offset, data):
            self.written.append(offset)

        read = close = None

    Weights().add(buffer := Frozen([]))
    buffer.write(3, np.zeros(1, np.uint8))
    assert buffer.written == [3]


@pytest.mark.parametrize(
    ("dtype", "alone", "together"),
    [(dtypes.f32, [-np.inf, 1], [-np.inf, 2]), (dtypes.i32, [9, 150_000], [8, 150_000])],
    ids=["beside a mask", "an index"],
)
def test_a_large_neighbour_hides_no_difference(dtype, alone, together):
    view = View.dense(NumpyBuffer(8), 0, dtype, (1, 2))

    def holding(values):
        view.buffer.write(0, dtype.encode(np.array(values)))
        return Snapshot([view])

    departure = bisection._Departure(holding(together), holding(alone), [], False)
    with np.errstate(all="ignore"):
        assert bisection._far(view, departure, 2.0**-10)


def test_logits_of_which_nothing_is_left_fail_whatever_was_declared(tiny_llama, capsys):
    class Loose(Stepwise):
        def supports(self, step):
            answer, loose = super().supports(step), Precision(result="f16", saturates=True)
            return replace(answer, precision=loose) if step.op is ops.matmul else answer

    with Loose() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr("opdock_llm.measuring.diff._LOST", 1e-12)
        assert not agrees(device, tiny_llama(), None, kv_type="f32", quant=None)
    assert "does not suit the numerics of cpu: f32; f32, f16 results" in capsys.readouterr().out
