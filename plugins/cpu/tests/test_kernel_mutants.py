"""The mutation tool in benchmarks/kernel_mutants."""

import ctypes
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest
from benchmarks.kernel_mutants import equivalents, mutants, toolchain
from benchmarks.kernel_mutants.builds import Builds
from benchmarks.kernel_mutants.campaign import Campaign
from benchmarks.kernel_mutants.journal import Journal
from benchmarks.kernel_mutants.suite import Answer, Suite
from benchmarks.kernel_mutants.targets import Target, assembly

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tool needs Linux and GCC")

KERNEL = """
void kernel(Row x, Row out, i64 n, float eps) {
    const i64 stop = MIN(n, x.length);
    i64 i = 0;
    for (; i < stop; i++) {
        if (i >= out.length) return;  // A comment's i < n is no site.
        if (eps < 0.5f) out.data[i * out.step] = x.data[i * x.step];
    }
    sync_block();
}
"""
TOY = """
#define AT(at) (2 * (at) * view.stride + 0 * view.step)
typedef long long i64;
__attribute__((visibility("default"))) i64 twice(i64 n) {
    struct { i64 stride, step; } view = {1, 1};
    i64 count = AT(n++);
    i64 low = n & 1;
#ifdef ANOTHER_MACHINE
    if (n < 7) return 0;
#endif
    return count < 1000 ? count : low - 2;
}
"""


def replacements(operator):
    found = mutants.find("t", {"k.c": KERNEL})
    return {(KERNEL[slice(*x.span)], x.replacement) for x in found if x.operator == operator}


def test_each_operator_finds_its_sites():
    assert replacements("bound") == {
        *(("i < stop", text) for text in ("i <= stop", "i + 1 < stop")),
        *(("i >= out.length", text) for text in ("i > out.length", "i + 1 >= out.length")),
    }
    assert replacements("barrier") == {("sync_block()", "(void)0")}
    assert replacements("tail") == {
        *(("MIN(n, x.length)", text) for text in ("n", "x.length")),
        *((text, "0") for text in ("i >= out.length", "i < stop")),
    }
    assert replacements("swap") == {("out.step", "x.step"), ("x.step", "out.step")}
    narrowed = {new for old, new in replacements("narrow") if old == "i * x.step"}
    assert narrowed == {f"AS_{u}INT{bits}(i * x.step)" for u in ("", "U") for bits in (8, 16, 32)}


def test_a_name_outlives_a_move_but_not_a_change_to_its_function():
    def names(text):
        return {mutant.name for mutant in mutants.find("t", {"k.c": text})}

    assert names(KERNEL) == names("void other(void) {}\n\n" + KERNEL.replace("    ", "  "))
    assert not names(KERNEL) & names(KERNEL.replace("i64 i = 0", "i64 i = 1"))


