"""One run of the suite on the build with probes, which shows where each mutant could be caught.

A mutant computes just what the original does until its expression first has another value. So a
subject in which that never happens cannot catch it, and need not be run.
"""

import sys
from collections import Counter

import numpy as np

from opdock_conformance.cases import Subject

from .builds import Builds
from .journal import Journal
from .mutants import Mutant
from .suite import Suite

_PATIENCE = 10
"""Probes slow a kernel down."""


class Survey:
    def __init__(self, builds: Builds, suite: Suite) -> None:
        self.folder = builds.folder / suite.key(builds.target)
        """For results that hold as long as this survey does."""
        journal = Journal(self.folder / "survey.jsonl")
        _complete(journal, builds, suite)
        entries = {subject: journal.entries[str(subject)] for subject in suite.subjects}
        self.failures = {str(x): each["failure"] for x, each in entries.items() if each["failure"]}
        """The subjects that fail with no mutation, which are therefore not used."""
        self._numbers = {mutant: number for number, mutant in enumerate(builds.mutants)}
        self._seconds = {subject: each["seconds"] for subject, each in entries.items()}
        self._hits = {
            x: int(each["hits"], 16) for x, each in entries.items() if not each["failure"]
        }

    def subjects(self, mutant: Mutant, *, every: bool = False) -> list[Subject]:
        """Those in which the mutant computes another value, the likeliest to catch it soon first.

        Each op's quickest subject in each layer comes before any one's second.
        """
        number, turns = self._numbers[mutant], Counter[tuple[str, str]]()
        ranks = {}
        for subject in sorted(self._hits, key=self._seconds.__getitem__):
            if (hit := self._hits[subject] >> number & 1) or every:
                turns[group := (subject.layer, subject.op)] += 1
                ranks[subject] = not hit, turns[group], subject.layer != "ops"
        return sorted(ranks, key=ranks.__getitem__)


def _complete(journal: Journal, builds: Builds, suite: Suite) -> None:
    """Run each subject that is not yet known to pass."""
    known = {name for name, entry in journal.entries.items() if not entry["failure"]}
    if not (missing := [subject for subject in suite.subjects if str(subject) not in known]):
        return
    opener = builds.probed()
    hits = np.memmap(builds.hits, np.uint8)
    with suite.examining(builds.target, opener, _PATIENCE) as examine:
        for done, subject in enumerate(missing, 1):
            hits[:] = 0
            answer = examine(subject)
            bits = int.from_bytes(np.packbits(hits, bitorder="little").tobytes(), "little")
            entry = {"failure": answer.failure, "seconds": answer.seconds, "hits": f"{bits:x}"}
            journal.record(str(subject), entry)
            progress = f"survey of {builds.target.name}, {done} of {len(missing)}: {subject}"
            print(
                progress,
                f"{answer.seconds:.1f} s",
                *["FAILED"] * bool(answer.failure),
                file=sys.stderr,
            )
