"""Hypothesis, set up so that each case depends on its key and on nothing else."""

import functools
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from opdock.backend import Device
from opdock_conformance import catalog
from opdock_conformance.accelerators.menus import Fitting, menus_of
from opdock_conformance.calls import Call
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError
from opdock_conformance.combinations import rows
from opdock_conformance.combinations.dimensions import SIZE, VARIANT, Family, Row
from opdock_conformance.combinations.scenarios import Scenario
from opdock_conformance.drawing import Drawer
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.profiles import DEPTHS
from opdock_conformance.strategies.base import Strategy

T = TypeVar("T")

SIMPLEST = ""
"""The key for which every choice is the first."""

_BACKEND = "opdock"

_integers = functools.cache(st.integers)


class _ListError(Exception):
    """A case has a list, whose length only Hypothesis can draw as its shrinker expects."""


class _Keyed:
    """The choices of a key. Starting Hypothesis would take longer than drawing most cases."""

    def __init__(self, key: str) -> None:
        self._key = key
        self.restart("")

    def restart(self, name: str) -> None:
        self.fraction: Callable[[], float] = (
            float if self._key == SIMPLEST else random.Random(f"{self._key} {name}").random
        )
        """Gives the place of each choice within its range, from 0 up to 1."""

    def integer(self, low: int, high: int) -> int:
        return low + int(self.fraction() * (high - low + 1))

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        raise _ListError


@dataclass(frozen=True)
class _Shrinkable:
    """Choices that go through Hypothesis, which records them and may replay smaller ones."""

    draw: st.DrawFn

    def integer(self, low: int, high: int) -> int:
        return self.draw(_integers(low, high))

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        return self.draw(st.lists(st.builds(draw_one), min_size=1, max_size=most))


class _Uniform(PrimitiveProvider):
    """Makes each choice at random, and leaves the odds to the strategies.

    Hypothesis's own provider spends a short run on small cases and near copies, and mixes in
    constants from the source being edited, so that a seed would not outlive a fix.
    """

    choices = _Keyed(SIMPLEST)

    def draw_boolean(self, p: float = 0.5) -> bool:
        return self.choices.fraction() >= 1 - p

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return self.choices.integer(int(min_value), int(max_value))

    def _unused(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the suite draws only integers and booleans")

    draw_float = draw_string = draw_bytes = _unused


AVAILABLE_PROVIDERS[_BACKEND] = _Uniform


class _Drawn(BaseException):
    """Carries a value out of a search. Hypothesis does not catch a `BaseException`."""


@st.composite
def _values(
    draw: st.DrawFn, make: Callable[[Drawer], Any], key: str, fitting: Fitting | None
) -> Any:
    choices = _Uniform.choices = _Keyed(key)
    # Hypothesis starts with an example of its own, of all first choices. This turns it away.
    choices.fraction = lambda: 0.99
    if not draw(st.booleans()):
        return None
    choices.restart("")
    return make(Drawer(_Shrinkable(draw), choices.restart, fitting))


_SETTINGS = hypothesis.settings(
    backend=_BACKEND,
    max_examples=2,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
    database=None,
    deadline=None,
    derandomize=False,
    report_multiple_bugs=False,
    verbosity=Verbosity.quiet,
)


def _visit(
    make: Callable[[Drawer], T],
    key: str,
    visit: Callable[[T], object],
    fitting: Fitting | None = None,
) -> None:
    @hypothesis.seed(0)
    @_SETTINGS
    @hypothesis.given(_values(make, key, fitting))
    def conforms(value: T | None) -> None:
        if value is not None:
            visit(value)

    conforms()


def drawn(make: Callable[[Drawer], T], key: str, fitting: Fitting | None = None) -> T:
    """What `make` draws with this key."""
    with suppress(_ListError):
        choices = _Keyed(key)
        return make(Drawer(choices, choices.restart, fitting))

    def keep(value: T) -> None:
        raise _Drawn(value)

    try:
        _visit(make, key, keep, fitting)
    except _Drawn as result:
        value: T = result.args[0]
        return value
    raise AssertionError("Hypothesis drew nothing")


def shrink(make: Callable[[Drawer], Case], key: str, visit: Callable[[Case], None]) -> None:
    """Visit the case of this key. If that raises, visit smaller ones, and raise for the least."""
    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # By default it leaves a folder wherever the command ran.
        try:
            _visit(make, key, visit)
        finally:
            set_hypothesis_home_dir(None)


@dataclass(frozen=True)
class Draw:
    """A case that is yet to be drawn."""

    make: Callable[[Drawer], Case]
    key: str

    def case(self) -> Case:
        return drawn(self.make, self.key)


@dataclass(frozen=True)
class RowDraw(Case, saved=False):
    """A row's case. The device's process draws it, so that jobs draw side by side."""

    op: str
    row: Row
    key: str

    @property
    def strategy(self) -> Strategy:
        return catalog.strategy_named(self.op)

    @property
    def family(self) -> Family:
        return self.strategy.families[self.row.levels[VARIANT]]

    @property
    def patience(self) -> int:  # type: ignore[override]
        size = self.family.sizes[self.row.levels[SIZE]]
        return 20 if size.alone else 4 if size.long else 1

    def make(self, d: Drawer) -> Call | Scenario:
        return rows.fill(self.strategy, self.row, d)

    def case(self) -> Case:
        return drawn(self.make, self.key)

    def check(self, device: Device) -> Outcome:
        if not (menus := menus_of(device)):
            return self.case().check(device)
        if not menus.of(self.strategy, self.row.levels[VARIANT]):
            raise NotRunError("declined")
        case = drawn(self.make, self.key, fitting := Fitting(menus))
        if not menus.accepts(case.call if isinstance(case, Scenario) else case):
            raise NotRunError("declined")
        return replace(_check_fitted(case, device), unmet=frozenset(fitting.unmet))


@dataclass(frozen=True)
class Refitted(Case, saved=False):
    """A subject's case, which an accelerator's process draws again to suit the device."""

    subject: str
    key: str
    patience: int  # type: ignore[misc]

    def check(self, device: Device) -> Outcome:
        known = catalog.subjects() if "." in self.subject else SUBJECTS
        make, menus = next(x.draw for x in known if str(x) == self.subject), menus_of(device)
        assert callable(make)
        assert menus
        return _check_fitted(drawn(make, self.key, Fitting(menus)), device)


def _check_fitted(case: Case, device: Device) -> Outcome:
    """A violation brings the case with it, since no other process could draw it."""
    if isinstance(answer := case.attempt(device), ViolationError):
        answer.smaller = answer.smaller or case
        raise answer
    return answer


def draws(subject: Subject, profile: str, seed: int) -> list[Draw | RowDraw]:
    """A subject's cases in order. The first is its simplest."""
    depth, source = DEPTHS[profile], subject.draw

    def key(at: int) -> str:
        return f"{seed} {subject} {at}" if at else SIMPLEST

    if not isinstance(source, rows.Rows):
        return [Draw(source, key(at)) for at in range(depth.random_cases(subject.share))]
    planned = source.plan(depth, subject.share, seed, str(subject))
    return [RowDraw(source.strategy.op.name, row, key(at)) for at, row in enumerate(planned)]


def cases(subject: Subject, profile: str, seed: int) -> Iterator[Case]:
    return (each.case() for each in draws(subject, profile, seed))


def estimate(subject: Subject, profile: str) -> int:
    """About how many cases a subject has."""
    if isinstance(subject.draw, rows.Rows):
        return subject.draw.estimate(DEPTHS[profile], subject.share)
    return DEPTHS[profile].random_cases(subject.share)
