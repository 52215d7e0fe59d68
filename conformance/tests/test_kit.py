"""`opdock new-backend`, and the pytest plugin that its test file uses."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_new_backend_installs_and_runs_its_own_tests(opdock, tmp_path):
    assert opdock("new-backend", "my-npu").returncode == 0
    site, project = tmp_path / "site", tmp_path / "my-npu"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        site,
        project,
    ]
    subprocess.run(pip, check=True)

    def tests(*arguments):
        return subprocess.run(
            [sys.executable, "-P", "-m", "pytest", "-k", "ops and (where or bf16-f32)", *arguments],
            cwd=project,
            env={**os.environ, "PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
        ).stdout

    assert "2 passed, 1 skipped" in tests()
    module = project / "opdock_my_npu.py"
    module.write_text(module.read_text().replace("where(condition,", "where(condition > 0,"))
    shown = tests("--opdock-seed", "1")
    assert "2 failed" in shown
    assert "To replay it: opdock replay" in shown
    (project / "w.toml").write_text('version = 1\nwaiver = [{subject = "*", reason = "r"}]')
    assert "2 xfailed" in tests("--opdock-waivers", "w.toml")


@pytest.mark.parametrize("name", ["Demo", "../up", "a:b", "a+b", "1st", "", "cpu", "reference"])
def test_a_bad_name_is_refused(refused, tmp_path, name):
    assert "name" in refused("new-backend", name)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(refused, tmp_path):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/README.md").write_text("mine")
    assert "already exists" in refused("new-backend", "demo")
    assert (tmp_path / "demo/README.md").read_text() == "mine"
