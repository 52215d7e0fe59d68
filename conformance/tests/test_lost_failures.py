"""A failure that has been found is printed, saved and counted, whatever happens next."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from opdock import InputError
from opdock_conformance import checker
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Settings
from opdock_conformance.saved import load
from opdock_conformance.scaffold import write_plugin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses signals and /dev/full")

UNARY = "conform", "demo", "--profile", "quick", "--seed", 1, "--op", "unary", "--layer", "ops"
WRONG = 'UNARY["neg"] = lambda x: np.full_like(x, 99)\n'
STALLS_WHILE_SHRINKING = """
import os, pathlib, time
def neg(x, wrong=[]):
    if wrong:
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", "stalled")
        time.sleep(25)
    wrong.append(x)
    return np.full_like(x, 99)
UNARY["neg"] = neg
"""


@pytest.fixture
def start(tmp_path):
    """Starts a module as a command, with its output piped unless the options say otherwise."""

    def run(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=tmp_path, text=True, **pipes | options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield run


def stalled_worker(process, folder):
    while not (folder / "stalled").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    return psutil.Process(int((folder / "stalled").read_text()))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.slow
def test_a_signal_keeps_a_failure_that_was_being_shrunk(start, demo, tmp_path, name):
    demo(STALLS_WHILE_SHRINKING)
    process = start("opdock", *UNARY, "--json", "r.json")
    worker = stalled_worker(process, tmp_path)
    process.send_signal(signal.Signals[name])
    process.send_signal(signal.SIGTERM)  # As from an impatient user, or a shell that passes it on.
    assert "FAIL ops/unary neg" in process.communicate()[0]
    assert (process.returncode, worker.is_running()) == (1, False)
    (run,) = json.loads((tmp_path / "r.json").read_text())["devices"]
    assert (run["status"], run["complete"]) == ("failed", False)
    assert load(tmp_path / run["subjects"][-1]["failure"]["case_file"]).subject == "ops/unary neg"


def test_a_signal_before_any_failure_is_no_pass(start, demo, tmp_path):
    demo(STALLS_WHILE_SHRINKING + 'UNARY["neg"], UNARY["log"] = np.negative, lambda x: neg(x, [1])')
    process = start("opdock", *UNARY)
    worker = stalled_worker(process, tmp_path)
    process.terminate()
    assert "demo was interrupted" in process.communicate()[0]
    assert (process.returncode, worker.is_running()) == (128 + signal.SIGTERM, False)


def test_a_run_that_is_killed_has_already_undone_an_older_pass(start, demo, tmp_path):
    def python(code):
        command = [sys.executable, "-c", f"from opdock import *; r = installed(); {code}"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    demo(STALLS_WHILE_SHRINKING)
    python("r.record(r.resolve('demo'), Verdict(status='passed', profile='deep', seed=0, date=''))")
    process = start("opdock", *UNARY)
    worker = stalled_worker(process, tmp_path)
    process.kill()
    worker.kill()
    assert python("print(r.verdict(r.resolve('demo')).status)") == "failed\n"


def test_a_device_that_is_no_longer_listed_has_still_failed(opdock, demo):
    demo("""
