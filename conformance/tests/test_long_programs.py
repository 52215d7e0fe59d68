"""Programs of hundreds of steps, each of which is judged by itself."""

from opdock import ops
from opdock.backend import Declined, Supported
from opdock_conformance import search
from opdock_conformance.cases import Outcome, ViolationError
from opdock_conformance.interpreter import Interpreter, load, store
from opdock_conformance.layers import SUBJECTS

SUBJECT = next(x for x in SUBJECTS if x.name == "long programs")


def test_one_stays_long_on_a_device_with_only_the_mandatory_types():
    class Forgetful(Interpreter):
        def supports(self, step):
            return Supported() if step.mandatory else Declined("it is optional")

        def launch(self, steps):
            return super().launch(steps[:60])

    for case in search.cases(SUBJECT, "quick", 0):
        assert isinstance(case.attempt(Forgetful()), ViolationError)


def test_a_failure_is_cut_to_the_steps_that_it_needs():
    class WrongWhenFused(Interpreter):
        before = None

        def launch(self, steps):
            self.before = None
            return super().launch(steps)

        def execute(self, step):
            super().execute(step)
            if self.before is ops.matmul and step.attrs.get("kind") == "add":
                store(step.outputs[0], load(step.outputs[0]) + 1)
            self.before = step.op

    answers = (case.attempt(WrongWhenFused()) for case in search.cases(SUBJECT, "quick", 0))
    smaller = next(x.smaller for x in answers if isinstance(x, ViolationError) and x.smaller)
    assert [x.op for x in (smaller.call, *smaller.followers)] == [ops.matmul, ops.binary]
    assert isinstance(smaller.attempt(WrongWhenFused()), ViolationError)
    assert isinstance(smaller.attempt(Interpreter()), Outcome)
