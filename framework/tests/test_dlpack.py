"""Arrays go in and out through DLPack, with no copy where that is claimed."""

import ctypes
import gc
import importlib.util
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from opdock import (
    Graph,
    InputError,
    Scheduler,
    State,
    TensorParallel,
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.dtypes import f32, i32
from opdock.simulated import Lazy

CUDA = 2
VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


class Foreign:
    """An array that has nothing but DLPack. One on a device gives a copy if it is asked to."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, *, max_version=None, dl_device=None):
        if self.device == 1:
            return self.array.__dlpack__(max_version=max_version)
        assert dl_device == (1, 0)
        return self.array.copy().__dlpack__(max_version=max_version)


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Altered(Foreign):
    """Its capsule has a 32-bit `value` at the byte `offset` of DLPack's structure."""

    def __init__(self, offset, value):
        super().__init__(VALUES)
        self.offset, self.value = offset, value

    def __dlpack__(self, **_):
        capsule = super().__dlpack__(max_version=(1, 0))
        prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
        pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        address = pointer(capsule, b"dltensor_versioned") + self.offset
        ctypes.c_int32.from_address(address).value = self.value
        return capsule


@pytest.mark.parametrize("wrap", [Foreign, Legacy, lambda x: Foreign(x, CUDA)])
@pytest.mark.parametrize(
    "array",
    [
        *(VALUES.astype(each) for each in "f2 f4 f8 i1 i8 u2 ?".split()),  # noqa: SIM905
        *(VALUES.T, VALUES[::-2, 1::2], VALUES[:0]),
    ],
    ids=lambda x: f"{x.dtype}{x.strides}",
)
def test_every_way_in_takes_any_type_and_layout(wrap, array):
    graph, state = Graph(), State("s", f32, array.shape)
    weight = graph.tensor(Weight.from_array("w", wrap(array)))
    x = graph.input("x", f32, array.shape)
    graph.output("y", x + weight + graph.constant(wrap(array)) + graph.tensor(state))
    with Scheduler("reference") as scheduler:
        scheduler.write(state, wrap(array))
        got = scheduler.compile(graph).run({"x": wrap(array)})["y"]
    np.testing.assert_array_equal(got, 4.0 * array)


@pytest.mark.parametrize("wrap", [Foreign, Legacy])
def test_a_weight_shares_its_array_and_keeps_it_for_just_as_long_as_it_lives(wrap):
    array = VALUES.copy()
    weight, address, alive = (
        Weight.from_dlpack("w", wrap(array)),
        array.ctypes.data,
        weakref.ref(array),
    )
    del array
    assert (weight.dtype, weight.read(1, 3).ctypes.data) == (f32, address + 24)
    assert alive() is not None
    del weight
    assert alive() is None


@pytest.mark.parametrize("array", [VALUES.T, VALUES[:, 1], VALUES[1, 1, ...], VALUES[:, :1]])
def test_a_strided_weight_is_gathered_when_it_is_read(array):
    for given in array, Foreign(array):
        np.testing.assert_array_equal(f32.decode(Weight.from_dlpack("w", given).read()), array)


def test_an_array_that_cannot_be_shared_may_still_convert():
    class Sharded(Legacy):
        def __array__(self, dtype=None, copy=None):
            return self.array

    assert Weight.from_array("w", Sharded(VALUES, CUDA)).read().tobytes() == VALUES.tobytes()


@pytest.mark.parametrize("make", [Weight.from_array, Weight.from_dlpack])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Legacy(VALUES, CUDA), "on a device, and must first be copied to the host"),
        (Altered(40, CUDA), "on a device, and must first be copied to the host"),
        (Altered(0, 2), "version 2 of DLPack"),
        (Foreign(VALUES.astype(complex)), "must be of floats.* not DLPack type 5"),
        (Foreign(VALUES.astype(">f4")), "cannot be read through DLPack: .*byte order"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(make, given, message):
    with pytest.raises(InputError, match=message):
        make("w", given)


@pytest.mark.parametrize(
    ("given", "message"), [(VALUES.astype(float), "from_array` converts"), ([1.0], "a list has no")]
)
def test_a_weight_is_never_converted_unasked(given, message):
    with pytest.raises(InputError, match=message):
        Weight.from_dlpack("w", given)


def counter(state):
    graph = Graph()
    x = graph.tensor(state)
    ops.binary("add", x, 1, out=x)
    return graph


def test_borrowing_waits_for_runs_and_holds_off_the_next():
    state, other = State("count", i32, (4,)), State("other", i32, (4,))
    with open_device("reference") as device, Scheduler(Lazy(device)) as scheduler:
        plan = scheduler.compile(counter(state))
        scheduler.write(state, [0, 1, 2, 3])
        plan.submit()
        view = np.from_dlpack(scheduler.borrow(state)[2:])[1:]
        assert view.tolist() == [4]
        view[0] = 10
        with pytest.raises(InputError, match="while state count is borrowed"):
            plan.submit()
        scheduler.compile(counter(other)).run()
        cycle = [view]
        cycle.append(cycle)
        del view, cycle
        plan.run()
        assert scheduler.read(state).tolist() == [2, 3, 4, 11]


def test_borrowed_memory_outlives_its_state_and_its_scheduler():
    state = State("s", f32, (1 << 16,))
    with Scheduler("reference") as scheduler:
        scheduler.write(state, np.ones(state.shape))
        memory = scheduler.borrow(state)
        scheduler.release(state)
    del scheduler
    gc.collect()
    assert memory.sum() == memory.size


def test_what_cannot_be_borrowed_is_refused():
    state = State("s", f32, (4,))
    with open_device("reference") as device, Scheduler(device) as scheduler:
        with pytest.raises(InputError, match="NumPy has no bf16"):
            scheduler.borrow(State("s", dtypes.bf16, (4,)))
        device.interface = (1, 0)  # Its `share` may mean anything.
        with pytest.raises(InputError, match="reference shares no memory"):
            scheduler.borrow(state)
    with Scheduler("reference", "reference", split=TensorParallel([1, 1])) as scheduler:
        scheduler.compile(counter(state))
        with pytest.raises(InputError, match="split over several devices"):
            scheduler.borrow(state)


WITH_PYTORCH = """
import pytest
from opdock import InputError, State, ops

for dtype in torch.float32, torch.float16, torch.bfloat16, torch.int32:
    t = torch.arange(24).reshape(4, 6).to(dtype)[1:]
    weight = Weight.from_dlpack("w", t)
    assert weight.read().ctypes.data == t.data_ptr()
    for each in t, t.T, t[:1].expand(5, 6), t[:0], t[1, 1]:
        for weight in Weight.from_dlpack("w", each), Weight.from_array("w", each):
            assert weight.dtype.decode(weight.read()).tolist() == torch.atleast_1d(each).tolist()

with pytest.raises(InputError, match="detach"):
    Weight.from_array("w", linear.weight)
with pytest.raises(InputError, match="not torch.float8_e5m2"):
    Weight.from_array("w", torch.zeros(1, dtype=torch.float8_e5m2))

graph, state = Graph(), State("s", dtypes.f32, (2, 3))
graph.output("y", graph.input("x", dtypes.f32, (2, 3)) + graph.tensor(state))
x = torch.arange(6, dtype=torch.bfloat16).reshape(3, 2).T
with Scheduler() as scheduler:
    plan, memory = scheduler.compile(graph), scheduler.borrow(state)
    shared = torch.from_dlpack(memory).fill_(10)
    assert shared.data_ptr() == memory.ctypes.data
    del memory
    with pytest.raises(InputError, match="is borrowed"):
        plan.run({"x": x})
    del shared
    result = plan.run({"x": x})["y"]
    y = torch.from_dlpack(result)
    assert y.data_ptr() == result.ctypes.data
    del result
    plan.run({"x": -x})
assert y.equal(x.float() + 10)
"""


def test_with_pytorch(lacking):
    """It runs the docs' example first. PyTorch's threads stay away from the tests that fork."""
    if not importlib.util.find_spec("torch"):
        lacking("torch is missing; `make oracles` installs it")
    page = (Path(__file__).parents[2] / "docs" / "library.md").read_text("utf-8")
    (example,) = re.findall(r"```py\n(import torch.*?)```", page, re.DOTALL)
    subprocess.run([sys.executable, "-c", example + WITH_PYTORCH], check=True)