def test_a_seed_repeats_a_sample():
    found = mutants.find("t", {"k.c": KERNEL})
    first, again, other = (list(mutants.shuffled(found, seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(x.name for x in first) == sorted(x.name for x in found)


def test_a_journal_outlives_a_torn_line(tmp_path):
    Journal(path := tmp_path / "journal").record("a", 1)
    path.write_text(path.read_text() + '\n["b", ')
    Journal(path).record("c", 3)
    assert Journal(path).entries == {"a": 1, "c": 3}


def test_an_equivalent_needs_a_reason(tmp_path):
    assert equivalents.load()
    (path := tmp_path / "known.toml").write_text('version = 1\n[[equivalent]]\nmutant = "m"')
    with pytest.raises(toolchain.ToolError, match="needs a `mutant` and a `reason`"):
        equivalents.load(path)


class Toy(Target):
    """Its device is one C function, in this process."""

    name, sources, units = "toy", {"toy.c": TOY}, ("toy.c",)
    support = toolchain.read(toolchain.PRELUDE)
    command = "gcc", "-O2", "-fPIC", "-include", toolchain.PRELUDE.name

    def opener(self, folder, units, original, *flags):
        code = assembly(self.command, folder, "toy.c")
        library = toolchain.make(folder / "toy.so", "gcc", "-shared", code)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
        return lambda: prototype(("twice", ctypes.CDLL(str(library))))

    def environment(self):
        return nullcontext()


@dataclass(frozen=True)
class Doubling:
    n: int
    layer: str = "ops"
    op: str = ""


@dataclass
class ToySuite:
    name: str
    subjects: tuple = (Doubling(3), Doubling(200))
    broken: bool = False
    runs: list = field(default_factory=list)

    def key(self, target):
        return self.name

    @contextmanager
    def examining(self, target, opener, patience=1):
        def examine(subject):
            self.runs.append(subject)
            wrong = self.broken or twice(subject.n) != 2 * subject.n
            return Answer("wrong" if wrong else None, False, 1.0)

        twice = opener()
        yield examine


@pytest.fixture(scope="module")
def builds(tmp_path_factory, lacking):
    if not shutil.which("gcc"):
        lacking("gcc is missing")
    return Builds(Toy(), tmp_path_factory.mktemp("cache"))


def named(builds, replacement):
    return next(mutant for mutant in builds.mutants if mutant.replacement == replacement)


def test_a_mutant_runs_only_where_it_changes_a_value(builds):
    suite = ToySuite("plain")
    campaign = Campaign(builds, suite, budget=10)
    assert not campaign.survey.failures
    suite.runs.clear()
    assert campaign.trial(named(builds, "AS_INT16(AT(n++))")).status == "survived"
    assert not suite.runs
    trial = campaign.trial(named(builds, "AS_INT8(AT(n++))"))
    assert (trial.status, trial.subject) == ("caught", str(Doubling(200)))
    assert suite.runs == [Doubling(200)] * 2  # The mutant, and then the original.

    suite.runs.clear()
    assert Campaign(builds, suite, budget=10).trial(named(builds, "AS_INT8(AT(n++))")) == trial
    assert not suite.runs


def test_code_that_cannot_change_is_not_counted(builds):
    assert named(builds, "n <= 7") not in builds.units
    trial = Campaign(builds, ToySuite("same"), budget=10).trial(named(builds, "AS_INT8(n & 1)"))
    assert trial.status == "same code"


def test_a_larger_budget_resumes_an_undecided_mutant(builds):
    suite, mutant = ToySuite("budget"), named(builds, "count <= 1000")
    assert Campaign(builds, suite, budget=1, every=True).trial(mutant).status == "undecided"
    suite.runs.clear()
    assert Campaign(builds, suite, budget=10, every=True).trial(mutant).status == "survived"
    assert len(suite.runs) == 1


def test_a_failure_that_the_original_shares_is_no_catch(builds):
    suite = ToySuite("broken")
    campaign = Campaign(builds, suite, budget=10)
    suite.broken = True
    assert campaign.trial(named(builds, "AS_INT8(AT(n++))")).status == "undecided"
    assert campaign.survey.failures == {str(Doubling(200)): "wrong"}


def test_a_lack_of_memory_is_no_catch(monkeypatch):
    examiner = mock.Mock()
    examiner().examine().failure.message = "`allocate` raised OutOfMemoryError: 1 GiB"
    monkeypatch.setattr("benchmarks.kernel_mutants.suite.Examiner", examiner)
    monkeypatch.setattr("benchmarks.kernel_mutants.suite.Isolated", mock.MagicMock())
    with (
        Suite("quick", 0, ()).examining(mock.MagicMock(), None) as examine,
        pytest.raises(toolchain.InconclusiveError),
    ):
        examine("a subject")


def test_results_are_not_reused_with_other_libraries(monkeypatch, tmp_path):
    suite, target = Suite("quick", 0, ()), SimpleNamespace(host_code=tmp_path, setting="")
    before = suite.key(target)
    monkeypatch.setattr("benchmarks.kernel_mutants.suite.version", lambda name: "0")
    assert suite.key(target) != before


@pytest.mark.slow
def test_the_command_catches_a_real_mutant(needs_cpu, tmp_path):
    from benchmarks.kernel_mutants.cpu import Cpu

    found = mutants.find("cpu", Cpu().sources)
    name = next(x.name for x in found if x.replacement == "i + 1 < cos.length")
    options = "--mutant", name, "--profile", "quick", "--subject", "ops/rope *", "--target", "cpu"
    files = "--cache", tmp_path, "--json", tmp_path / "report.json"
    tool = toolchain.ROOT / "benchmarks" / "kernel_mutants"
    subprocess.run([sys.executable, tool, *options, *files], check=True)
    assert json.loads((tmp_path / "report.json").read_text())["tally"]["all"] == {"caught": 1}
