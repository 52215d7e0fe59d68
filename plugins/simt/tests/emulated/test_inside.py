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
    ("rocm7 gfx1151 --integrated --devices 3", "host strictness"),
    ("cuda13 sm_90", "models kernel_report"),
    ("rocm7 gfx90a --integrated", "models"),
    ("cuda13 sm_90", "attention"),
    ("rocm7 gfx90a", "attention"),
    ("rocm7 gfx1100", "attention"),
    ("cuda13 sm_90", "weight_types"),
    ("rocm7 gfx90a", "weight_types kernel_report"),
]
OTHER_UNITS = "cuda13 sm_75", "rocm7 gfx942", "rocm7 gfx1100", "rocm7 gfx1201"
"""A GPU for each kind of matrix unit that `QUICK` does not check."""
SLOW += [(machine, "matrix_units") for machine in ("cuda13 sm_90", "rocm7 gfx90a", *OTHER_UNITS)]


def run_inside(emulate, machine, *tests):
    options = "-q", "--tb=short", "--maxfail=5", "-p", "no:cacheprovider", "-o", "pythonpath=."
    done = emulate(machine, "-m", "pytest", *options, *tests)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)


@pytest.mark.parametrize(
    ("machine", "files"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_inside(emulate, machine, files):
    run_inside(emulate, machine, *(INSIDE / f"check_{name}.py" for name in files.split()))


@pytest.mark.parametrize("machine", OTHER_UNITS)
def test_each_kind_of_matrix_unit_passes_its_check(emulate, machine):
    script = """
from opdock_simt.on_cupy.runtime import CupyRuntime
assert CupyRuntime(0).limits.matrix_unit
"""
    done = emulate(machine, "-c", script)
    assert done.returncode == 0, done.stderr
