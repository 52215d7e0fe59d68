"""These tests run only behind the stand-in drivers, where `test_inside.py` starts them."""

import ctypes
import os
import warnings
from contextlib import ExitStack

import pytest

from opdock import installed
from opdock_simt.runtime import StepDownWarning


@pytest.fixture(autouse=True)
def _own_verdicts():
    """The home is the emulator's own already, and its kernels are worth keeping."""


@pytest.fixture
def backend():
    return "cuda" if os.environ["STANDIN_TARGET"].startswith("sm_") else "hip"


@pytest.fixture
def counts():
    """How often the drivers have been asked for something since the test began."""
    library = ctypes.CDLL(f"{os.environ['STANDIN_LIBRARIES']}/libstandin.so")
    library.standin_count.restype = ctypes.c_long
    names = "launches", "graph launches", "matmuls", "copies", "peer copies", "all-reduces"
    names += "kernel runs", "compiles", "mapped allocations", "handles", "released handles"
    before = {name: library.standin_count(name.encode()) for name in names}
    return lambda name: library.standin_count(name.encode()) - before[name]


@pytest.fixture
def gpu(backend):
    """Opens a device by its number. A step-down is an error, unless the test expects it."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("error", StepDownWarning)
        yield lambda index=0: stack.enter_context(installed().open(f"{backend}:{index}", vet=False))