import os
UNARY["neg"] = lambda x: open("gone", "w") and np.full_like(x, 99)
listed = NumpyBackend.devices
NumpyBackend.devices = lambda self: [] if os.path.exists("gone") else listed(self)
""")
    result = opdock(*UNARY, "-x")
    assert (result.returncode, "is 99" in result.stdout) == (1, True)


def test_pytest_reports_a_failure_that_was_being_shrunk(start, demo, tmp_path):
    demo(STALLS_WHILE_SHRINKING)
    (tmp_path / "test_it.py").write_text("def test(opdock_conform): opdock_conform('demo')")
    process = start("pytest", "test_it.py", "-k", "ops and unary", "--opdock-seed", 1)
    worker = stalled_worker(process, tmp_path)
    process.terminate()
    shown = process.communicate()[0]
    assert "To replay it: opdock replay" in shown
    assert "1 failed" in shown
    assert "passed" not in shown.splitlines()[-1]
    assert not worker.is_running()


def test_what_cannot_be_written_later_costs_nothing_else(start, demo, tmp_path):
    """The device puts files where folders were to be. Stdout and one report are full."""
    demo(f"{WRONG}import sys\nif 'worker' in sys.argv[0]: open('a', 'w'), open('cases', 'w')")
    flags = "--json", "a/r.json", "--junit", "/dev/full", "--html", "r.html", "--cases", "cases"
    with Path("/dev/full").open("w") as full:
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        process = start("opdock", *UNARY, "-x", *flags, stdout=full, env=environment)
    shown = process.communicate()[1]
    assert process.returncode == 1
    for words in "is 99", "write a/r.json", "write /dev/full", "not be saved in cases", "To replay":
        assert words in shown
    assert "Traceback" not in shown
    assert "is 99" in (tmp_path / "r.html").read_text("utf-8")


def test_closed_pipes_cost_no_report_and_no_exit_status(start, demo, tmp_path):
    demo(WRONG)
    reader, writer = os.pipe()
    os.close(reader)
    process = start("opdock", *UNARY, "-x", "--json", "r.json", stdout=writer, stderr=writer)
    assert process.wait() == 1
    (run,) = json.loads((tmp_path / "r.json").read_text())["devices"]
    process = start("opdock", "replay", run["subjects"][0]["failure"]["case_file"], stdout=writer)
    os.close(writer)
    assert "FAILED" in process.communicate()[1]
    assert process.returncode == 1


def test_a_disk_that_fills_up_ends_the_run_with_its_failure(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fail_and_fill_the_disk():
        monkeypatch.setattr("tempfile.mkdtemp", full)
        return checker.ViolationError("it is wrong")

    monkeypatch.setattr(checker.Isolated, "begin", lambda *_: fail_and_fill_the_disk)
    with pytest.warns(UserWarning, match="stopped early.*No space"):
        report = checker.run("reference", SUBJECTS[:3], Settings("quick", 0, cases=tmp_path))
    (result,) = report.results
    assert (report.status, result.failure.message) == ("failed", "it is wrong")
    assert (result.failure.path, result.failure.save_error) == (None, "No space left on device")


def test_reports_go_through_links_and_keep_modes_and_what_stdout_holds(start, tmp_path):
    (real := tmp_path / "real.xml").write_text("old")
    real.chmod(0o640)
    (tmp_path / "link.xml").symlink_to(real)
    flags = "--op", "rope", "--layer", "ops", "--junit", "link.xml", "--json", "/dev/stdout"
    with (tmp_path / "log").open("w") as log, real.open() as reader:
        command = "opdock", "conform", "reference,reference+lazy", "--profile", "quick"
        assert start(*command, *flags, stdout=log).wait() == 0
        assert reader.read() == "old"
    assert (tmp_path / "link.xml").is_symlink()
    assert (real.read_text().count("<testsuite "), stat.S_IMODE(real.stat().st_mode)) == (2, 0o640)
    table, brace, report = (tmp_path / "log").read_text().partition("{")
    assert "reference passed" in table
    assert len(json.loads(brace + report)["devices"]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.xml", "log", "real.xml"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cases", "mine"], "mine is a file"),
        (["--cases", "/proc/cases"], "cannot write in /proc/cases"),
        (["--json", "loop"], "symbolic links"),
        (["--json", f"new/{'x' * 300}"], "too long"),
        (["--json", "a", "--html", "a/b"], "a file of its own"),
        (["--json", "opdock-cases"], "the folder for failing cases"),
        (["--json", "mine", "--waivers", "mine"], "the file of waivers"),
    ],
)
def test_a_bad_destination_is_refused_before_the_run(refused, tmp_path, flags, cause):
    (tmp_path / "mine").write_text("version = 1")
    (tmp_path / "loop").symlink_to("loop")
    (message,) = refused("conform", "reference", "--op", "rope", *flags).splitlines()
    assert cause in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loop", "mine"]


def test_a_new_backend_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    def open_until_full(path, mode="r", *arguments, real=Path.open, **options):
        if mode != "r" and path.name == "pyproject.toml":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_until_full)
    with pytest.raises(InputError, match="No space left"):
        write_plugin("demo", tmp_path / "demo")
    assert not list(tmp_path.iterdir())
