"""The part of `opdock conform --model` that runs in the device's process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from opdock import GraphError, InputError, OpdockError, UnavailableError, installed
from opdock.backend import Device
from opdock_conformance.automatic import is_host_trouble
from opdock_conformance.cases import Outcome, ViolationError, blame
from opdock_conformance.real_models.comparing import Compared, Findings
from opdock_conformance.real_models.differences import LOADING, PROGRAMS, Difference, Site
from opdock_conformance.real_models.runtime import ModelOpener, OpenModel
from opdock_conformance.real_models.streaming import Channel
from opdock_conformance.workloads.rehearsal import Sample, Stage, rehearsals

SAMPLES, RUN = "samples", "run"
"""The two layers of the check."""

_MOST_ROWS = 48
"""The rows of a real batch that are judged. A sample of the same size has had all of its judged."""
_MOST_LOSSES = 3
"""After this many crashes or hangs in one subject, the device gets no more of it."""


@dataclass(frozen=True)
class Progress:
    layer: str
    activity: str
    share: float
    """How much of the layer is done."""


@dataclass(frozen=True)
class Entry:
    """Steps that are being checked. They are to blame if the device is lost before the next."""

    layer: str
    site: Site
    key: str
    """Tells them from all others, in this attempt at the job and in the next."""


@dataclass(frozen=True)
class Checked:
    """Steps that were judged, or with no answer, that were kept from the device."""

    entry: Entry
    answer: Outcome | Difference | None


@dataclass
class ModelJob:
    """Checks a model's samples, and then a real run. It may begin again after losing the device."""

    model: str
    flags: Sequence[str]
    done: set[str] = field(default_factory=set)
    """The key of each entry that has been reported."""
    lost: list[Site] = field(default_factory=list)
    """Where the device has crashed or hung."""
    wrong: set[str] = field(default_factory=set)
    """The kinds of steps that are wrong alone, and so explain any fusion group that has one."""

    def __call__(self, device: Device, channel: Channel) -> None:
        """Bad input, or trouble on the host, is sent as an `OpdockError`."""
        reporter = _Reporter(channel, self.avoids)
        compared = Compared(device, reporter, _MOST_ROWS)
        try:
            reporter.enter(LOADING)
            with blame("a call"), _opener()(self.model, self.flags, compared) as model:
                self._play_samples(model, compared, reporter)
                _run(model, compared, reporter)
        except ViolationError as violation:
            cause = violation.__cause__
            if isinstance(cause, InputError | GraphError | UnavailableError):
                channel.send(InputError(str(cause)))
            elif is_host_trouble(violation):
                reason = cause if isinstance(cause, OpdockError) else violation
                channel.send(UnavailableError(f"the check could not go on: {reason}"))
            else:
                raise ViolationError(str(violation), lost=True) from None

    def avoids(self, site: Site) -> bool:
        """Whether these steps are like some that have lost the device."""
        alike = [each for each in self.lost if each.subject == site.subject]
        # A program that crashed has the same steps in the next batch, if not the same ends.
        most = 1 if site.subject == PROGRAMS else _MOST_LOSSES
        return len(alike) >= most or any(each.kind == site.kind for each in alike)

    def _play_samples(self, model: OpenModel, device: Compared, reporter: _Reporter) -> None:
        samples: dict[str, Sample] = {}
        for workload in model.workloads:
            samples = workload.samples(device, weights=True) | samples
        if not samples:
            raise InputError(f"{device.info.name} runs no step of this model; see `opdock plan`")
        keys = {id(sample): key for key, sample in samples.items()}
        # The largest batch comes first, since its reference then serves the smaller ones.
        cases = rehearsals(sorted(samples.values(), key=lambda sample: -_site(sample).rows))
        cases.sort(key=lambda case: len(case.sample) > 1)
        stage = Stage(device.inner, reporter.channel.timed)
        for at, case in enumerate(cases):
            if (key := keys[id(case.sample)]) in self.done:
                continue
            site, members = _site(case.sample), [_site([step]) for step in case.sample]
            reporter.channel.send(Progress(SAMPLES, f"{len(cases):,} samples", at / len(cases)))
            reporter.enter(site, key)
            if reporter.avoids(site, *members):
                reporter.withheld(site)
            elif isinstance(answer := case.attempt(stage), Outcome):
                reporter.passed(site, answer)
            elif answer.lost or is_host_trouble(answer):
                raise answer
            elif len(members) == 1 or not self.wrong.intersection(x.kind for x in members):
                self.wrong.add(site.kind)
                reporter.failed(site, answer)
        stage.clear()


def _run(model: OpenModel, device: Compared, reporter: _Reporter) -> None:
    reporter.layer, run = RUN, model.run()
    for at, batch in enumerate(model.batches):
        reporter.enter(LOADING)
        device.batch, reporter.batch = batch, (batch, at, len(model.batches))
        next(run)
    next(run, None)


class _Reporter(Findings):
    """Sends what is found to the command's process."""

    def __init__(self, channel: Channel, avoids: Callable[[Site], bool]) -> None:
        super().__init__()
        self.channel, self.layer = channel, SAMPLES
        self.batch = "", 0, 1
        """What the real run is at, its number, and how many batches there are."""
        self._avoids, self._key = avoids, ""

    def enter(self, site: Site, key: str = "") -> None:
        self._key = key
        self.channel.send(self._entry(site))
        self.channel.flush()

    def passed(self, site: Site, outcome: Outcome) -> None:
        self.channel.send(Checked(self._entry(site), outcome))

    def failed(self, site: Site, violation: ViolationError) -> None:
        difference = Difference(site, str(violation), violation.picture)
        self.channel.send(Checked(self._entry(site), difference))
        self.channel.flush()

    def withheld(self, site: Site) -> None:
        self.channel.send(Checked(self._entry(site), None))

    def reached(self, share: float) -> None:
        name, at, count = self.batch
        self.channel.send(Progress(RUN, name, (at + share) / count))

    def avoids(self, *sites: Site) -> bool:
        return any(map(self._avoids, sites))

    def running(self, site: Site) -> AbstractContextManager[object]:
        self.channel.send(self._entry(site))
        return self.channel.timed()

    def _entry(self, site: Site) -> Entry:
        return Entry(self.layer, site, self._key or site.text)


def _site(sample: Sample) -> Site:
    return Site.of(sample, "alone" if len(sample) == 1 else "fused")


def _opener() -> ModelOpener:
    openers: list[ModelOpener] = installed().collect("opdock_model_openers")
    if not openers:
        raise UnavailableError("no plugin can open a model; `opdock devices` lists the broken ones")
    return openers[0]
