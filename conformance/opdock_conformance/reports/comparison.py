"""What got worse or better from one report to another."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from opdock import InputError
from opdock_conformance.reports.stored import StoredInfo, StoredReport, StoredRun, StoredSubject

_OF_ANOTHER_PACKAGE = re.compile(r"(ops|protocol|limits|claims)/.*\.")
"""The subjects of another package's op, whose name has a dot."""
_CASES_DEPEND_ON = (
    *("profile", "seed", "model"),
    *("opdock", "interface", "hypothesis", "covertable", "numpy"),
)
_FLOATS = ("f32", "tf32", "f16", "bf16")
"""From the tightest. int8 comes after them, by the size of its blocks."""
_ERROR_FACTOR, _LEAST_ERROR_RISE = 4, 0.1
"""An error is much larger if it grew by this factor, and by this share of its bound."""
_STANDARD_ERRORS = 4
"""With other cases, a fall in the native share by fewer of these may be chance."""
_IDENTITIES: tuple[Callable[[StoredInfo], object], ...] = (
    lambda info: (info.name, info.description, info.hardware_id),
    lambda info: (info.name.partition(":")[0], info.description, info.hardware_id),
    lambda info: info.name,
)
"""Ways to find a device again, in order. The name comes last, as an update may renumber cards."""


class Change(Enum):
    """A kind of finding, with its heading. They are shown in this order."""

    FAILS = "Newly fail"
    LOWER_LEVEL = "No longer at the full level"
    NOT_RUN = "No longer run"
    NOT_NATIVE = "No longer native, in some cases or all"
    LOOSER = "Looser precision"
    LARGER_ERROR = "Much larger error, as a share of the bound"
    DECLINED = "Newly declined levels"
    FAILS_UNCOMPARED = "Fail, and the old report did not run them"
    STILL_FAILS = "Still fail"
    FIXED = "Fixed"


_HARMLESS = (Change.FAILS_UNCOMPARED, Change.STILL_FAILS, Change.FIXED)


@dataclass(frozen=True)
class Finding:
    change: Change
    subject: str
    detail: str = ""
    certain: bool = True
    """False if it may come from the reports' different cases, and not from the device."""

    @property
    def is_regression(self) -> bool:
        return self.certain and self.change not in _HARMLESS

    def __str__(self) -> str:
        return f"{self.subject}: {self.detail}" if self.detail else self.subject


@dataclass(frozen=True)
class DeviceComparison:
    name: str
    notes: Sequence[str]
    """What differs in its driver and plugin, and how far the two runs can be compared."""
    findings: Sequence[Finding]

    def lines(self) -> Iterator[str]:
        yield self.name
        yield from (f"  {note}" for note in self.notes)
        for certain in True, False:
            for change in Change:
                found = [x for x in self.findings if (x.change, x.certain) == (change, certain)]
                if found:
                    doubt = "" if certain else "; perhaps by chance, so not counted"
                    yield f"  {change.value} ({len(found)}{doubt}):"
                    yield from (f"    {finding}" for finding in found)


@dataclass(frozen=True)
class Comparison:
    notes: Sequence[str]
    """What differs in the settings and versions."""
    devices: Sequence[DeviceComparison]

    @property
    def regressions(self) -> int:
        return sum(x.is_regression for device in self.devices for x in device.findings)

    def lines(self) -> Iterator[str]:
        yield from self.notes
        for device in self.devices:
            yield from device.lines()
        yield f"Regressions: {self.regressions}." if self.regressions else "No regressions."


def compare(old: StoredReport, new: StoredReport) -> Comparison:
    if bool(old.model) != bool(new.model):
        raise InputError("a report on a model cannot be compared with one of the suite")
    same_draws = all(old.facts.get(key) == new.facts.get(key) for key in _CASES_DEPEND_ON)
    notes = _differences(old.facts | {"shard": old.shard}, new.facts | {"shard": new.shard})
    devices = []
    for before, after in _paired(old.devices, new.devices):
        if before and after:
            same_cases = same_draws and _built_in(before.planned) == _built_in(after.planned)
            elsewhere = set() if old.shard == new.shard else _of_other_shards(before, after, new)
            devices.append(_compare_runs(before, after, same_cases, elsewhere))
        elif before:
            gone = Finding(Change.NOT_RUN, "every subject", "the new report lacks this device")
            devices.append(DeviceComparison(before.device.name, [], [gone]))
        elif after:
            found = [x for each in after.subjects for x in _status_changes(None, each)]
            devices.append(DeviceComparison(after.device.name, ["It is new."], found))
    return Comparison(notes, devices)


