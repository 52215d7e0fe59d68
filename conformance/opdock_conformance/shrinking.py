"""Hypothesis, set up so that each case depends on its key and on nothing else."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from opdock_conformance.accelerators.menus import Fitting
from opdock_conformance.cases import Case
from opdock_conformance.drawing import Drawer
from opdock_conformance.keys import SIMPLEST, KeyedChoices

T = TypeVar("T")

_BACKEND = "opdock"

_integers = functools.cache(st.integers)


@dataclass(frozen=True)
class _Shrinkable:
    """Choices that go through Hypothesis, which records them and may replay smaller ones."""

    draw: st.DrawFn

    def integer(self, low: int, high: int) -> int:
        return self.draw(_integers(low, high))

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        return self.draw(st.lists(st.builds(draw_one), min_size=1, max_size=most))


class _Uniform(PrimitiveProvider):
    """Gives Hypothesis the choices of a key.

    Hypothesis's own provider spends a short run on small cases and near copies, and mixes in
    constants from the source being edited, so that a seed would not outlive a fix.
    """

    choices = KeyedChoices(SIMPLEST)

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
    choices = _Uniform.choices = KeyedChoices(key)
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


def recorded(make: Callable[[Drawer], T], key: str, fitting: Fitting | None) -> T:
    """What `make` draws with this key, when each choice goes through Hypothesis."""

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
    # A device that fails only now and then is wrong all the same.
    with tempfile.TemporaryDirectory() as home, suppress(Flaky):
        set_hypothesis_home_dir(home)  # By default it leaves a folder wherever the command ran.
        try:
            _visit(make, key, visit)
        finally:
            set_hypothesis_home_dir(None)
