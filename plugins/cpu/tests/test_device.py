import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest

import opdock_cpu
from opdock import (
    DeviceError,
    Graph,
    Scheduler,
    State,
    UnavailableError,
    Weight,
    dtypes,
    installed,
    open_device,
    ops,
)
from opdock.backend import Declined, Step, View
from opdock.dtypes import f32
from opdock_cpu import host, native

EVERY_OP = Path(__file__).parents[2] / "every_op.py"


def test_every_op(isa):
    done = subprocess.run([sys.executable, EVERY_OP, "cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_it_conforms(isa, opdock, tmp_path, block_types):
    """The slower builds differ from the default one only in their kernels."""
    is_default = os.environ[native.ISA_VARIABLE] == native.instruction_sets()[0]
    layers = [] if is_default else ["--layer=ops", "--layer=claims"]
    result = opdock(
        "conform", "cpu", "--profile", "quick", "--seed", 1, "--json", "report.json", *layers
    )
    assert result.returncode == 0, result.stdout
    assert f"{isa})" in result.stdout
    cells = json.loads((tmp_path / "report.json").read_text())["devices"][0]["ops"]
    states = {(cell["op"], cell["type"]): cell["state"] for cell in cells}
    wanted = {key for key in states if key[1] in ("f32", "f16", "bf16", "i32", *block_types)}
    wanted |= set(product(["copy", "gather_rows", "matmul", "matmul_experts"], block_types))
    wanted |= set(product(["scatter_rows", "attention"], ["q8_0", "q4_0"]))
    assert {op for op, _ in wanted} == {op.name for op in ops.ALL}
    assert {key: states.get(key) for key in wanted if states.get(key) != "native"} == {}


@pytest.mark.parametrize("device", ["reference", "cpu+minimal+lazy"])
@pytest.mark.parametrize("names", ["models", "ops graphs protocol"])
@pytest.mark.slow
def test_the_reference_and_the_decompositions_conform(device, names, opdock, needs_cpu):
    """The other layers try kernels and memory, as they do on `cpu` and on the NumPy template."""
    layers = [f"--layer={name}" for name in names.split()]
    result = opdock("conform", device, "--profile", "quick", "--seed", 2, *layers)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16], ids=str)
