"""The arrays cover what they claim, and each row's case has the levels that the row names."""

import itertools
import math

import pytest

from opdock import ops
from opdock_conformance import search
from opdock_conformance.calls import Call
from opdock_conformance.combinations import sizes
from opdock_conformance.combinations.covering import Dimension, Space
from opdock_conformance.combinations.dimensions import PLACE, SIZE, Row, layout_of
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.strategies import STRATEGIES

BY_OP = {each.op: each for each in STRATEGIES}


def combinations(rows, strength):
    return {each for row in rows for each in itertools.combinations(row.items(), strength)}


@pytest.mark.parametrize("strength", [2, 3])
def test_an_array_has_just_the_combinations_of_the_rows_that_are_allowed(strength):
    dimensions = [
        Dimension(name, tuple("01234"[:n]))
        for name, n in zip("abcde", (3, 5, 4, 2, 3), strict=True)
    ]
    clashes = {
        ("a", "1", "b", "2"),
        ("a", "2", "b", "2"),
        ("a", "0", "c", "3"),
        ("d", "1", "e", "2"),
    }
    space = Space(
        dimensions,
        lambda x, y: (*x, *y) in clashes,
        lambda x, y: (x, y) == (("b", "4"), ("c", "1")),
    )
    every = (
        dict(zip("abcde", x, strict=True))
        for x in itertools.product(*(x.levels for x in dimensions))
    )
    allowed = [
        row for row in every if not any((*x, *y) in clashes for x, y in combinations([row], 2))
    ]
    rows = space.cover(strength, "a seed")
    assert all(row in allowed for row in rows)
    assert combinations(rows, strength) == combinations(allowed, strength)
    assert len(rows) < len(allowed)


def rows_of(op, profile, seed=0):
    draws = (each for x in SUBJECTS if x.op == op.name for each in search.draws(x, profile, seed))
    return [each for each in draws if isinstance(each, search.RowDraw)]


@pytest.mark.parametrize(
    "op",
    [pytest.param(x, marks=() if x is ops.softmax else pytest.mark.slow) for x in ops.ALL],
    ids=str,
)
def test_standard_runs_every_valid_pair(op):
    draws = rows_of(op, "standard")
    for family in set(BY_OP[op].families.values()):
        rows = [each.row.levels for each in draws if each.family is family]
        assert not list(family.space.missing(rows, 2))
    assert list(family.space.missing(rows[:100], 2))


@pytest.mark.slow
def test_deep_runs_every_valid_triple():
    rows = [each.row.levels for each in rows_of(ops.softmax, "deep")]
    assert not list(BY_OP[ops.softmax].families[""].space.missing(rows, 3))


def test_a_deeper_profile_starts_with_a_shallower_ones_cases():
    subject = next(x for x in SUBJECTS if str(x) == "ops/softmax")
    quick, standard = (search.draws(subject, x, 0) for x in ("quick", "standard"))
    assert standard[: len(quick)] == quick


def is_so(kind, layout):
    strides, last = layout.strides, layout.strides[-1]
    outer = [stride for n, stride in zip(layout.shape[:-1], strides, strict=False) if n > 1]
    return {
        "padded": layout.size - layout.offset > math.prod(layout.shape) + 64,
        "transposed": any(stride < last for stride in outer),
        "permuted": outer != sorted(outer, reverse=True),
        "stepped": layout.size >= 2 * math.prod(layout.shape),
        "broadcast": 0 in strides,
    }[kind]


def test_the_operands_of_an_array_have_their_rows_layouts():
    subject, seen = next(x for x in SUBJECTS if str(x) == "ops/rms_norm"), set()
    for draw in search.draws(subject, "standard", 0):
        if (kind := draw.row.levels[layout_of("x")]) != "dense":
            case = draw.case()
            assert is_so(kind, getattr(case, "call", case).operands["x"].layout), draw
            seen.add(kind)
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("size", "place", "extent"),
    [
        ("N from 17 to 128", sizes.HIGHEST, 128),
        ("N from 129 to 256", sizes.LOWEST, 129),
        ("N from 32,769 to 65,536", sizes.LOWEST, 32769),
        ("N past 65,536", sizes.LOWEST, 65537),
    ],
)
def test_an_axis_is_at_its_limit_while_the_others_are_a_models(size, place, extent):
    levels = {SIZE: size, PLACE.name: place, "the other axes": sizes.PREFILL}
    row = Row(BY_OP[ops.matmul].families["q4_0"].space.plain(levels))
    call = search.RowDraw("matmul", row, "a key").case()
    assert isinstance(call, Call)
    (m, k), (n, _) = (call.operands[name].layout.shape for name in "ab")
    assert (n, m % 16, k % 64, call.operands["b"].is_weight) == (extent, 0, 0, True)
