"""Runs the suite on the mutants."""

from fnmatch import fnmatchcase
from functools import partial

from opdock_conformance.isolation import Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.mutants import MUTANTS, PREVENTED, open_mutant
from opdock_conformance.mutants.base import Mutant
from opdock_conformance.results import Result
from opdock_conformance.runner import Examiner

_TIMEOUT = 10.0


def first_failure(
    mutant: Mutant, profile: str, seed: int, *, thorough: bool = True
) -> Result | None:
    """The first subject that the mutant fails. Unless `thorough`, only its suspects are tried."""
    suspects = [each for each in SUBJECTS if fnmatchcase(str(each), mutant.suspects)]
    others = [each for each in SUBJECTS if thorough and each not in suspects]
    with Isolated(partial(open_mutant, mutant.name), _TIMEOUT) as device:
        examiner = Examiner(device, profile, seed, shrink=False)
        results = map(examiner.examine, [*suspects, *others])
        return next((result for result in results if result.failure), None)


def self_test(profile: str, seed: int) -> bool:
    """Print the layer that catches each mutant, and say whether all were caught."""
    print(f"{len(MUTANTS)} faulty backends; profile {profile}, seed {seed}\n")
    width, missed = max(map(len, MUTANTS)), 0
    print(f"{'fault':{width}}  {'layer':8}  subject")
    for name, mutant in MUTANTS.items():
        result = first_failure(mutant, profile, seed)
        where = f"{result.subject.layer:8}  {result.subject.name}" if result else "MISSED"
        print(f"{name:{width}}  {where}", flush=True)
        missed += not result
    print("\nThe core prevents these, as its tests show:")
    for fault, test in PREVENTED.items():
        print(f"  {fault}: {test}")
    print(f"\ncaught {len(MUTANTS) - missed} of {len(MUTANTS)}")
    return not missed
