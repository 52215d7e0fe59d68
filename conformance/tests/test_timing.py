"""`claims/timing` passes true timings, and fails each kind of false one."""

import time
from dataclasses import replace
from functools import partial

import pytest

from opdock import open_device
from opdock.backend import Declined, TimedCallList
from opdock_conformance import search
from opdock_conformance.cases import ViolationError
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.layers.timing import SUBJECTS


class Timed(Interpreter):
    def __init__(self, change=list, skips=False):
        super().__init__()
        self._change, self._skips = change, skips

    def compile_timed(self, steps):
        def call(step):
            time.sleep(0.001)  # So that a wrong unit cannot hide within a tick of the clock.
            if not (self._skips and step is steps[-1]):
                self.execute(step)

        program = TimedCallList(partial(call, step) for step in steps)
        true = program.timings
        program.timings = lambda: self._change(true())
        return program


class Old(Interpreter):
    interface = (1, 0)

    def compile_timed(self, steps):
        raise AssertionError("this is a method of its own")


def without_the_last(timings):
    return timings[:-1]


def twice(timings):
    return [*timings, timings[-1]]


def backwards(timings):
    return [x._replace(start=x.stop, stop=x.start) for x in timings]


def all_from_the_start(timings):
    return [x._replace(start=timings[0].start) for x in timings]


def in_milliseconds(timings):
    return [x._replace(start=1000 * x.start, stop=1000 * x.stop) for x in timings]


def outcomes(device):
    return [case.attempt(device) for case in search.cases(*SUBJECTS, "quick", 0)]


@pytest.mark.parametrize("name", ["reference", "cpu", "cpu+lazy"])
def test_true_timings_pass(name, needs_cpu):
    with open_device(name) as device:
        assert {getattr(x, "route", x) for x in outcomes(device)} == {"native"}


class Unwilling(Timed):
    @property
    def info(self):
        return replace(super().info, accelerator=True)

    def supports(self, step):
        return Declined("not this one")


@pytest.mark.parametrize(
    ("device", "route"),
    [(Timed, "native"), (Interpreter, "declined"), (Old, "declined"), (Unwilling, "declined")],
)
def test_it_is_skipped_where_no_step_is_timed(device, route):
    assert {getattr(x, "route", x) for x in outcomes(device())} == {route}


@pytest.mark.parametrize(
    ("device", "symptom"),
    [
        (partial(Timed, without_the_last), "is in 0 of its timings"),
        (partial(Timed, twice), "is in 2 of its timings"),
        (partial(Timed, backwards), "not after its stop"),
        (partial(Timed, all_from_the_start), "starts before the one before it"),
        (partial(Timed, in_milliseconds), "from launch to fence"),
        (partial(Timed, skips=True), "run 0"),
    ],
)
def test_a_false_timing_or_a_wrong_result_fails(device, symptom):
    assert any(symptom in str(x) for x in outcomes(device()) if isinstance(x, ViolationError))
