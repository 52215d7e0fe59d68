"""Hypothesis, set up so that a subject's cases depend on the seed and on nothing else."""

import random
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from opdock_conformance.cases import Case, Subject
from opdock_conformance.drawing import Drawer

_BACKEND = "opdock"


class _Uniform(PrimitiveProvider):
    """Makes each choice at random, and leaves the odds to the strategies.

    Hypothesis's own provider spends a short run on small cases and near copies, and mixes in
    constants from the source being edited, so that a seed would not outlive a fix.
    """

    rng = random.Random()

    def draw_boolean(self, p: float = 0.5) -> bool:
        return self.rng.random() < p

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return self.rng.randint(min_value, max_value)

    def _unused(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the suite draws only integers and booleans")

    draw_float = draw_string = draw_bytes = _unused


AVAILABLE_PROVIDERS[_BACKEND] = _Uniform


@st.composite
def _cases(draw: st.DrawFn, subject: Subject) -> Case:
    return subject.draw(Drawer(draw))


def explore(subject: Subject, count: int, seed: int, visit: Callable[[Case], None]) -> None:
    """Visit the simplest case and then random ones. If a visit raises, shrink its case."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        backend=_BACKEND,
        max_examples=count,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(_cases(subject))
    def conforms(case: Case) -> None:
        visit(case)

    _Uniform.rng.seed(f"{seed} {subject}")
    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # By default it leaves a folder wherever the command ran.
        try:
            conforms()
        finally:
            set_hypothesis_home_dir(None)
