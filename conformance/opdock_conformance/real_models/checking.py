"""Checks a named device on a model, and begins again wherever the device was lost."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn

from opdock import OpdockError, UnavailableError
from opdock.backend import DeviceInfo
from opdock_conformance import interrupts
from opdock_conformance.cases import Outcome, Subject, ViolationError
from opdock_conformance.isolation import HostError
from opdock_conformance.real_models.differences import LOADING, Difference, Site, describe
from opdock_conformance.real_models.job import SAMPLES, Checked, Entry, ModelJob, Progress
from opdock_conformance.real_models.streaming import stream
from opdock_conformance.results import Failure, Report, Result, Settings

_OPENING = Entry(SAMPLES, Site(LOADING.subject, "opening", "opening the device"), "opening")


@dataclass(frozen=True)
class ModelReport(Report):
    differences: Sequence[Difference] = ()
    withheld: int = 0
    """How many steps were kept from the device, since their like had crashed or hung it."""
    finished: bool = False

    @property
    def complete(self) -> bool:
        return self.finished

    @property
    def numerics(self) -> dict[str, list[str]]:
        declared: dict[str, set[str]] = {}
        for result in (result for result in self.results if result.subject.op):
            declared.setdefault(result.subject.op, set()).update(result.precisions - {"f32"})
        return {op: sorted(each) for op, each in declared.items() if each}


@dataclass
class ModelCheck:
    """One device's check. Whatever ends `run`, `report` has all that was found until then."""

    name: str
    info: DeviceInfo
    job: ModelJob
    settings: Settings
    on_event: Callable[[Progress | Difference], None]
    _results: dict[tuple[str, str], Result] = field(default_factory=dict)
    _differences: list[tuple[str, Difference]] = field(default_factory=list)
    """Each after the name of its layer."""
    _withheld: int = 0
    _finished: bool = False
    _began: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        while self._attempt():
            pass

    def report(self, *, interrupted: bool) -> ModelReport:
        # A sample's failure is shown in its smallest batch, and a run's where it first came.
        found = sorted(self._differences, key=lambda x: x[1].site.rows if x[0] == SAMPLES else 1e9)
        for key, result in self._results.items():
            if own := [x for layer, x in found if (layer, x.site.subject) == key]:
                result.failure = Failure("\n\n".join(describe(own)))
                result.first_picture = own[0].picture
        return ModelReport(
            self.info,
            self.settings,
            [*self._results.values()],
            time.monotonic() - self._began,
            interrupted,
            differences=[difference for _, difference in found],
            withheld=self._withheld,
            finished=self._finished,
        )

    def _attempt(self) -> bool:
        """Run the job until it ends or loses the device, and say whether to try again."""
        entry, last = _OPENING, time.monotonic()
        try:
            with closing(stream(self.name, self.job, self.settings.timeout)) as messages:
                for message in messages:
                    match message:
                        case DeviceInfo():
                            self.info = message
                        case Entry():
                            entry = message
                        case Progress():
                            self.on_event(message)
                        case Checked():
                            self._note(message, time.monotonic() - last)
                            last = time.monotonic()
                        case OpdockError():
                            raise message
                    interrupts.poll()
                    if self._stops():
                        return False
        except HostError as error:
            raise UnavailableError(f"the check of {self.name} could not go on: {error}") from None
        except ViolationError as violation:
            if violation.hung:
                violation.add("if the device is only slow, raise --timeout")
            self.job.done.discard(entry.key)  # It may have passed before.
            self._note(Checked(entry, Difference(entry.site, str(violation))), 0)
            again = entry.site.subject != LOADING.subject and not self.job.avoids(entry.site)
            self.job.lost.append(entry.site)
            return again and not self._stops()
        self._finished = True
        return False

    def _stops(self) -> bool:
        return self.settings.fail_fast and bool(self._differences)

    def _note(self, checked: Checked, seconds: float) -> None:
        layer, site, key = checked.entry.layer, checked.entry.site, checked.entry.key
        if key in self.job.done:
            return
        self.job.done.add(key)
        subject = Subject(layer, site.subject, _not_drawn, 0, site.op, site.dtype)
        result = self._results.setdefault((layer, site.subject), Result(subject))
        result.seconds += seconds
        if isinstance(answer := checked.answer, Outcome):
            result.count(answer)
        elif answer is None:
            result.abandoned, self._withheld = True, self._withheld + 1
        else:
            self._differences.append((layer, answer))
            self.job.wrong.add(site.kind)
            self.on_event(answer)


def _not_drawn(_: object) -> NoReturn:
    raise NotImplementedError("a model's steps are not drawn")
