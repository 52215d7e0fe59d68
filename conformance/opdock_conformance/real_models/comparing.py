"""A device that holds each step of a real run to the reference, and then each whole program."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    Fence,
    Finished,
    Precision,
    Program,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock.simulated import Wrapper
from opdock_conformance.cases import Outcome, ViolationError
from opdock_conformance.real_models.bisection import caught, narrow_group, wrong_spans
from opdock_conformance.real_models.differences import INPUTS, LOADING, Difference, Joined, Site
from opdock_conformance.real_models.memory import Weights, after_each_write
from opdock_conformance.real_models.replaying import Replayer

_MOST_SPANS = 4
"""The search of one program stops after this many wrong spans, since most recur in every layer."""


class Findings:
    """Hears what a `Compared` device finds."""

    def __init__(self) -> None:
        self.differences: list[Difference] = []
        self.worst = 0.0
        self._last = LOADING

    def passed(self, site: Site, outcome: Outcome) -> None:
        self.worst = max(self.worst, outcome.worst)

    def failed(self, site: Site, violation: ViolationError) -> None:
        self.differences.append(Difference(site, str(violation), violation.picture))

    def reached(self, share: float) -> None:
        """Called as each step is reached, with the share of its program that is done."""

    def avoids(self, *sites: Site) -> bool:
        """Whether any of these must be kept from the device."""
        return False

    def withheld(self, site: Site) -> None:
        """Called for a step that was kept from the device."""

    def running(self, site: Site) -> AbstractContextManager[object]:
        """The block within which the device compiles and runs these steps."""
        self._last = site
        return nullcontext()

    def lost(self, violation: ViolationError) -> None:
        """Blame the loss of the device on the steps that it ran last."""
        violation.add("the device was lost, so the steps after it were not checked")
        self.failed(self._last, violation)


class Compared(Wrapper):
    """Runs each step or fusion group alone, and judges it on the operands that the device had.

    A wrong result is replaced with the reference's, so that it neither hides a later fault nor
    causes one. Only the loss of the device is raised. `most_rows` is as in `judge_step`.
    """

    def __init__(self, inner: Device, findings: Findings, most_rows: int | None = None) -> None:
        super().__init__(inner)
        self.findings, self.most_rows, self.weights = findings, most_rows, Weights()
        self.steps = 0
        """How many steps the programs that have run had."""
        self.batch = ""
        """What messages call the batch that is running."""
        self.declared: set[Precision] = set()

    def supports(self, step: Step) -> Supported | Declined:
        if isinstance(answer := super().supports(step), Supported):
            self.declared.add(answer.precision)
        return answer

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        buffer = super().allocate(size, purpose)
        if purpose == "weight":
            self.weights.add(buffer)
        elif purpose == "input":
            after_each_write(buffer, partial(self._check_arrival, buffer))
        return buffer

    def pack(self, data: Bytes, target: View) -> None:
        self.weights.keep(data, target)
        super().pack(data, target)

    def compile(self, steps: Sequence[Step]) -> Program:
        return _ComparedProgram(self, steps)

    def _check_arrival(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Steps are judged on the inputs that the device has, so none would show a wrong one."""
        if wrong := np.count_nonzero(buffer.read(offset, data.size) != data):
            message = f"`read` gives {wrong:,} other bytes than the {data.size:,} that were written"
            self.findings.failed(INPUTS, ViolationError(message))


class _ComparedProgram(Program):
    def __init__(self, device: Compared, steps: Sequence[Step]) -> None:
        self._device, self._findings = device, device.findings
        self._replayer = Replayer(
            device.inner,
            steps,
            device.weights,
            lambda span: self._findings.running(self._site(span)),
            device.most_rows,
        )
        self._unit_of = {at: unit for unit in self._replayer.units for at in unit}

    def run(self) -> Fence:
        replayer, right = self._replayer, True
        whole = range(len(replayer.steps))
        with np.errstate(all="ignore"):
            before = replayer.snapshot(whole)
            for unit in replayer.units:
                self._findings.reached(unit.start / len(whole))
                right &= self._check(unit)
            if right and len(replayer.units) > 1 and not self._findings.avoids(self._site(whole)):
                after = replayer.snapshot(whole)
                found = [*itertools.islice(wrong_spans(replayer, before, after), _MOST_SPANS)]
                after.restore()
                for span, violation in found:
                    self._fail_together(span, violation)
                if not found:
                    self._findings.passed(self._site(whole), Outcome())
        self._device.steps += len(whole)
        return Finished()

    def close(self) -> None:
        self._replayer.close()

    def _check(self, span: range) -> bool:
        """Whether a step or a fusion group is right. Either way it leaves the right results."""
        replayer, findings, site = self._replayer, self._findings, self._site(span)
        singles = [range(at, at + 1) for at in span]
        before, violation = replayer.snapshot(span), None
        if not findings.avoids(site, *map(self._site, singles)):
            if not (violation := caught(lambda: findings.passed(site, replayer.check(span)))):
                return True
            before.restore()
        if len(span) == 1:
            if violation:
                findings.failed(site, violation)
            else:
                findings.withheld(site)
            replayer.substitute(span)
        elif all([*map(self._check, singles)]) and violation:
            self._fail_together(*narrow_group(replayer, span, before, violation))
        return False

    def _fail_together(self, span: range, violation: ViolationError) -> None:
        if len(span) > 1:
            violation.add("each of these steps is right on its own")
        self._findings.failed(self._site(span), violation)

    def _site(self, span: range) -> Site:
        steps, first = self._replayer.steps, self._device.steps + span.start
        joined: Joined = "fused" if span.stop <= self._unit_of[span.start].stop else "program"
        where = f"op {first}" if len(span) == 1 else f"ops {first} to {first + len(span) - 1}"
        where += f", in {self._device.batch}" * bool(self._device.batch)
        if not any(steps[at].label for at in span):
            earlier = (steps[at].label for at in reversed(range(span.start)))
            if label := next(filter(None, earlier), None):
                where += f", after the op with {label}"
        return Site.of(self._replayer[span], joined if len(span) > 1 else "alone", where)