def _built_in(subjects: Sequence[str] | None) -> list[str]:
    return [name for name in subjects or () if not _OF_ANOTHER_PACKAGE.match(name)]


def _of_other_shards(old: StoredRun, new: StoredRun, report: StoredReport) -> set[str]:
    """The subjects of the old run that the new one, which is in `report`, left to other shards."""
    before, after = ({str(each) for each in run.subjects} for run in (old, new))
    if before.isdisjoint(after):
        raise InputError("the reports are of different shards, and have no subject in common")
    if not report.shard:
        return set()
    number, count = map(int, report.shard.split("/"))
    dealt = set((new.planned or [])[number - 1 :: max(1, count)])
    # A run of only some ops or layers deals out those alone, and its report does not name them.
    return before - (dealt if after <= dealt else after)


def _paired(
    old: Sequence[StoredRun], new: Sequence[StoredRun]
) -> list[tuple[StoredRun | None, StoredRun | None]]:
    """Each device's two runs. Reports of one device each are compared whatever those are."""
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    partners, unpaired = dict[int, StoredRun](), list(new)
    for key in _IDENTITIES:
        for at, run in enumerate(old):
            alike = [each for each in unpaired if key(each.device) == key(run.device)]
            if alike and at not in partners:
                partners[at] = alike[0]
                unpaired.remove(alike[0])
    return [
        *((run, partners.get(at)) for at, run in enumerate(old)),
        *((None, run) for run in unpaired),
    ]


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> object:
        return "none" if value in (None, "") else value

    pairs = {key: (shown(old.get(key)), shown(new.get(key))) for key in {**old, **new}}
    return [f"{key}: {was} -> {now}" for key, (was, now) in pairs.items() if was != now]


def _compare_runs(
    old: StoredRun, new: StoredRun, same_cases: bool, elsewhere: set[str]
) -> DeviceComparison:
    """`elsewhere` has the subjects that the new run was not meant to have."""
    before, after = ({str(each): each for each in run.subjects} for run in (old, new))
    findings: list[Finding] = []
    known = {*after, *(new.planned or ())}
    dropped = [name for name in before if _OF_ANOTHER_PACKAGE.match(name) and name not in known]
    if old.level == "full" != new.level:
        findings.append(Finding(Change.LOWER_LEVEL, new.level, "it may now decline any step"))
    for name in (name for name in before | after if name not in elsewhere and name not in dropped):
        was, now = before.get(name), after.get(name)
        findings += _status_changes(was, now)
        if was and now and was.status == now.status == "passed":
            findings += _quality_changes(was, now, same_cases)
    findings += _newly_declined(old, new, same_cases)
    notes = _differences(old.facts, new.facts)
    shared, added = len(before.keys() & after.keys()), len(after.keys() - before.keys())
    notes.append(f"Subjects in both reports: {shared}. Only in the new one: {added}.")
    if dropped:
        notes.append(f"Subjects of ops that are no longer installed: {len(dropped)}.")
    if elsewhere:
        notes.append(f"Left to other shards, and so not compared: {len(elsewhere)}.")
    if not same_cases:
        notes.append("The cases differ. For an exact comparison, use one seed, profile and opdock.")
    return DeviceComparison(new.device.name, notes, findings)


def _status_changes(old: StoredSubject | None, new: StoredSubject | None) -> Iterator[Finding]:
    ran_before = old is not None and old.status not in ("skipped", "not run")
    if new is None:
        if ran_before:
            yield Finding(Change.NOT_RUN, str(old), "the new report lacks it")
    elif new.status in ("skipped", "not run") and ran_before:
        cause = "the device runs none of its cases" if new.clean else _symptom(new)
        yield Finding(Change.NOT_RUN, str(new), cause)
    elif not new.clean:
        if old and old.clean:
            yield Finding(Change.FAILS, str(new), _symptom(new))
        else:
            change = Change.STILL_FAILS if ran_before else Change.FAILS_UNCOMPARED
            yield Finding(change, str(new), _symptom(new))
    elif old and not old.clean and new.status == "passed":
        yield Finding(Change.FIXED, str(new))


def _symptom(subject: StoredSubject) -> str:
    text = subject.failure.text.partition("\n")[0] if subject.failure else subject.status
    return f"{text} (waived: {subject.waiver})" if subject.status == "waived" else text


