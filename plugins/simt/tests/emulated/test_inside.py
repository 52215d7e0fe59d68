"""Runs the tests in `inside/`, each file in a process that has the stand-in drivers."""

from pathlib import Path

import pytest

INSIDE = Path(__file__).parent / "inside"
QUICK = [
    ("cuda13 sm_90 --devices 3", "host fast_paths strictness"),
    ("rocm7 gfx90a --integrated --devices 3", "host"),
]
SLOW = [
    ("cuda12 sm_87 --integrated --devices 3", "host"),
    ("rocm7 gfx90a --devices 3", "host fast_paths"),
    ("rocm7 gfx1151 --integrated --devices 3", "host"),
    ("cuda13 sm_90", "models kernel_report"),
    ("rocm7 gfx90a --integrated", "models"),
    ("cuda13 sm_90", "attention"),
    ("rocm7 gfx90a", "attention"),
    ("rocm7 gfx1100", "attention"),
    ("cuda13 sm_90", "weight_types"),
    ("rocm7 gfx90a", "weight_types kernel_report"),
]


@pytest.mark.parametrize(
    ("machine", "files"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_inside(emulate, machine, files):
    paths = [INSIDE / f"check_{name}.py" for name in files.split()]
    options = "-q", "--tb=short", "--maxfail=5", "-p", "no:cacheprovider", "-o", "pythonpath=."
    done = emulate(machine, "-m", "pytest", *options, *paths)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
