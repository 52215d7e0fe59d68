"""An accelerator is judged on what it accepts, however little that is."""

from dataclasses import replace

import pytest

from opdock import ops
from opdock.backend import Declined, Fence, Supported
from opdock_conformance import search
from opdock_conformance.cases import ViolationError
from opdock_conformance.interpreter import Interpreter, Script, load, store
from opdock_conformance.layers import SUBJECTS


class Picky(Interpreter):
    """Has only dense f32 matmuls of 24 rows, with N and K in 64s, and K up to 512."""

    def __init__(self):
        super().__init__()
        self._info = replace(self._info, accelerator=True, batch_sizes=(24,))
        self.shapes = set()

    def supports(self, step):
        dense = all(x.strides == (x.shape[-1], 1) and x.dtype.name == "f32" for x in step.views)
        if step.op is not ops.matmul or not dense:
            return Declined("it has no such kernel")
        (m, k), (n, _) = (x.shape for x in step.inputs)
        return Supported() if m == 24 and 0 < k <= 512 and not (n | k) % 64 else Declined("shape")

    def execute(self, step):
        self.shapes.add(step.inputs[1].shape)
        super().execute(step)


PICKY = Picky()
"""The suite remembers what a device accepts, so tests that change nothing share one."""


def answers(device, name, profile="quick"):
    subject = next(x for x in SUBJECTS if str(x) == name)
    for draw in search.draws(subject, profile, 0):
        if isinstance(draw, search.Draw):
            draw = search.Refitted(name, draw.key, 1) if device.info.accelerator else draw.case()
        yield draw.attempt(device)


def first_violation(device, name):
    return next((x for x in answers(device, name) if isinstance(x, ViolationError)), None)


def test_most_cases_are_fitted_to_it_up_to_its_limits():
    outcomes = [*answers(device := Picky(), "ops/matmul f32")]
    assert sum(x.route == "native" for x in outcomes) > 0.7 * len(outcomes)
    assert len(device.shapes) > 8
    assert max(k for _, k in device.shapes) == 512
    assert any("the layout of a" in x.unmet for x in outcomes)


@pytest.mark.parametrize(
    "name",
    [
        "protocol/dialogue",
        "protocol/queued runs",
        "protocol/rebuilt matmul",
        "protocol/handles",
        "limits/out of memory",
        "claims/description",
        "claims/repeats matmul",
        "graphs/chains",
        "models/full",
    ],
)
@pytest.mark.slow
def test_the_other_layers_run_on_it(name):
    outcomes = [*answers(PICKY, name, "quick" if "chains" in name else "first use")]
    assert not [x for x in outcomes if isinstance(x, ViolationError)]
    assert {x.route for x in outcomes} & {"native", "converted"}


def test_one_that_takes_only_a_models_widths_is_judged_on_those():
    class Wide(Picky):
        def supports(self, step):
            is_wide = step.op is ops.matmul and step.inputs[0].shape[-1] in (768, 2048)
            return Supported() if is_wide else Declined("shape")

    device = Wide()
    assert "native" in {x.route for x in answers(device, "ops/matmul f32", "first use")}
    assert {shape[-1] for shape in device.shapes} <= {768, 2048}


def test_an_op_that_it_lacks_is_declined():
    assert {x.route for x in answers(PICKY, "ops/softmax", "first use")} == {"declined"}


def test_one_that_accepts_nothing_fails():
    (device := Picky()).supports = lambda step: Declined("it is switched off")
    assert "accepts no call" in str(first_violation(device, "claims/description"))


def test_only_an_accelerator_may_decline_a_mandatory_step():
    device = Picky()
    device._info = replace(device._info, accelerator=False)
    assert "which is mandatory" in str(first_violation(device, "ops/matmul f32"))


class LosesLateTerms(Picky):
    def execute(self, step):
        a, b = (load(x)[:, :448] for x in step.inputs)
        store(step.outputs[0], a @ b.T)


def test_a_failure_brings_the_case_that_ran():
    case = first_violation(LosesLateTerms(), "ops/matmul f32").smaller
    assert isinstance(case.attempt(LosesLateTerms()), ViolationError)
    assert case.attempt(Picky()).route == "native"


class RunsOnlyWhatIsWaitedFor(Picky):
    def launch(self, steps):
        run = super().launch

        class Late(Fence):
            def wait(self, timeout=None):
                run(steps)

        return Late()


def test_its_runs_must_keep_their_order():
    violation = first_violation(RunsOnlyWhatIsWaitedFor(), "protocol/queued runs")
    assert "a wait for the last alone" in str(violation)


class Storing(Interpreter):
    """Its stored programs hold nothing, or with `bakes` the bytes of each step's first operand."""

    bakes, holds = False, 0

    def compile(self, steps):
        program = Script(lambda: self.launch(steps))
        first = steps[0].operands[-1][0]
        program.serialize = lambda: first.buffer.bytes.tobytes() * self.bakes
        program.memory_used = lambda: self.holds
        return program

    def deserialize(self, steps, data):
        def launch():
            steps[0].operands[-1][0].buffer.bytes[: len(data)] = list(data)
            return self.launch(steps)

        return Script(launch)

    def program_memory(self, steps):
        return 1000


def test_a_stored_program_must_hold_no_contents():
    assert {x.route for x in answers(Storing(), "claims/stored programs")} == {"native"}
    (device := Storing()).bakes = True
    assert "from `deserialize`" in str(first_violation(device, "claims/stored programs"))


def test_a_program_must_hold_no_more_than_was_foreseen():
    (device := Storing()).holds = 1001
    assert "`program_memory` gave 1,000" in str(first_violation(device, "ops/softmax"))
