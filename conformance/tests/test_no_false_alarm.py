"""Devices that are unusual but right must pass whatever goes on around a call."""

import numpy as np
import pytest

from opdock import UnavailableError, open_device, ops
from opdock.backend import Declined, Precision, Supported
from opdock.dtypes import f32
from opdock_conformance import search
from opdock_conformance.cases import Outcome, ViolationError
from opdock_conformance.combinations import scenarios
from opdock_conformance.combinations.dimensions import VARIANT, Row
from opdock_conformance.combinations.scenarios import ELSEWHERE, RACED
from opdock_conformance.interpreter import Interpreter, bytes_of, store
from opdock_conformance.strategies import STRATEGIES


def answers(device, op, variant, levels, extents, count=12):
    space = next(x for x in STRATEGIES if x.op is op).families[variant].space
    row = Row(space.plain({VARIANT: variant, **levels}), extents)
    return [search.RowDraw(op.name, row, str(key)).attempt(device) for key in range(count)]


def violations(*arguments):
    return [str(x) for x in answers(*arguments) if isinstance(x, ViolationError)]


class Fusing(Interpreter):
    """Stores each result, but gives the next step the one that it has not yet rounded."""

    def launch(self, steps):
        self.unrounded = {}
        return super().launch(steps)

    def execute(self, step):
        operands = step.load(bytes_of)
        for at, view in enumerate(step.inputs, len(step.tables)):
            operands[at] = self.unrounded.get(view, operands[at])
        results = step.op.evaluate(operands, step.attrs)
        step.store(bytes_of, results)
        if step.op is ops.binary and step.outputs[0].dtype is f32:
            self.unrounded[step.outputs[0]] = results[0]


@pytest.mark.parametrize("consumer", ["a reduction", "a norm", "an add"])
def test_a_fused_step_may_use_an_unrounded_result(consumer):
    levels = {"the consumer": consumer, "the values": "one sign"}
    assert not violations(Fusing(), ops.binary, "add f32", levels, {"rows": 9, "columns": 64}, 25)


class HalfForStrided(Interpreter):
    """Takes blocks only beside dense activations, and floats at half precision."""

    def supports(self, step):
        if step.op is not ops.matmul:
            return Supported()
        if step.types[1].block == 1:
            return Supported(precision=Precision("f16"))
        return Supported() if step.inputs[0].strides[-1] == 1 else Declined("it is strided")

    def execute(self, step):
        if step.op is ops.matmul and step.types[1].block == 1:
            a, b = (x.astype(np.float16).astype(float) for x in step.load(bytes_of))
            return store(step.outputs[0], a @ b.mT)
        return super().execute(step)


def test_a_follower_of_the_same_op_does_not_set_the_calls_precision():
    levels = {"the layout of a": "stepped", "the consumer": "a matmul", "the values": "small"}
    assert not violations(HalfForStrided(), ops.matmul, "q8_0", levels, {"M": 3, "N": 32, "K": 64})


def test_memory_that_the_history_took_is_not_held_against_a_device():
    with open_device("reference+capped=1") as device:
        (answer,) = answers(
            device, ops.softmax, "", {"the history": ELSEWHERE}, {"rows": 80, "columns": 1024}, 1
        )
    assert answer == Outcome("too large")


def test_a_device_with_one_handle_runs_the_rest_of_a_row():
    def refuse():
        raise UnavailableError("it is in use")

    (device := Interpreter()).opener = refuse
    (answer,) = answers(
        device, ops.softmax, "", {"the handle": RACED}, {"rows": 2, "columns": 3}, 1
    )
    assert (answer.route, answer.declined) == ("native", RACED)


def test_a_race_ends_in_time_for_a_slow_device(monkeypatch):
    launches = []

    class Rival(Interpreter):
        def launch(self, program):
            launches.append(program)
            return super().launch(program)

    monkeypatch.setattr(scenarios, "_RACE_SECONDS", 0)
    (device := Interpreter()).opener = Rival
    assert not violations(
        device, ops.softmax, "", {"the handle": RACED}, {"rows": 2, "columns": 3}, 1
    )
    assert len(launches) == 1
