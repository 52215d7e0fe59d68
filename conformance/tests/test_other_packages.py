"""Another package's op is tested like a built-in one, and can do a device no harm."""

import importlib
import json
import pickle
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opdock import FallbackWarning, Graph, InputError, Registry, Scheduler, dtypes, hookimpl, ops
from opdock import installed as registry
from opdock.dtypes import f32, i32
from opdock_conformance import OperandSpec, OpStrategy, catalog, checker, search
from opdock_conformance.cases import Outcome
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.reports import comparison, document, stored, wholeness
from opdock_conformance.results import Failure, Report, Result, Settings

PAGE = (Path(__file__).parents[2] / "docs" / "library.md").read_text("utf-8")
(SWISH,) = (x for x in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "class Swish" in x)
QUICK = "--op", "mypackage.swish", "--profile", "quick", "--seed", 1, "-j", 1
KERNEL = """
def swish(x, out, beta):
    out[...] = x / (1 + np.exp(-beta * x))
    out[..., 8:] += {error}
KERNELS["mypackage.swish"] = swish
"""


class Lookup(ops.Op):
    """Chosen rows of a table, each by a matrix. It has no decomposition."""

    name = "tests.lookup"

    def __call__(self, table, ids, matrix, *, kind, gain, out=None):
        table = self.table("table", table, ranks=(2,))
        if matrix.shape[1] != table[0].shape[1]:
            self.fail("the widths differ")
        shape = (ids.shape[0], matrix.shape[0])
        return self.emit([ids, matrix], f32, shape, out, tables=[table], kind=kind, gain=gain)

    def reference(self, table, ids, matrix, *, kind, gain):
        rows = table[ids[:, 0]] * gain
        return (abs(rows) if kind == "abs" else rows) @ matrix.T


lookup = Lookup()
TYPES = [dtypes.f16, dtypes.q8_0, dtypes.named("q4_k")]
LOOKUP = OpStrategy(
    lookup,
    {
        "table": OperandSpec("entries width", types=TYPES, table=True),
        "ids": OperandSpec("rows 1", types=[i32]),
        "matrix": OperandSpec("2*half width", weight=True),
    },
    "rows 2*half",
    attrs={"kind": ["plain", "abs"], "gain": [1, 0.5]},
    axes={"half": [4, 16]},
    values=lambda table, ids, **_: {"ids": ids % len(table)},
)


@pytest.fixture
def provide(monkeypatch):
    """Installs, in this process, a plugin for each function, which is its hook."""

    def forget():
        catalog._added.cache_clear()
        catalog._added_subjects.cache_clear()

    def install(*hooks):
        plugins = {
            f"p{at}": type("Plugin", (), {"opdock_strategies": staticmethod(hookimpl(hook))})()
            for at, hook in enumerate(hooks)
        }
        monkeypatch.setattr(catalog, "installed", lambda: Registry(plugins))
        forget()
        return catalog.subjects()[len(SUBJECTS) :]

    yield install
    forget()


@pytest.fixture
def swish(tmp_path, monkeypatch):
    (tmp_path / "docs_swish.py").write_text(SWISH)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("docs_swish")
    del sys.modules["docs_swish"]


def test_it_has_the_subjects_and_dimensions_of_a_built_in_op(provide, swish):
    names = [str(x) for x in provide(swish.opdock_strategies)]
    like = [str(x) for x in SUBJECTS if x.op == "softmax"]
    assert names == [x.replace("softmax", "mypackage.swish") for x in like]
    own, built_in = (
        next(iter(catalog.strategy_named(x).families.values())).space.dimensions
        for x in ("mypackage.swish", "unary")
    )
    assert own.keys() - built_in.keys() == {"beta"}
    assert built_in.keys() <= own.keys()
    assert pickle.loads(pickle.dumps(swish.swish)) is swish.swish


def test_tables_types_kinds_and_fixed_axes_are_drawn(provide):
    subjects = {str(x): x for x in provide(lambda: [LOOKUP])}
    assert not catalog.problems()
    assert {"ops/tests.lookup abs q8_0", "claims/tests.lookup plain q4_k"} <= subjects.keys()
    device, routes = Interpreter(), Counter()
    for name in "ops/tests.lookup abs q8_0", "claims/packing tests.lookup":
        for case in search.cases(subjects[name], "quick", 0):
            answer = case.attempt(device)
            assert isinstance(answer, Outcome), answer
            routes[answer.route] += 1
            assert getattr(case, "call", case).operands["matrix"].layout.shape[0] % 2 == 0
    assert routes["native"] > 10