def _quality_changes(old: StoredSubject, new: StoredSubject, same_cases: bool) -> Iterator[Finding]:
    """How a subject that passed both times got worse."""
    yield from _lost_native(old, new, same_cases)
    detail = f"{'; '.join(old.precisions)} -> {'; '.join(new.precisions)}"
    if _is_looser(old.precisions, new.precisions):
        # A subject without a type mixes types, so its precisions depend on which were drawn.
        yield Finding(Change.LOOSER, str(new), detail, certain=same_cases or bool(new.type))
    elif _lost_the_tightest(old.precisions, new.precisions):
        # It may have been declared only for the parts of calls that are now native.
        yield Finding(Change.LOOSER, str(new), detail, same_cases and old.routes == new.routes)
    was, now = old.worst_error_over_bound, new.worst_error_over_bound
    same_bounds = set(old.precisions) == set(new.precisions)
    if same_bounds and now >= max(_ERROR_FACTOR * was, was + _LEAST_ERROR_RISE):
        yield Finding(Change.LARGER_ERROR, str(new), f"{was:.2f} -> {now:.2f}", certain=same_cases)


def _lost_native(old: StoredSubject, new: StoredSubject, same_cases: bool) -> Iterator[Finding]:
    # Cases that were too large are left out, since they depend on the memory that was free.
    was, now = (x.routes.get("native", 0) for x in (old, new))
    old_total, new_total = (x.cases + x.routes.get("declined", 0) for x in (old, new))
    if not old_total or not new_total or now / new_total >= was / old_total:
        return
    detail = f"{was} of {old_total} cases -> {now} of {new_total}"
    if same_cases:
        if now < was and new_total - now > old_total - was:
            yield Finding(Change.NOT_NATIVE, str(new), detail)
        return
    share = min(1, (was + now) / (old_total + new_total))
    spread = math.sqrt(share * (1 - share) * (1 / old_total + 1 / new_total))
    clear = was / old_total - now / new_total >= _STANDARD_ERRORS * spread
    if clear or not now:
        certain = clear or (was == old_total and bool(new.type))
        yield Finding(Change.NOT_NATIVE, str(new), detail, certain)


def _is_looser(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a precision has appeared that is looser than the old ones, or replaces a tighter."""
    added, dropped = set(new) - set(old), set(old) - set(new)
    if not old or not added:
        return False
    before, after = _looseness(dropped or old), _looseness(added)
    return any(amount > before.get(respect, 0) for respect, amount in after.items())


def _lost_the_tightest(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether some precisions are gone, and all that remain are looser."""
    dropped = [each for each in old if each not in new]
    return bool(new) and all(_is_looser(dropped, [each]) for each in new)


def _looseness(precisions: Iterable[str]) -> dict[str, float]:
    """How loose the loosest is in each respect. A part that is not known counts as looser."""
    amounts: dict[str, float] = {}
    for respect, amount in (each for precision in precisions for each in _respects(precision)):
        amounts[respect] = max(amount, amounts.get(respect, 0))
    return amounts


def _respects(precision: str) -> Iterator[tuple[str, float]]:
    parts = precision.split(", ")
    yield "flushing", "with subnormals" not in parts
    for part in parts:
        first, _, rest = part.partition(" ")
        if block := re.fullmatch(r"int8/([0-9]{1,9})", part):
            yield "", int(block[1])
        elif first in _FLOATS:
            yield rest, _FLOATS.index(first)
        elif errors := re.findall(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?) (absolute|relative)", rest):
            yield from ((f"{first} {kind}", float(error)) for error, kind in errors)
        elif part != "with subnormals" and rest != "within 0":
            yield part, 1


def _newly_declined(old: StoredRun, new: StoredRun, same_cases: bool) -> Iterator[Finding]:
    before = {each.op: set(map(frozenset, each.declined)) for each in old.pairs or ()}
    for each in new.pairs or ():
        was, now = ({str(x): x for x in run.subjects if x.op == each.op} for run in (old, new))
        # Levels are pooled over an op's subjects, so with fewer of those, fewer run natively.
        if each.op not in before or was.keys() - now.keys():
            continue
        # A subject stops at its first failure, so the old run may never have tried these levels.
        tried = all(name in was and was[name].clean for name in now)
        certain = same_cases and tried and _too_large(now.values()) <= _too_large(was.values())
        for levels in each.declined:
            if not any(known <= set(levels) for known in before[each.op]):
                yield Finding(Change.DECLINED, each.op, " with ".join(levels), certain)


def _too_large(subjects: Iterable[StoredSubject]) -> int:
    """How many cases found too little memory free. Their levels count as declined."""
    return sum(each.routes.get("too large", 0) for each in subjects)
