"""Whether reports are one whole run: nothing missing, nothing twice, and totals that add up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from opdock_conformance.cases import RAN
from opdock_conformance.reports.stored import StoredReport, StoredRun, StoredSubject

Files = Sequence[tuple[str, StoredReport]]
"""Reports, each with the name of its file."""

_MOST_LISTED = 5


def problems(files: Files) -> list[str]:
    """Each reason why the reports, taken together, are not one whole run."""
    found = [f"{name}: {each}" for name, report in files for each in contradictions(report)]
    if mismatches := list(_mismatches(files)):  # What is missing has no meaning across two runs.
        return found + mismatches
    found += _shard_problems([report.shard for _, report in files if report.shard])
    for device, runs in _by_device(files).items():
        found += (f"{device}: {gap}" for gap in _gaps(runs))
    return found


def summary(files: Files) -> Iterator[str]:
    """A line for each device of a whole run."""
    first = files[0][1]
    for device, runs in _by_device(files).items():
        counts = Counter(subject.status for run in runs for subject in run.subjects)
        subjects = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        settings = first.model or f"{first.profile}, seed {first.seed}"
        level = f" at the {runs[0].level} level" * (runs[0].level != "full")
        yield f"{device} {_status(counts)}{level} ({settings}). Subjects: {subjects}."
        if runs[0].planned is None:
            yield '  It does not list its planned subjects, so this trusts its "complete".'


def contradictions(report: StoredReport) -> Iterator[str]:
    """Each place where one report disagrees with itself."""
    for device, run in report.runs.items():
        yield from (f"{device}: {each}" for each in _wrong_totals(run))
        if twice := _repeated(map(str, run.subjects)):
            yield f"{device}: subjects that are there more than once: {_listed(twice)}"
        if wrong := [str(subject) for subject in run.subjects if not _agrees(subject)]:
            yield f"{device}: subjects whose status or cases are inconsistent: {_listed(wrong)}"
        if run.planned is None:
            continue
        present, planned = set(map(str, run.subjects)), set(run.planned)
        if extra := sorted(present - planned):
            yield f"{device}: subjects that were not planned: {_listed(extra)}"
        if not report.shard and run.complete != (planned <= present):
            counted = f"{len(planned & present)} of {len(planned)} subjects"
            yield f'{device}: "complete" is {str(run.complete).lower()}, but it has {counted}'


def _wrong_totals(run: StoredRun) -> Iterator[str]:
    counts = Counter[str](subject.status for subject in run.subjects)
    routes = sum((Counter(subject.routes) for subject in run.subjects), Counter[str]())
    totals = {
        "status": (run.status, _status(counts)),
        "counts": (_nonzero(run.counts), _nonzero(counts)),
        "cases": (run.cases, sum(subject.cases for subject in run.subjects)),
        "routes": (_nonzero(run.routes), _nonzero(routes)),
    }
    for key, (stated, actual) in totals.items():
        if stated != actual:
            yield f'"{key}" is {stated}, but its subjects give {actual}'


def _nonzero(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in sorted(counts.items()) if count}


def _status(statuses: Iterable[str]) -> str:
    """A device's status, given those that its subjects have."""
    found = set(statuses)
    if found & {"failed", "not run"}:
        return "failed"
    return "waived" if "waived" in found else "passed"


def _agrees(subject: StoredSubject) -> bool:
    """Whether its cases are those of its routes, and its status follows from the rest."""
    if subject.cases != sum(subject.routes.get(route, 0) for route in RAN):
        return False
    if subject.clean:
        return not subject.failure and bool(subject.cases) == (subject.status == "passed")
    return bool(subject.failure) and bool(subject.waiver) == (subject.status == "waived")


def _mismatches(files: Files) -> Iterator[str]:
    """How each report differs from the first, in what the shards of a run share."""
    (first_name, first), *others = files
    for name, report in others:
        ours, theirs = _shared_facts(report), _shared_facts(first)
        apart = f"{name} is not of the same run as {first_name}"
        if ours["devices"] != theirs["devices"]:
            yield f"{apart}: it has {ours['devices']}, not {theirs['devices']}"
            continue
        for key in theirs | ours:
            if ours.get(key) != theirs.get(key):
                yield f"{apart}: its {key} is {ours.get(key)!r}, not {theirs.get(key)!r}"
        if any(run.planned != first.runs[device].planned for device, run in report.runs.items()):
            yield f"{apart}: it plans other subjects"


def _shared_facts(report: StoredReport) -> dict[str, object]:
    facts = report.facts | {
        "devices": ", ".join(sorted(report.runs)),
        "number of shards": report.shard and int(report.shard.partition("/")[2]),
    }
    for device, run in report.runs.items():
        facts |= {f"{key} for {device}": value for key, value in run.facts.items()}
    return facts


def _shard_problems(shards: Sequence[str]) -> Iterator[str]:
    if not shards:
        return
    count = int(shards[0].partition("/")[2])
    given = [int(shard.partition("/")[0]) for shard in shards]
    if outside := [f"{at}/{count}" for at in given if not 1 <= at <= count]:
        yield f"there can be no shard {_listed(outside)}"
    if twice := _repeated(f"{at}/{count}" for at in given):
        yield f"shards that are given more than once: {_listed(twice)}"
    if absent := count - len({at for at in given if 1 <= at <= count}):
        missing = (f"{at}/{count}" for at in range(1, count + 1) if at not in given)
        yield f"missing shards: {_listed(list(islice(missing, _MOST_LISTED)), absent)}"


def _by_device(files: Files) -> dict[str, list[StoredRun]]:
    runs = defaultdict(list)
    for _, report in files:
        for device, run in report.runs.items():
            runs[device].append(run)
    return runs


def _gaps(runs: Sequence[StoredRun]) -> Iterator[str]:
    """What one device's runs lack, or have in common, as parts of a whole."""
    names = [name for run in runs for name in dict.fromkeys(map(str, run.subjects))]
    if twice := _repeated(names):
        yield f"subjects that are in more than one report: {_listed(twice)}"
    if planned := runs[0].planned:
        if missing := sorted(set(planned) - set(names), key=planned.index):
            yield f"it lacks {len(missing)} of {len(planned)} subjects: {_listed(missing)}"
    elif not names or not any(run.complete for run in runs):
        yield f"the run was partial or interrupted, and has only {len(set(names))} subjects"


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _listed(names: Sequence[str], total: int | None = None) -> str:
    """The first few of `names`, and how many more there are."""
    more = (total or len(names)) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