def test_casts_are_right_for_every_value_and_every_tie(isa, dtype):
    every = dtype.decode(np.arange(2**16, dtype=np.uint16).view(np.uint8)).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = every[:-1] / 2 + every[1:] / 2
        x = np.concatenate([every, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = dtype.decode(dtype.encode(x)).astype(np.float32)
    graph = Graph()
    graph.output("y", ops.copy(ops.copy(graph.input("x", f32, x.shape), dtype), f32))
    with Scheduler("cpu") as scheduler:
        np.testing.assert_array_equal(scheduler.compile(graph).run({"x": x})["y"], expected)


def test_a_non_finite_activation_spoils_only_its_own_row(isa):
    graph, x = Graph(), np.ones((3, 64))
    x[0, 5], x[1, 40] = np.nan, np.inf
    weight = graph.tensor(Weight.from_array("w", np.ones((2, 64)), dtypes.q8_0))
    graph.output("y", ops.matmul(graph.input("x", f32, x.shape), weight))
    with Scheduler("cpu") as scheduler:
        y = scheduler.compile(graph).run({"x": x})["y"]
    assert np.isfinite(y).tolist() == [[False] * 2, [False] * 2, [True] * 2]


def test_python_threads_run_during_a_program(needs_cpu):
    """The program counts up in a buffer, and the other thread must see it on its way."""
    count, seen = 20_000, set()
    with open_device("cpu", threads=1) as device:
        buffer = device.allocate(1 << 16, "state")
        buffer.write(0, f32.encode([1.0] + [0.0] * 8192))
        one, total = (View(buffer, 4 * at, f32, (8192,), (at,)) for at in (0, 1))
        program = device.compile(
            [Step(ops.binary, (), (total, one), (total,), {"kind": "add"})] * count
        )
        thread = threading.Thread(target=lambda: [program.run() for _ in range(5)])
        thread.start()
        while thread.is_alive():
            seen.add(f32.decode(buffer.read(4, 4))[0] % count)
    assert seen - {0}


@pytest.mark.parametrize("before", [0, 126, 127, 128, 300])
def test_a_step_waits_for_its_input_however_long_the_wave(needs_cpu, before):
    """A wave's record of accesses is full after 128 of these steps. One thread takes the sum."""
    with open_device("cpu", threads=2) as device:
        buffer = device.allocate(4 * 512, "state")
        one, total, result, *spare = (View.dense(buffer, 4 * at, f32, [1]) for at in range(512))
        buffer.write(0, f32.encode([1, 0, 0]))
        row = dataclasses.replace(one, shape=(1 << 22,), strides=(0,))
        steps = [Step(ops.copy, (), (one,), (each,), {}) for each in spare[:before]]
        steps.append(Step(ops.reduce, (), (row,), (total,), {"kind": "sum"}))
        device.compile([*steps, Step(ops.copy, (), (total,), (result,), {})]).run()
        assert f32.decode(buffer.read(8, 4)) == 1 << 22


def test_misuse_is_an_error_and_not_a_crash(needs_cpu):
    with open_device("cpu") as device:
        buffer = device.allocate(64, "state")
        x = View(buffer, 0, f32, (8,), (1,))
        with pytest.raises(DeviceError, match="outside"):
            device.compile([Step(ops.softmax, (), (x,), (dataclasses.replace(x, offset=40),), {})])
        with pytest.raises(DeviceError, match="outside"):
            buffer.read(60, 8)
        program = device.compile([Step(ops.softmax, (), (x,), (x,), {})])
        buffer.close()
        program.run().wait()
    with pytest.raises(DeviceError, match="closed"):
        program.run()


def test_state_takes_memory_only_as_it_is_touched(needs_cpu):
    graph, before = Graph(), psutil.Process().memory_info().rss
    ops.copy(graph.constant(1.0), out=graph.tensor(State("large", f32, (1 << 27,)))[:1])
    with Scheduler("cpu") as scheduler:
        scheduler.compile(graph).run()
        assert psutil.Process().memory_info().rss - before < 1 << 26


def test_without_its_kernels_there_is_a_reason_and_the_reference(monkeypatch, tmp_path):
    monkeypatch.setattr(opdock_cpu, "__path__", [str(tmp_path)])
    problems = {listing.backend: listing.problem for listing in installed().listings()}
    assert "no C compiler" in problems["cpu"]
    assert problems["reference"] is None


def test_an_unknown_instruction_set_is_named(monkeypatch, needs_cpu):
    monkeypatch.setenv("OPDOCK_CPU_ISA", "mmx")
    with pytest.raises(UnavailableError, match="'mmx'"):
        open_device("cpu")


@pytest.mark.parametrize(
    ("allowed", "quota", "expected"),
    [
        (range(8), {"cpu.max": "max 100000"}, 4),
        ([0, 1, 4, 5], {}, 2),
        (range(8), {"cpu.max": "290000 100000"}, 3),
        (range(8), {"own": "0::/slice/unit", "slice/cpu.max": "200000 100000"}, 2),
        (range(8), {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        (range(8), {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="there is no affinity")
def test_threads_are_the_physical_cores_that_it_may_use(
    allowed, quota, expected, monkeypatch, tmp_path
):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in (quota | siblings).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("opdock.host._CGROUPS", tmp_path)
    monkeypatch.setattr("opdock.host._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert host.cores() == expected


def test_idle_threads_sleep(needs_cpu):
    graph = Graph()
    graph.output("y", graph.input("x", f32, (64, 1 << 14)) + 1)
    before = {thread.id for thread in psutil.Process().threads()}
    with open_device("cpu", threads=3) as device, Scheduler(device) as scheduler:
        scheduler.compile(graph).run({"x": np.ones((64, 1 << 14))})
        workers = [psutil.Process(x.id) for x in psutil.Process().threads() if x.id not in before]
        assert len(workers) == 2
        deadline = time.monotonic() + 60
        while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_memory_that_is_promised_but_untouched_is_not_free():
    with open_device("reference") as device:
        before = device.info.free_memory
        buffer = device.allocate(before * 3 // 4, "state")
        assert device.info.free_memory < before // 2
        buffer.close()
        assert device.info.free_memory > before // 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_can_run_and_close(needs_cpu):
    graph = Graph()
    graph.output("y", graph.input("x", f32, (1 << 20,)) + 1)
    with Scheduler("cpu") as scheduler:
        plan, x = scheduler.compile(graph), np.ones(1 << 20)
        plan.run({"x": x})
        if not (child := os.fork()):
            right = (plan.run({"x": x + 1})["y"] == 3).all()
            scheduler.close()
            os._exit(0 if right else 1)
        assert psutil.Process(child).wait(60) == 0


def test_another_op_of_a_known_name_is_declined(needs_cpu):
    with open_device("cpu") as device:
        x = View(device.allocate(64, "state"), 0, f32, (2, 2), (2, 1))
        assert isinstance(device.supports(Step(type(ops.matmul)(), (), (x, x), (x,), {})), Declined)
