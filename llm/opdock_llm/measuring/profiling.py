"""Profiles a model's prefill and decode, and adds the spans up by op, layer and missing kernel."""

import gc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opdock import MissingKernel, Profile, ProfileSpan, Section
from opdock_llm.engine.building import scheduler_for
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.measuring import roofline
from opdock_llm.measuring.phases import Phases
from opdock_llm.measuring.roofline import Roofline
from opdock_llm.model import PlannedModel

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class DeviceRow:
    name: str
    description: str
    driver: str
    stepwise: bool
    """Whether each step ran as a program of its own, for want of the device's own timing."""
    limits: Roofline


@dataclass(frozen=True)
class Row:
    """The total of some spans. `name` is an op's, a kind of copy's or a layer's."""

    name: str
    device: str
    count: int
    seconds: float
    bytes: int
    flops: int
    share_of_limit: float | None
    """The least time that the device's limits allow its steps, over the time that they took."""


@dataclass(frozen=True)
class MissingRow:
    op: str
    kind: str
    device: str
    note: str
    calls: int
    steps: int
    step_seconds: float
    transfers: int
    transfer_seconds: float
    least_seconds: float
    """What a kernel at the device's limits would take."""
    lost_seconds: float
    """What its steps and transfers took beyond that."""


@dataclass(frozen=True)
class Phase:
    tokens: int
    wall_seconds: float
    """That of the profiled steps. It is the spans', the launches' and the host's."""
    span_seconds: float
    launch_seconds: float
    """From each program's launch to its fence, less its steps."""
    host_seconds: float
    unprofiled_seconds: float
    """The wall time of the same steps with profiling off."""
    ops: list[Row]
    layers: list[Row]
    missing_kernels: list[MissingRow]


@dataclass(frozen=True)
class Findings:
    devices: list[DeviceRow]
    phases: dict[str, Phase]


def measure(planned: PlannedModel, **work: int) -> tuple[Findings, Profile]:
    """`work` is for `Phases`."""
    with scheduler_for(planned.plan) as scheduler:
        phases = Phases(ModelRunner(planned.plan.model, scheduler), **work)
        phases.run()  # The cache grows, which changes the plans.
        with Profile(scheduler) as profile:
            phases.run()  # This compiles the timed programs.
            profile.clear()
            timed = _uninterrupted(phases.run)
        untimed = _uninterrupted(phases.run)
    profile.sections += timed
    devices = {}
    for at, spans in sorted(_grouped(profile.spans, lambda span: span.device).items()):
        device = scheduler.devices[at]
        info, limits = device.info, roofline.measure(device, [x for x in spans if x.calls])
        stepwise = at in profile.stepwise
        devices[at] = DeviceRow(info.name, info.description, info.driver, stepwise, limits)
    totals = {
        section.name: _phase(profile, devices, section, phases.tokens[section.name], plain.seconds)
        for section, plain in zip(timed, untimed, strict=True)
    }
    return Findings(list(devices.values()), totals), profile


def _uninterrupted(run: Callable[[], list[Section]]) -> list[Section]:
    """One search for cycles among a model's plans can take as long as several steps."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        return run()
    finally:
        if collecting:
            gc.enable()


def _phase(
    profile: Profile, devices: Mapping[int, DeviceRow], phase: Section, tokens: int, plain: float
) -> Phase:
    def within(each: ProfileSpan | Section) -> bool:
        return phase.start <= each.start < phase.stop

    def total(name: str, spans: Sequence[ProfileSpan]) -> Row:
        steps = [span for span in spans if span.calls]
        least = sum(devices[x.device].limits.least_seconds(x.flops, x.bytes) for x in steps)
        return Row(
            name,
            ",".join(dict.fromkeys(devices[span.device].name for span in spans)),
            len(spans),
            _seconds(spans),
            sum(span.bytes for span in spans),
            sum(span.flops for span in spans),
            least / _seconds(steps) if least and _seconds(steps) else None,
        )

    spans = list(filter(within, profile.spans))
    launches = (x for x in profile.sections if x.name == "launch" and within(x))
    launching = max(0.0, _seconds(launches) - _seconds(span for span in spans if span.calls))
    by_op = _grouped(spans, lambda span: (span.name, span.device))
    by_layer = _grouped(spans, lambda span: span.scope)
    by_layer["other"] = by_layer.pop("", [])
    return Phase(
        tokens,
        phase.seconds,
        _seconds(spans),
        launching,
        max(0.0, phase.seconds - _seconds(spans) - launching),
        plain,
        sorted((total(name, x) for (name, _), x in by_op.items()), key=lambda row: -row.seconds),
        [total(name, each) for name, each in by_layer.items() if each],
        sorted(_missing(spans, profile.devices, devices), key=_rank),
    )


def _missing(
    spans: Iterable[ProfileSpan], names: Sequence[str], devices: Mapping[int, DeviceRow]
) -> Iterable[MissingRow]:
    by_call: dict[MissingKernel, list[ProfileSpan]] = {}
    for span in spans:
        if span.missing:
            by_call.setdefault(span.missing, []).append(span)
    by_kernel = _grouped(by_call, lambda call: (call.note.op, call.note.kind, call.device))
    for (op, kind, device), calls in by_kernel.items():
        own = [span for call in calls for span in by_call[call]]
        steps, copies = [x for x in own if x.calls], [x for x in own if not x.calls]
        limits = devices[device].limits if device in devices else None
        least = sum(limits.least_seconds(x.flops, x.bytes) for x in calls) if limits else 0.0
        yield MissingRow(
            op,
            kind,
            names[device],
            str(max(calls, key=lambda call: _seconds(by_call[call])).note),
            len(calls),
            len(steps),
            _seconds(steps),
            len(copies),
            _seconds(copies),
            least,
            max(0.0, _seconds(own) - least),
        )


def _rank(row: MissingRow) -> tuple[float, float]:
    """Of two that lose nothing against the limits, the slower comes first."""
    return -row.lost_seconds, -row.step_seconds - row.transfer_seconds


def _seconds(spans: Iterable[ProfileSpan | Section]) -> float:
    return sum((span.seconds for span in spans), 0.0)


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
