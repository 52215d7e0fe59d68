"""`erf`, which interface 1.1 added, on plugins of either version."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, open_device, ops
from opdock.backend import Approximation, Precision
from opdock.dtypes import f32

SIZES = np.concatenate([np.linspace(0, 5, 4001), np.geomspace(1e-30, 1e30, 500), [np.inf]])
X = np.concatenate([SIZES, -SIZES]).astype(np.float32)
KIND = {"kind": "erf"}


def bound(precision):
    return ops.unary.tolerance([X], KIND, precision)[0]


def run(name, interface):
    graph, device = Graph(), open_device(name)
    device.interface = interface
    x = graph.input("x", f32, X.shape)
    graph.output("y", ops.unary("erf", y := ops.copy(x), out=y))
    with Scheduler(device) as scheduler:
        plan = scheduler.compile(graph)
        return plan.run({"x": X})["y"], plan.explain()


@pytest.mark.parametrize("interface", [(1, 0), (1, 1)])
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_it_is_within_its_bound_whole_or_decomposed(name, interface, needs_cpu):
    got, explanation = run(name, interface)
    assert ("unary is decomposed" in explanation) == (interface == (1, 0))
    assert (abs(got - ops.unary.evaluate([X], KIND)[0]) <= bound(Precision())).all()


def test_cpu_keeps_the_digits_of_small_values(needs_cpu):
    np.testing.assert_allclose(run("cpu", (1, 1))[0], ops.unary.evaluate([X], KIND)[0], rtol=2e-6)


def test_the_bound_admits_the_tanh_form_only_where_that_is_declared():
    x = np.clip(X, -10, 10).astype(float)
    error = abs(np.tanh(1.1283792 * x + 0.1009108 * x**3) - ops.unary.evaluate([X], KIND)[0])
    assert (error > bound(Precision())).any()
    assert (error <= bound(Precision(approximations=(Approximation("erf", absolute=4e-4),)))).all()
