"""Runs commands behind the stand-in drivers. `.ci/tools.sh` installs what they need."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
TOOLS = Path(os.environ.get("OPDOCK_GPU_TOOLS", ROOT / "build" / "gpu-tools"))


@pytest.fixture
def tool(lacking):
    def find(name):
        if not (find_spec("opdock_cuda") and find_spec("opdock_hip")):
            lacking("the plugins opdock-cuda and opdock-hip are not installed")
        if not (TOOLS / name).is_dir():
            lacking(f"{TOOLS / name} is missing; see docs/cuda.md")
        return TOOLS / name

    return find


@pytest.fixture
def emulate(tool, lacking, tmp_path):
    """Runs Python on a `machine`, which is a build of CuPy, a target and options of `run.py`."""

    def run(machine, *arguments, compiler=None):
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("the emulator needs x86-64 Linux")
        if not shutil.which("g++"):
            lacking("g++ is missing")
        cupy, target, *options = machine.split()
        options += ["--cupy", tool(f"cupy-{cupy}"), "--target", target]
        options += ["--compiler", compiler] if compiler else []
        # The emulator's own home, so that all tests share its compiled kernels.
        environment = {name: x for name, x in os.environ.items() if name != "OPDOCK_HOME"}
        script = ROOT / "plugins" / "simt" / "emulator" / "run.py"
        return subprocess.run(
            [*map(str, [sys.executable, script, *options, "--", sys.executable, *arguments])],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            timeout=1500,
        )

    return run
