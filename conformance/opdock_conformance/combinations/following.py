"""Judges the later steps of a program, each on the operands that the device really had."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opdock import ops
from opdock.backend import Array, Device, Precision
from opdock.dtypes import f32
from opdock_conformance.calls import Call, CallRunner, Expectations
from opdock_conformance.cases import ViolationError
from opdock_conformance.operands import Operand

Direction = Callable[[Array, int], Array | int]
"""Gives a sign for each column of the operand with this position."""

_TAME = 1e-11, 1e8
"""The magnitudes of the operands for which the contract fixes a result, besides 0."""
_TAME_IN_BLOCKS = 6e4
"""A larger value may overflow the f16 scale of a block that stores it."""
_EXCERPTS = 2, 3, 4, 6
_ULP = float(np.finfo(np.float32).eps)


class FollowerError(Exception):
    """A later step is wrong. `excerpts` are the last few steps up to it, each as a program."""

    def __init__(self, violation: ViolationError, excerpts: Sequence[Sequence[Call]]) -> None:
        self.violation, self.excerpts = violation, excerpts


def judge_followers(
    runner: CallRunner, device: Device, first: Call, expected: Expectations, later: Sequence[Call]
) -> None:
    """Hold each of the `later` calls to its bound. `device` is for running a wrong one alone."""
    sources = _sources(first, expected)
    for number, call in enumerate(later, 2):
        precision, results = runner.precision(call), runner.results(call)
        actual = _as_it_ran(runner, call, sources)
        expected = actual.expectations(precision)
        # NaN does not carry through a ranking, so one of wild values cannot be judged in part.
        if call.op is not ops.top_k or not np.isnan(actual.flat()["x"].values()).any():
            try:
                try:
                    actual.hold_to(expected, results)
                except ViolationError:
                    moved = (_as_it_ran(runner, call, sources, x) for x in _directions(call))
                    actual.hold_to(_widened(expected, moved, precision), results)
            except ViolationError as violation:
                if isinstance(alone := actual.attempt(device), ViolationError):
                    alone.culprit, alone.smaller = call.subject, actual
                    alone.add(f"in step {number}, {call.heading()}, which is wrong alone too")
                    raise alone from None
                violation.add(f"in step {number}, {call.heading()}, which is right alone")
                steps = [first, *later][:number]
                ends = [_excerpt(runner, steps, n) for n in _EXCERPTS if n < number]
                raise FollowerError(violation, ends) from None
        sources |= _sources(call, expected)


def _excerpt(runner: CallRunner, steps: Sequence[Call], count: int) -> list[Call]:
    """The last `count` steps, whose operands hold what the steps before them stored."""
    written = (x for call in steps[:-count] for each in call.targets().values() for x in each)
    earlier = {id(x.parent) for x in written}

    def filled(x: Operand) -> Operand:
        return runner.now(x) if id(x.parent) in earlier else x

    return [call.map(filled) for call in steps[-count:]]


def _sources(call: Call, expected: Expectations) -> dict[int, tuple[Operand, Array | None]]:
    """By its parent's id, each place that the call writes, with its bound if it is an output."""
    return {
        id(x.parent): (x, expected[name][1] if x in call.outputs else None)
        for name, target in call.targets().items()
        for x in target
    }


def _directions(call: Call) -> Iterator[Direction]:
    """Ways to move operands, such that any two values of a row, or of two operands, part in one."""
    yield lambda columns, operand: 1
    yield lambda columns, operand: -1
    yield lambda columns, operand: (-1) ** operand
    for bit in range(max(x.layout.shape[-1] for x in call.flat().values()).bit_length()):
        yield partial(lambda bit, columns, operand: (-1) ** (columns >> bit & 1), bit)


def _as_it_ran(
    runner: CallRunner,
    call: Call,
    sources: dict[int, tuple[Operand, Array | None]],
    direction: Direction | None = None,
) -> Call:
    """The call on what earlier steps stored, each value moved in `direction` by its bound.

    A wild value becomes NaN, which leaves open every result that depends on it.
    """
    in_blocks = call.op.writes_tables and call.types[0].block > 1
    largest = _TAME_IN_BLOCKS if in_blocks else _TAME[1]

    def stored(x: Operand) -> Operand:
        source, bound = sources.get(id(x.parent), (x, None))
        position = [*call.flat().values(), x].index(x)
        x = runner.now(x) if id(x.parent) in sources else x
        parent = x.parent.copy()
        if x.dtype.numpy is not None and x.dtype.numpy.kind == "f" and 0 not in source.layout.shape:
            view = source.layout.blocks(x.dtype, parent).view(x.dtype.numpy)
            least = max(_TAME[0], float(np.finfo(view.dtype).smallest_normal))
            size = abs(view.astype(np.float32))
            wild = ~(size <= largest) | ((size < least) & (size > 0))
            view[wild.any(axis=-1) if in_blocks else wild] = np.nan  # Values share their scales.
            if direction and bound is not None and x.dtype is f32:
                signs = direction(np.arange(view.shape[-1]), position)
                view += signs * (bound + 2 * _ULP * size)
        return replace(x, parent=parent)

    return replace(call.map(stored), free_nans=True)


def _widened(expected: Expectations, moved: Iterable[Call], precision: Precision) -> Expectations:
    """A fused kernel may use a result before it rounds it, as a fused multiply-add does."""
    effects: dict[str, Array] = {name: np.zeros(x.shape) for name, (x, _) in expected.items()}
    for call in moved:
        for name, (x, _) in call.expectations(precision).items():
            effects[name] = np.fmax(effects[name], abs(x - expected[name][0]))
    # Many values may be off at once, of which each direction has only half the worse way.
    return {name: (x, bound + 2 * effects[name]) for name, (x, bound) in expected.items()}
