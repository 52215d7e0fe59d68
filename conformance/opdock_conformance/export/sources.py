"""The calls to export: those that the suite draws for some subjects, or those in saved cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from opdock import GraphError, InputError
from opdock_conformance import catalog, saved, search
from opdock_conformance.calls import Call
from opdock_conformance.cases import Case, Subject
from opdock_conformance.combinations.scenarios import Scenario


@dataclass(frozen=True)
class Source:
    """A call, and where it came from."""

    call: Call
    subject: str
    origin: str
    number: int = 0
    """Its place among its subject's cases."""


def choose_subjects(
    op_names: Sequence[str], layers: Sequence[str], globs: Sequence[str]
) -> list[Subject]:
    """The subjects of single ops that pass each of these filters, if it is not empty."""
    chosen = {catalog.op_named(name).name for name in op_names}
    for glob in globs:
        if not any(fnmatchcase(str(subject), glob) for subject in catalog.subjects()):
            raise InputError(f"no subject matches {glob!r}; they have names like 'ops/matmul q8_0'")
    return [
        subject
        for subject in catalog.subjects()
        if subject.op
        and (not chosen or subject.op in chosen)
        and (not layers or subject.layer in layers)
        and (not globs or any(fnmatchcase(str(subject), glob) for glob in globs))
    ]


def drawn(subjects: Sequence[Subject], profile: str, seed: int) -> Iterator[Source]:
    """The single calls that `opdock conform` runs with this profile and seed."""
    for subject in subjects:
        for number, case in enumerate(search.cases(subject, profile, seed)):
            if isinstance(call := _bare(case), Call) and _has_results(call):
                yield Source(call, str(subject), f"profile {profile}, seed {seed}", number)


def from_file(path: Path) -> Source:
    """The call in a saved case."""
    loaded = saved.load(path)
    if not isinstance(call := loaded.case, Call):
        raise InputError(f"cannot export {path}: its case is not a single call of an op")
    try:
        call.graph()
    except (GraphError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use the case in {path}: {error}") from None
    if not _has_results(call):
        raise InputError(f"cannot export {path}: its result is empty")
    return Source(call, loaded.subject, f"a case saved on {loaded.device}")


def _bare(case: Case) -> Case:
    """A test bench runs one kernel, so what goes on around a call is left out."""
    return case.call if isinstance(case, Scenario) else case


def _has_results(call: Call) -> bool:
    """The core sends a kernel no step that has nothing to write."""
    return any(0 not in x.layout.shape for target in call.targets().values() for x in target)
