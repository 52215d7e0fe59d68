"""Judges whole graphs, whose error no one op's bound describes.

The oracle runs the graph with every result perturbed at random by one to two times its op's bound.
A device may be twice as far from the reference as that moves any element of an output.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from opdock import Note, dtypes
from opdock.backend import Array, Device, Precision, Step
from opdock_conformance.cases import NotRunError, ViolationError
from opdock_conformance.interpreter import Interpreter, bytes_of, load
from opdock_conformance.judge import judge, tolerance
from opdock_conformance.numerics import Declaration, of_op

Outputs = Mapping[str, Array]

_PERTURBED_RUNS = (1, 32)
"""How many perturbed runs set the bound at first, and how many more before a failure stands."""
_MARGIN = 2
_LARGEST = 3e4
"""A graph with a larger intermediate is ill-scaled, and might overflow an f16 cache."""
_HALF = Precision("f16")


class _Exact(Interpreter):
    def execute(self, step: Step) -> None:
        super().execute(step)
        outputs = (load(x) for x in step.outputs if x.dtype is dtypes.f32)
        if not all((abs(x) < _LARGEST).all() for x in outputs):
            raise NotRunError("empty")


class _Perturbed(Interpreter):
    def __init__(
        self, declared: Collection[Declaration], notes: Collection[Note], seed: int
    ) -> None:
        super().__init__()
        self._rng = np.random.default_rng(seed)
        self._float = functools.cache(lambda op: of_op(op, declared, notes))
        int8 = [each.precision for each in declared if each.precision.block]
        self._int8 = Precision.loosest(int8) if int8 else None

    def execute(self, step: Step) -> None:
        operands, precision = step.load(bytes_of), self._float(step.op)
        # The bound has every rounding of a long sum at its worst, which would hide too much when
        # operands are as coarse as int8 or bf16. So those are perturbed in its place.
        if self._int8 and step.op.admits(self._int8, step.types):
            at = len(step.tables)
            operands[at] = self._perturb(operands[at], self._int8.activation_error(operands[at]))
        if step.op.compute_bound and (precision.kind, precision.accumulator) == ("bf16", "f32"):
            for at, x in enumerate(operands):
                if x.dtype.kind == "f":
                    operands[at] = self._perturb(x, precision.operand_error(x))
            precision = replace(precision, kind="f32")
        bounds = tolerance(step.op, operands, step.types, step.attrs, precision)
        results = list(step.op.evaluate(operands, step.attrs))
        for at, (first, *_) in enumerate(step.results):
            if first.dtype is not dtypes.i32:
                # A value that is slightly off may round to the next f16.
                cast = _HALF.weight_error(results[at]) * (first.dtype is dtypes.f16)
                results[at] = self._perturb(results[at], bounds[at] + cast)
        step.store(bytes_of, results)

    def _perturb(self, x: Array, error: Array) -> Array:
        noise = self._rng.uniform(-1, 1, x.shape)
        return np.asarray(x + error * (noise + np.sign(noise)))


def reference(play: Callable[[Device], Outputs]) -> Outputs:
    return play(_Exact())


def hold_to(
    expected: Outputs,
    got: Outputs,
    play: Callable[[Device], Outputs],
    declared: Collection[Declaration],
    notes: Collection[Note],
) -> float:
    """Judge `got`, which came from plans with these `notes`.

    Returns the worst error as a fraction of its bound.
    """
    moved, seeds = dict.fromkeys(expected, 0.0), iter(range(sum(_PERTURBED_RUNS)))

    def worst_after(runs: int) -> float:
        for _ in range(runs):
            for name, perturbed in play(_Perturbed(declared, notes, next(seeds))).items():
                moved[name] = max(
                    moved[name], float(abs(perturbed - expected[name]).max(initial=0))
                )
        return max(
            judge(name, got[name], values, np.array(_MARGIN * moved[name]), [dtypes.f32])
            for name, values in expected.items()
        )

    try:
        worst = worst_after(_PERTURBED_RUNS[0])
    except ViolationError:
        worst = worst_after(_PERTURBED_RUNS[1])
    # Narrow sums have so wide a bound that a long graph may pass with any result.
    if any(each.precision.accumulator != "f32" for each in declared) and any(
        _MARGIN * moved[name] > abs(values).max(initial=0) / 2 for name, values in expected.items()
    ):
        raise NotRunError("empty")
    return worst