class Unwritten(Lookup):
    def decompose(self, *_, **__):
        pass


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda: 1 / 0, "plugin p0 is broken: .*division by zero"),
        (lambda: [lookup], "not an OpStrategy"),
        (lambda: [replace(LOOKUP, op=ops.softmax)], "softmax is built in"),
        (lambda: [replace(LOOKUP, output="rows, half")], "the shape of out must be"),
        (lambda: [replace(LOOKUP, output="rows 3*half")], "out must be f32"),
        (lambda: [replace(LOOKUP, attrs={"kind": "abs"})], "kind needs a list"),
        (lambda: [replace(LOOKUP, axes={"hafl": [1]})], "no shape has the axis hafl"),
        (lambda: [replace(LOOKUP, values=lambda **_: {"id": 0})], "`values` gave 'id'"),
        (lambda: [replace(LOOKUP, values=lambda ids, **_: {"ids": ids + 9999})], "IndexError"),
        (lambda: [replace(LOOKUP, op=Unwritten())], "does not write to `out`"),
    ],
)
def test_a_broken_strategy_is_left_out_with_its_cause(provide, swish, hook, cause):
    assert {x.op for x in provide(hook, swish.opdock_strategies)} == {"mypackage.swish"}
    (problem,) = catalog.problems()
    assert re.search(cause, problem, re.DOTALL), problem
    with pytest.raises(InputError, match=cause):
        catalog.op_named("tests.lookup")


def report_of(subjects, failing=lambda subject: False):
    results = [
        Result(x, Counter(native=1), failure=Failure("wrong") if failing(x) else None)
        for x in subjects
    ]
    return Report(registry().resolve("reference"), Settings("quick", 0), results, 0)


def test_its_failures_are_reported_but_are_no_part_of_a_verdict(provide, swish):
    provide(swish.opdock_strategies)
    report = report_of(catalog.subjects(), lambda x: not x.built_in)
    checker.record("reference", report)
    assert (report.status, report.complete) == ("failed", True)
    assert registry().verdict(report.info).status == "passed"


def test_reports_plan_it_and_compare_across_its_removal(provide, swish, tmp_path):
    def written(subjects, failing=lambda subject: False):
        path = tmp_path / "report.json"
        path.write_text(json.dumps(document.document([report_of(subjects, failing)])))
        return stored.load(path)

    provide(swish.opdock_strategies)
    whole, lacking = written(catalog.subjects()), written(SUBJECTS)
    failed = written(catalog.subjects(), lambda x: str(x) == "ops/mypackage.swish")
    provide()
    assert not wholeness.problems([("whole", whole)])
    assert "ops/mypackage.swish" in wholeness.problems([("lacking", lacking)])[0]
    regressions = [comparison.compare(whole, x).regressions for x in (failed, written(SUBJECTS))]
    assert regressions == [1, 0]


def test_a_strategy_that_raises_later_ends_only_its_subject(provide, swish):
    (declared,) = swish.opdock_strategies()
    calls = iter(range(1))  # Enough for the first trial.
    subjects = provide(
        lambda: [replace(declared, values=lambda x: {"x": x + 0 / (1 - next(calls, 1))})]
    )
    chosen = [next(x for x in subjects if x.name.startswith("repeats")), SUBJECTS[0]]
    first, second = checker.run("reference", chosen, Settings("quick", 0)).results
    assert "could not be drawn: ZeroDivisionError" in first.failure.message
    assert second.status == "passed"


def test_an_op_with_no_decomposition_goes_whole_to_a_later_device(needs_cpu):
    graph = Graph()
    table, ids = graph.constant([[1, -2], [3, 4]]), graph.constant([[0]], i32)
    graph.output("y", lookup(table, ids, table, kind="abs", gain=1) + 1)
    with Scheduler("cpu", "reference") as scheduler:
        with pytest.warns(FallbackWarning, match="tests.lookup falls back to reference"):
            plan = scheduler.compile(graph)
        assert plan.run()["y"].tolist() == [[-2, 12]]


def test_declaring_a_strategy_loads_nothing_of_the_suite():
    code = "import sys, opdock_conformance; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "hypothesis", "opdock_conformance.layers"} & {*loaded}


def test_a_wrong_kernel_is_shrunk_saved_replayed_and_exported(opdock, install, demo, tmp_path):
    install("mypackage", SWISH)
    demo(KERNEL.format(error=1))
    result = opdock("conform", "demo", *QUICK, "--layer", "ops", "--html", "r.html")
    assert result.returncode == 1, result.stderr
    assert "It fails only when columns > 8" in result.stdout
    assert "x: f32[9]" in result.stdout
    assert "<b>mypackage.swish</b>" in (tmp_path / "r.html").read_text("utf-8")
    case = re.search("To replay it: opdock replay (.*)", result.stdout)[1]
    assert opdock("replay", case).returncode == 1
    with np.load(tmp_path / opdock("export", case).stdout.strip()) as exported:
        assert "attrs/beta" in exported


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "route"),
    [("demo", "native"), ("cpu", "decomposed"), ("reference+minimal", "decomposed")],
)
def test_the_docs_op_passes_whole_or_decomposed(opdock, install, demo, tmp_path, device, route):
    install("mypackage", SWISH)
    demo(KERNEL.format(error=0))
    result = opdock("conform", device, "--op", "mypackage.swish", "--seed", 1, "--json", "r.json")
    assert result.returncode == 0, result.stdout + result.stderr
    (run,) = json.loads((tmp_path / "r.json").read_text())["devices"]
    assert {cell["state"] for cell in run["ops"]} == {route}
