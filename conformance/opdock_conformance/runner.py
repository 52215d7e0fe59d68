"""Runs subjects on a device, and keeps each one's tally and smallest failure."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from opdock_conformance import search
from opdock_conformance.cases import Case, Outcome, Subject, ViolationError
from opdock_conformance.combinations.narrowing import Narrower
from opdock_conformance.isolation import Answer, Isolated, first_to_answer
from opdock_conformance.results import Failure, Result
from opdock_conformance.search import Draw, Refitted, RowDraw
from opdock_conformance.waivers import Waiver

_SHRINK_SECONDS = 30
_NATIVE_TRIAL = 0.05
"""A `native_only` subject needs a native case among its first two and this share of the rest."""
_MOST_LOSSES = 3


class _OutOfTime(BaseException):
    """Stops a search. Hypothesis does not catch a `BaseException`."""


class Examiner:
    """Checks subjects on one device. A subject's cases depend only on the seed.

    `spares` are more processes with the same device open, which share each subject's cases.
    """

    def __init__(
        self,
        device: Isolated,
        profile: str,
        seed: int,
        *,
        shrink: bool = True,
        spares: Sequence[Isolated] = (),
        waiver_for: Callable[..., Waiver | None] = lambda *_: None,
    ) -> None:
        self._device, self._profile, self._seed, self._shrinks = device, profile, seed, shrink
        self._spares, self._waiver_for = spares, waiver_for
        self._failures = 0
        self._wrong: set[str] = set()
        """The subjects whose faults have been reported, which others need not report again."""
        self._losses: Counter[str] = Counter()
        self._ever_passed = False

    def examine(
        self,
        subject: Subject,
        on_case: Callable[[], object] = lambda: None,
        on_failure: Callable[[Result], object] = lambda _: None,
    ) -> Result:
        """`on_failure` gets the result at its first failure. Shrinking then changes it in place."""
        result, began = Result(subject), time.monotonic()
        # Each lost device costs seconds, and after a few alike the rest would tell nothing new.
        kind = subject.op or subject.layer
        if (self._losses[kind] if self._ever_passed else self._losses.total()) >= _MOST_LOSSES:
            result.abandoned = True
            return result
        failing = self._run_cases(result, on_case, on_failure)
        if failing and result.failure and self._shrinks and not result.failure.hung:
            self._shrink(result, failing)
        if not result.failure and result.starved:
            result.failure = Failure("its stated memory limits leave almost no case that can run")
        if failing and result.failure and not self._waiver_for(str(subject)):
            self._wrong.add(result.failure.culprit or str(subject))
        if result.failure:
            self._failures += 1
            self._losses[kind] += result.failure.lost
        self._ever_passed |= bool(result.cases)
        result.seconds = time.monotonic() - began
        return result

    def _run_cases(
        self, result: Result, on_case: Callable[[], object], on_failure: Callable[[Result], object]
    ) -> Draw | RowDraw | None:
        """Tally cases up to the first failure, and give the draw that failed."""
        subject, draws = result.subject, search.draws(result.subject, self._profile, self._seed)
        result.rows = [each.row.levels for each in draws if isinstance(each, RowDraw)]
        idle = [*(() if subject.exclusive else self._spares), self._device]
        running: dict[Isolated, tuple[int, Callable[[], Answer]]] = {}
        failed: int | None = None
        excused: dict[int, tuple[ViolationError, str, Waiver]] = {}
        """The cases that a waiver covers one by one. The run goes on past them."""

        def tally() -> None:
            nonlocal failed
            idle.append(device := first_to_answer(list(running)))
            at, finish = running.pop(device)
            if isinstance(answer := finish(), Outcome):
                result.count(answer, at)
                on_case()
            elif excuse := self._excuse(subject, answer):
                excused[at] = answer, *excuse
            elif answer.culprit in self._wrong:
                result.count(Outcome("empty"), at)
            elif failed is None or at < failed:  # So the order in which jobs end does not matter.
                is_first, failed = failed is None, at
                result.failure, result.first_picture = Failure.of(None, answer), answer.picture
                try:  # If the suite cannot draw the case, this raises, and no device is blamed.
                    result.failure = Failure.of(draws[at].case(), answer)
                except KeyboardInterrupt:
                    on_failure(result)
                    raise
                if is_first:
                    on_failure(result)

        for at, draw in enumerate(draws):
            if subject.native_only and at == 2 + int(len(draws) * _NATIVE_TRIAL):
                while running and not result.routes["native"]:
                    tally()
                if not result.routes["native"]:
                    break
            case = draw if isinstance(draw, RowDraw) else draw.case()
            if self._device.info.accelerator and subject.share and case is not draw:
                case = Refitted(str(subject), draw.key, case.patience)
            # The simplest case runs alone, so that a device which fails them all is lost only once.
            if not idle or (at == 1 and running):
                tally()
            if failed is not None:
                break
            device = idle.pop()
            running[device] = at, device.begin(case)
        while running:
            tally()
        if failed is None and excused:
            violation, waived_as, waiver = excused[min(excused)]
            result.failure = Failure.of(draws[min(excused)].case(), violation)
            result.waiver, result.waived_as = waiver.reason, waived_as
        return None if failed is None else draws[failed]

    def _excuse(self, subject: Subject, violation: ViolationError) -> tuple[str, Waiver] | None:
        """A waiver that covers this one case, after the name of the subject that it is for."""
        if (other := violation.culprit or violation.also) and (waiver := self._waiver_for(other)):
            return other, waiver
        if overflow := violation.overflow:
            for name in overflow.subject, violation.culprit or str(subject):
                if waiver := self._waiver_for(name, overflow.largest):
                    return name, waiver
        return None

    def _shrink(self, result: Result, draw: Draw | RowDraw) -> None:
        """Narrow the failure's row, if it has one, and then let Hypothesis reduce the rest."""
        from opdock_conformance.shrinking import shrink  # Most runs need no Hypothesis.

        # Each failure gets less time to shrink than the last, so that a run stays short.
        deadline = time.monotonic() + _SHRINK_SECONDS / (1 + self._failures)
        assert result.failure
        culprit = result.failure.culprit

        def violation_of(case: Case) -> ViolationError | None:
            if time.monotonic() > deadline:
                raise _OutOfTime
            answer = self._device.attempt(case)
            # A smaller case may meet another subject's fault, which would be no help with this one.
            if isinstance(answer, ViolationError) and answer.culprit == culprit:
                is_waived = answer.overflow and self._excuse(result.subject, answer)
                return None if is_waived else answer
            return None

        def keep(case: Case, violation: ViolationError) -> None:
            assert result.failure
            result.failure = replace(
                Failure.of(case, violation), only_when=result.failure.only_when
            )

        def fails_and_is_kept(each: RowDraw) -> bool:
            if violation := violation_of(each):
                keep(each.case(), violation)
            return bool(violation)

        def check(case: Case) -> None:
            if violation := violation_of(case):
                keep(case, violation)
                # Hypothesis sees one error for every failure, so a shrink may change the symptom.
                raise ViolationError("")

        with contextlib.suppress(ViolationError, _OutOfTime):
            if isinstance(draw, RowDraw):
                narrower = Narrower(draw, fails_and_is_kept)
                if narrower.narrow():
                    draw = narrower.draw
                    if not culprit:  # Or the case is another step, to which the row does not apply.
                        only_when = self._conditions(
                            Narrower(draw, lambda x: bool(violation_of(x)))
                        )
                        result.failure = replace(result.failure, only_when=only_when)
            shrink(draw.make, draw.key, check)

    def _conditions(self, narrower: Narrower) -> list[str] | None:
        """An accelerator runs other extents than a row's, so only its case shows those."""
        if self._device.info.accelerator:
            return narrower.level_conditions() or None
        return narrower.level_conditions() + narrower.size_conditions()
