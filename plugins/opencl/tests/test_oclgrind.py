"""Oclgrind exits with 0 whatever it finds, so these read its output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Its interpreter lacks intrinsics that optimizing and inlining bring in.
PLAIN = "-cl-opt-disable -Dalways_inline=noinline"


@pytest.fixture
def oclgrind(opencl, lacking):
    if not shutil.which("oclgrind"):
        lacking("oclgrind is not installed")

    def run(*arguments):
        tool = "oclgrind", "--data-races", "--uniform-writes", "--max-errors", "3"
        script = sys.executable, Path(__file__).with_name("samples.py")
        return subprocess.check_output(
            [*tool, "--num-threads", "1", "--build-options", PLAIN, *script, *arguments],
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "PYOPENCL_NO_CACHE": "1"},
            timeout=900,
        )

    return run


@pytest.mark.slow
def test_no_kernel_has_a_race_or_a_bad_access(oclgrind):
    driver, *rest = output = oclgrind().splitlines()
    assert driver.startswith("driver: Oclgrind"), "\n".join(output)
    assert rest == ["not run: []"]


@pytest.mark.parametrize(
    ("kernel", "old", "new", "finding"),
    [
        ("reduce", "of_warp;\n    sync_block();", "of_warp;", "data race"),
        ("rope", "token >= shape.n1", "token > shape.n1", "Invalid read"),
        ("rope", "a * turn.cosine - b", "a * turn.cosine + b", "wrong: rope"),
    ],
    ids=["no barrier", "past the end", "wrong sign"],
)
def test_a_planted_fault_is_found(oclgrind, kernel, old, new, finding):
    assert finding in oclgrind("--only", kernel, "--replace", old, new)
