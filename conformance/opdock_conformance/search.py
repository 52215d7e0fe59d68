"""The cases of a subject, each of which depends on its key and on nothing else."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from opdock.backend import Device
from opdock_conformance import catalog
from opdock_conformance.accelerators.menus import Fitting, menus_of
from opdock_conformance.calls import Call
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError
from opdock_conformance.combinations import rows
from opdock_conformance.combinations.dimensions import SIZE, VARIANT, Family, Row
from opdock_conformance.combinations.scenarios import Scenario
from opdock_conformance.drawing import Drawer
from opdock_conformance.keys import SIMPLEST, KeyedChoices, ListError
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.profiles import DEPTHS
from opdock_conformance.strategies.base import Strategy

T = TypeVar("T")


def drawn(make: Callable[[Drawer], T], key: str, fitting: Fitting | None = None) -> T:
    """What `make` draws with this key."""
    with suppress(ListError):
        choices = KeyedChoices(key)
        return make(Drawer(choices, choices.restart, fitting))
    # Hypothesis takes longer to start than most cases take to draw, and is slow to import.
    from opdock_conformance.shrinking import recorded

    return recorded(make, key, fitting)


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
    """The `name` of its strategy."""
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
        sweep = subject.sweep if depth.strength else ()
        swept = (Draw(make, f"{seed} {subject} sweep {at}") for at, make in enumerate(sweep))
        random = [Draw(source, key(at)) for at in range(depth.random_cases(subject.share))]
        quick = DEPTHS["quick"].random_cases(subject.share)  # A deeper profile starts with these.
        return [*random[:quick], *swept, *random[quick:]]
    planned = source.plan(depth, subject.share, seed, str(subject))
    return [RowDraw(source.strategy.name, row, key(at)) for at, row in enumerate(planned)]


def cases(subject: Subject, profile: str, seed: int) -> Iterator[Case]:
    return (each.case() for each in draws(subject, profile, seed))


def estimate(subject: Subject, profile: str) -> int:
    """About how many cases a subject has."""
    depth = DEPTHS[profile]
    if isinstance(subject.draw, rows.Rows):
        return subject.draw.estimate(depth, subject.share)
    return depth.random_cases(subject.share) + len(subject.sweep) * bool(depth.strength)
