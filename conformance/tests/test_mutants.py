"""The suite must fail each faulty backend, for its fault, and pass the same backend without it."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from opdock import dtypes, ops
from opdock_conformance import search, selftest
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.layers.claims import DESCRIPTION
from opdock_conformance.mutants import MUTANTS, PREVENTED, attention, claims, joint, programs
from opdock_conformance.runner import Examiner
from opdock_conformance.strategies import STRATEGIES


def test_every_op_has_a_strategy():
    assert [strategy.op for strategy in STRATEGIES] == list(ops.ALL)


def test_the_sinks_are_a_subject_beside_those_of_the_cache_types():
    names = {x.name for x in SUBJECTS if (x.layer, x.op) == ("ops", "attention")}
    assert {f"attention {x}" for x in (*dtypes.CACHE_TYPES, "f16 sinks")} <= names
    (subject,) = (x for x in SUBJECTS if x.name == "attention f16 sinks")
    assert "sinks" in next(search.cases(subject, "quick", 0)).operands


# A quick run checks only the first mutant of each family of suspected subjects.
QUICK = {x.suspects.partition(" ")[0]: x.name for x in reversed(MUTANTS.values())}.values()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in MUTANTS]
)
def test_a_mutant_is_caught(name):
    result = selftest.first_failure(MUTANTS[name], "standard", seed=0, thorough=False)
    assert result
    # Any other exception would be a slip in the mutant, and not its fault.
    assert not re.search(r"raised (?!Device|OutOfMemory)", result.failure.message)


@pytest.mark.parametrize(
    ("device", "subjects"),
    [
        (attention.Tiled, "ops/attention f16"),
        (attention.Tiled, "ops/attention *"),
        (programs.Queued, "protocol/dialogue"),
        (programs.Queued, "models/*"),
        (claims.Packer, "claims/packing matmul"),
        (joint.Joined, "claims/copy between devices"),
        (joint.Joined, "claims/all-reduce"),
        ("reference+linked", "claims/copy between devices"),
        ("reference+linked", "claims/all-reduce"),
        (Interpreter, "graphs/*"),
    ],
)
@pytest.mark.slow
def test_a_mutants_base_passes(device, subjects):
    with Isolated(device) as isolated:
        examiner = Examiner(isolated, "quick", seed=0, shrink=False)
        results = [examiner.examine(x) for x in SUBJECTS if fnmatchcase(str(x), subjects)]
    assert {result.status for result in results} == {"passed"}


def test_each_prevented_fault_has_its_test():
    tests = "".join(x.read_text() for x in Path(__file__).parents[2].glob("framework/tests/*.py"))
    assert all(f"def {name}(" in tests for name in PREVENTED.values())


def test_the_self_test_prints_the_layer_and_fails_on_a_miss(monkeypatch, capsys):
    name = "fences: one signals before its program's last step"
    monkeypatch.setattr(selftest, "MUTANTS", {name: MUTANTS[name]})
    assert selftest.self_test("quick", 0)
    assert f"{name}  protocol  dialogue" in capsys.readouterr().out
    monkeypatch.setattr(selftest, "SUBJECTS", [DESCRIPTION])
    assert not selftest.self_test("quick", 0)
    assert "MISSED" in capsys.readouterr().out
