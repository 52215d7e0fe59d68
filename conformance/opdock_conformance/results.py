"""What a run finds: for a subject, and for a device."""

import datetime
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from opdock import Verdict
from opdock.backend import DeviceInfo
from opdock_conformance import catalog
from opdock_conformance.cases import RAN, Case, Outcome, Route, Subject, ViolationError
from opdock_conformance.combinations.covering import Levels
from opdock_conformance.judge import Picture
from opdock_conformance.options import DEFAULT_TIMEOUT
from opdock_conformance.waivers import Waiver


@dataclass(frozen=True)
class Failure:
    message: str
    case: Case | None = None
    picture: Picture | None = None
    lost: bool = False
    hung: bool = False
    culprit: str = ""
    """The subject of a neighbouring step, if it is that step which is wrong."""
    only_when: Sequence[str] | None = None
    """The levels and extents that it needs, if a search found them."""
    path: Path | None = None
    """Where the case is saved."""
    save_error: str | None = None
    """Why the case is not in the folder for cases. It may be in a temporary one."""

    @classmethod
    def of(cls, case: Case | None, violation: ViolationError) -> Self:
        flags = violation.lost, violation.hung, violation.culprit
        return cls(str(violation), violation.smaller or case, violation.picture, *flags)


@dataclass
class Result:
    subject: Subject
    routes: Counter[Route] = field(default_factory=Counter)
    precisions: set[str] = field(default_factory=set)
    worst: float = 0.0
    seconds: float = 0.0
    failure: Failure | None = None
    """The smallest failure that was found."""
    first_picture: Picture | None = None
    """The picture of the failure before it was shrunk, where a pattern is easier to see."""
    waiver: str | None = None
    waived_as: str = ""
    """The other subject whose waiver covers its failure, if that is why it is waived."""
    abandoned: bool = False
    rows: Sequence[Levels] = ()
    """The levels of each case that was planned, if its cases are rows."""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """The outcome of each case that ended well, by its number."""

    @property
    def status(self) -> Literal["passed", "skipped", "failed", "waived", "not run"]:
        """`skipped` means an optional feature is missing, and `not run` follows many crashes."""
        if self.clean:
            return "passed" if self.cases else "skipped"
        return "waived" if self.waiver else "failed" if self.failure else "not run"

    @property
    def clean(self) -> bool:
        return not self.failure and not self.abandoned

    @property
    def cases(self) -> int:
        return sum(self.routes[route] for route in RAN)

    @property
    def starved(self) -> bool:
        """Whether the device's stated memory kept almost every case from running."""
        least = 1 if self.subject.layer == "ops" and not self.cases else 10 * (self.cases + 1)
        return self.routes["too large"] >= least and not self.subject.large

    def count(self, outcome: Outcome, number: int = 0) -> None:
        self.outcomes[number] = outcome
        self.routes[outcome.route] += 1
        self.precisions.update(outcome.precisions)
        self.worst = max(self.worst, outcome.worst)


@dataclass(frozen=True)
class Settings:
    profile: str
    seed: int
    timeout: float = DEFAULT_TIMEOUT
    waivers: Sequence[Waiver] = ()
    cases: Path | None = None
    """The folder for failing cases. Without one they are neither shrunk nor saved."""
    fail_fast: bool = False
    jobs: int | None = 1
    """How many processes have the device open. None leaves that to the kind of device."""
    shard: str | None = None


@dataclass(frozen=True)
class Report:
    info: DeviceInfo
    settings: Settings
    results: Sequence[Result]
    seconds: float
    interrupted: bool = False

    @property
    def planned(self) -> list[str]:
        """The subjects of a whole run."""
        return list(map(str, catalog.subjects()))

    @property
    def complete(self) -> bool:
        return len(self.results) == len(catalog.subjects())

    @property
    def built_in(self) -> Self:
        """The part on which the device's verdict rests. Another package's op may be wrong."""
        return replace(self, results=[x for x in self.results if x.subject.built_in])

    @property
    def counts(self) -> Counter[str]:
        """The number of subjects with each status."""
        return Counter(result.status for result in self.results)

    @property
    def status(self) -> Literal["passed", "waived", "failed"]:
        counts = self.counts
        if counts["failed"] or counts["not run"]:
            return "failed"
        return "waived" if counts["waived"] else "passed"

    @property
    def numerics(self) -> dict[str, list[str]]:
        """For each op that the device runs whole, what it declared other than plain f32."""
        declared: dict[str, set[str]] = {}
        for result in (result for result in self.results if result.rows):
            whole = (x for x in result.outcomes.values() if x.route != "decomposed")
            declared.setdefault(result.subject.op, set()).update(*(x.precisions for x in whole))
        return {op: others for op, each in declared.items() if (others := sorted(each - {"f32"}))}

    @property
    def verdict(self) -> Verdict:
        today = datetime.date.today().isoformat()
        judged = (result.subject.op for result in self.results if result.rows and result.cases)
        return Verdict(
            status=self.status,
            profile=self.settings.profile,
            seed=self.settings.seed,
            date=today,
            level=level_of(self.info),
            numerics=tuple(f"{op}: {'; '.join(each)}" for op, each in self.numerics.items()),
            ops=tuple(dict.fromkeys(judged)) if self.info.accelerator else (),
        )


def level_of(info: DeviceInfo) -> Literal["full", "accelerator"]:
    return "accelerator" if info.accelerator else "full"
