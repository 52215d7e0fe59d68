"""Tries mutants of one target, each until its first failure."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from opdock_conformance.cases import Subject

from .builds import Builds
from .journal import Journal
from .mutants import Mutant
from .suite import Answer, Suite
from .survey import Survey
from .targets import Opener
from .toolchain import CompileError, InconclusiveError

Status = Literal[
    "caught", "survived", "undecided", "speed only", "same code", "equivalent", "does not compile"
]
COUNTED: tuple[Status, ...] = ("caught", "survived", "undecided")


@dataclass
class Trial:
    status: Status = "undecided"
    subject: str | None = None
    """The subject that caught it."""
    detail: str = ""
    passed: list[str] = field(default_factory=list)
    """The subjects that it was run on and passed."""
    suite_seconds: float = 0.0
    """How long those took."""
    cpu_seconds: float = 0.0
    """All that it has cost, with its build and the check of the original."""


class Campaign:
    def __init__(self, builds: Builds, suite: Suite, budget: float, *, every: bool = False) -> None:
        """A mutant gets no further subject after `budget` seconds of them.

        With `every`, it also gets those in which the survey says that it changes nothing.
        """
        self._builds, self._suite, self._budget, self._every = builds, suite, budget, every
        self.survey = Survey(builds, suite)
        self._trials = Journal(self.survey.folder / "trials.jsonl")
        self._controls = Journal(self.survey.folder / "controls.jsonl")

    def trial(self, mutant: Mutant, *, again: bool = False) -> Trial:
        """Go on from what earlier runs found about this mutant, unless it is to run `again`."""
        trial = Trial(**({} if again else self._trials.entries.get(mutant.name, {})))
        if trial.status in ("same code", "does not compile"):
            return trial
        subjects = self.survey.subjects(mutant, every=self._every)
        if any(str(subject) == trial.subject for subject in subjects):
            return trial
        left = [subject for subject in subjects if str(subject) not in trial.passed]
        built = trial.status != "undecided" or trial.passed
        trial.status, trial.subject, trial.detail = "undecided" if left else "survived", None, ""
        if not built or (left and trial.suite_seconds < self._budget):
            began = cpu_seconds()
            try:
                with self._builds.mutated(mutant) as opener:
                    if opener is None:
                        trial.status = "same code"
                    elif left:
                        self._run(mutant, opener, left, trial)
            except CompileError as error:
                trial.status, trial.detail = "does not compile", str(error)
            except InconclusiveError as error:
                trial.detail = str(error)
            trial.cpu_seconds += cpu_seconds() - began
            self._trials.record(mutant.name, asdict(trial))
        if trial.status == "survived" and not subjects:
            trial.detail = "No case makes the expression take another value."
        elif trial.status in ("survived", "undecided") and not trial.detail:
            count = sum(str(subject) in trial.passed for subject in subjects)
            trial.detail = f"It passes {count} of the {len(subjects)} subjects that could catch it."
        return trial

    def _run(self, mutant: Mutant, opener: Opener, left: Sequence[Subject], trial: Trial) -> None:
        with self._suite.examining(self._builds.target, opener) as examine:
            for subject in left:
                if trial.suite_seconds >= self._budget:
                    return
                if (answer := examine(subject)).failure:
                    break
                trial.passed.append(str(subject))
                trial.suite_seconds += answer.seconds
                self._trials.record(mutant.name, asdict(trial))
            else:
                trial.status = "survived"
                return
        self._control(subject, answer)
        trial.status, trial.subject, trial.detail = "caught", str(subject), answer.failure

    def _control(self, subject: Subject, catch: Answer) -> None:
        """Make sure that the original passes a subject.

        A hang may come from a busy machine. So the original then runs anew, with half the time.
        """
        if str(subject) in self._controls.entries and not catch.hung:
            return
        patience = 0.5 if catch.hung else 10
        with self._suite.examining(
            self._builds.target, self._builds.original(), patience
        ) as examine:
            answer = examine(subject)
        if answer.failure:
            if not answer.hung:
                self.survey.failures[str(subject)] = answer.failure
            raise InconclusiveError(f"the unmutated build fails {subject} too: {answer.failure}")
        self._controls.record(str(subject), answer.seconds)


def cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])
