"""What was written against a release still works. If a test here fails, the fault is opdock's."""

import hashlib
import subprocess
import sys
import tomllib

import pytest
from compatibility import FROZEN, MODEL, ROOT

PLUGIN = FROZEN / "plugin"
TEMPLATE = ROOT / "conformance" / "opdock_conformance" / "template"


def test_nothing_frozen_was_edited():
    listed = dict(line.split()[::-1] for line in (FROZEN / "SHA256SUMS").read_text().splitlines())
    files = (x for x in FROZEN.glob("*/**/*") if x.is_file() and x.suffix != ".pyc")
    assert listed == {
        x.relative_to(FROZEN).as_posix(): hashlib.sha256(x.read_bytes()).hexdigest() for x in files
    }


@pytest.fixture
def example(install):
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text("utf-8"))["project"]
    ((name, module),) = project["entry-points"]["opdock"].items()
    install(name, (PLUGIN / f"{module}.py").read_text("utf-8"))
    return name


@pytest.mark.parametrize("folder", [PLUGIN, TEMPLATE], ids=["frozen", "template"])
@pytest.mark.slow
def test_the_plugin_conforms(opdock, install, folder):
    install("example", (folder / "opdock_example.py").read_text("utf-8"))
    result = opdock("conform", "example", "--profile", "quick", "--seed", 3)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "example passed." in result.stdout
    assert "conformance: passed (quick, seed 3" in opdock("devices").stdout


def test_the_plugin_runs_a_model(opdock, example):
    run = "run", MODEL, "-p", "hello", "-n", 12, "--temp", 0, "--device"
    got, expected = opdock(*run, example), opdock(*run, "reference")
    assert got.returncode == 0, got.stderr
    assert got.stdout.strip()
    assert got.stdout == expected.stdout


def test_the_plugins_own_test_runs(example, tmp_path):
    test = tmp_path / "test_conformance.py"
    test.write_bytes((PLUGIN / test.name).read_bytes())
    command = [sys.executable, "-m", "pytest", "-k", "ops and where", test]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert " 2 passed" in shown, shown
