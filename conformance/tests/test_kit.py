"""`opdock new-backend`, and the pytest plugin that its test file uses."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from opdock import Registry, ops
from opdock_conformance.checker import run
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Settings
from opdock_testing import check_family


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

    assert "3 passed" in tests()
    module = project / "opdock_my_npu.py"
    module.write_text(module.read_text().replace("where(condition,", "where(condition > 0,"))
    shown = tests("--opdock-seed", "1")
    assert "2 failed" in shown
    assert "To replay it: opdock replay" in shown
    (project / "w.toml").write_text('version = 1\nwaiver = [{subject = "*", reason = "r"}]')
    assert "2 xfailed" in tests("--opdock-waivers", "w.toml")


def test_the_c_template_runs_every_primitive_and_a_model(c_template, c_library, monkeypatch):
    monkeypatch.setenv("OPDOCK_LIBRARIES", f"demo={c_library(*c_template.glob('*.c'))}")
    primitives = {op.name for op in ops.ALL if op.primitive}
    chosen = [x for x in SUBJECTS if x.layer == "ops" and x.op in primitives]
    subjects = [replace(x, share=min(x.share, 1)) for x in chosen]
    report = run("demo", subjects, Settings("first use", seed=0))
    assert [x.failure.message for x in report.results if x.failure] == []
    assert {x.subject.op for x in report.results if x.routes["native"]} == primitives
    with Registry().open("demo") as device:
        check_family("llama", device)


@pytest.mark.slow
def test_a_new_backend_in_c_installs_and_its_sanitizers_see_a_stray_read(opdock, tmp_path):
    assert opdock("new-backend", "my-npu", "--language", "c").returncode == 0
    project, site = tmp_path / "my-npu", tmp_path / "site"

    def conform(*arguments, script=()):
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", site
        subprocess.run([*pip, project, *["-Ccmake.define.SANITIZE=ON"] * bool(script)], check=True)
        command = *script, sys.executable, "-m", "opdock", "conform", "my-npu", "--profile=quick"
        options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
        return subprocess.run([*command, "--seed=1", *arguments], capture_output=True, **options)

    assert conform().returncode == 0
    sanitized = "sh", project / "sanitized.sh"
    assert conform("--op=reduce", script=sanitized).returncode == 0
    source, line = project / "kernels.c", "double result = is_sum ? 0 : -INFINITY;"
    stray = "(void)*(volatile char *)(x.data ? x.data + step->inputs[0]->size : (char *)step);"
    source.write_text(source.read_text().replace(line, line + stray))
    failed = conform("--op=reduce", "--layer=ops", script=sanitized)
    assert "FAIL ops/reduce" in failed.stdout
    assert re.search("use-after-poison .*kernels.c:", failed.stderr)


@pytest.mark.parametrize("name", ["Demo", "../up", "a:b", "a+b", "1st", "", "cpu", "reference"])
def test_a_bad_name_is_refused(refused, tmp_path, name):
    assert "name" in refused("new-backend", name)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(refused, tmp_path):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/README.md").write_text("mine")
    assert "already exists" in refused("new-backend", "demo")
    assert (tmp_path / "demo/README.md").read_text() == "mine"
