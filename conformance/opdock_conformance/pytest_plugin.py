"""Lets a backend's own tests run the suite: a test that takes `opdock_conform` runs per subject.

pytest loads this wherever opdock is installed, so it imports the suite only when a test asks.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from opdock_conformance import interrupts
from opdock_conformance.options import CASES_FOLDER, DEFAULT_TIMEOUT, Profile

if TYPE_CHECKING:
    from opdock_conformance.cases import Subject
    from opdock_conformance.checker import Checker


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("opdock", "opdock conformance").addoption
    add("--opdock-profile", choices=[*map(str, Profile)], default="quick", help="How many cases.")
    add("--opdock-seed", type=int, default=0, help="Chooses the cases.")
    add("--opdock-timeout", type=float, default=DEFAULT_TIMEOUT, help="Seconds for a case.")
    add("--opdock-waivers", type=Path, help="A TOML file of known failures, which become xfails.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opdock_conform" in metafunc.fixturenames:
        from opdock_conformance import catalog

        for problem in catalog.problems():
            warnings.warn(problem, stacklevel=1)
        subjects = catalog.subjects()
        names = [str(subject).replace("/", "-").replace(" ", "-") for subject in subjects]
        metafunc.parametrize("_opdock_subject", subjects, ids=names)


@pytest.fixture(scope="session")
def _opdock_checkers(pytestconfig: pytest.Config) -> Iterator[Callable[[str], Checker]]:
    from opdock import OpdockError
    from opdock_conformance.cases import ViolationError
    from opdock_conformance.checker import Checker
    from opdock_conformance.results import Settings
    from opdock_conformance.waivers import load_waivers

    option = pytestconfig.option

    @cache
    def open_once(device: str) -> Checker | str:
        try:
            waivers = load_waivers(option.opdock_waivers) if option.opdock_waivers else ()
            cases = pytestconfig.rootpath / CASES_FOLDER
            settings = Settings(
                option.opdock_profile, option.opdock_seed, option.opdock_timeout, waivers, cases
            )
            return stack.enter_context(Checker(device, settings))
        except (OpdockError, ViolationError) as error:
            return str(error)

    def checker(device: str) -> Checker:
        if isinstance(opened := open_once(device), str):
            pytest.fail(opened, pytrace=False)
        return opened

    # Otherwise SIGTERM would end pytest before it has printed the failures so far.
    with interrupts.like_ctrl_c(), ExitStack() as stack:
        yield checker


@pytest.fixture
def opdock_conform(
    _opdock_checkers: Callable[[str], Checker],
    _opdock_subject: Subject,
    request: pytest.FixtureRequest,
) -> Callable[[str], None]:
    """Call it with a device's name, to check one subject of the conformance suite."""
    from opdock_conformance.reports.document import explain

    def check(checker: Checker) -> None:
        result = checker.check(_opdock_subject)
        if result.waiver:
            pytest.xfail(f"waived: {result.waiver}")
        if result.status == "skipped":
            pytest.skip("it is optional, and the device ran none of it")
        if not result.clean:
            pytest.fail(explain(result, checker.info.name, checker.settings), pytrace=False)

    def conform(device: str) -> None:
        checker = _opdock_checkers(device)
        with interrupts.deferred() as deferral:
            try:
                check(checker)
            finally:  # An interrupted check that has found a failure fails, and is the last test.
                if deferral.received or isinstance(checker.stopped_by, KeyboardInterrupt):
                    request.session.shouldstop = "a signal was received"

    return conform
