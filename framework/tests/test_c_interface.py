"""Backends that are shared libraries: what the loader refuses, and what it passes on."""

import ctypes
import gc
import json
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opdock_cpu.plugin
from opdock import (
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    Graph,
    InputError,
    NotConfiguredError,
    OutOfMemoryError,
    Registry,
    Scheduler,
    UnavailableError,
    Weight,
    hookimpl,
    ops,
)
from opdock.backend import Approximation, Declined, LibraryBackend, Precision, Region, Step, View
from opdock.c_interface.abi import Status
from opdock.dtypes import f32
from opdock_conformance.checker import run
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Settings


@pytest.fixture(scope="module")
def library(c_library, c_template):
    source = Path(__file__).with_name("queued_backend.c")
    return c_library(source, c_template / "kernels.c", flags=["-std=gnu11", "-pthread"])


@pytest.fixture
def registry(library, monkeypatch):
    monkeypatch.setenv("OPDOCK_LIBRARIES", f"queued={library}")
    return Registry()


@pytest.fixture
def variable(library):
    """One of the library's, which reads 0 until something changes it."""

    def fresh(name):
        found = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), name)
        found.value = 0
        return found

    gc.collect()
    return fresh


def faulty(body="", declarations=""):
    """A library that lists a device, but for what `body` changes in its struct `b`."""
    return f"""
        #include "opdock.h"
        static opdock_status describe(size_t at, opdock_device_info *info, opdock_error *error) {{
            info->alignment = 4, info->shares_host_memory = true;
            {declarations}
            return OPDOCK_OK;
        }}
        const opdock_backend *opdock_get_backend(void) {{
            static opdock_backend b = {{OPDOCK_BACKEND_HEADER, .describe = describe}};
            void (*any)(void) = (void (*)(void))describe;
            b.open = (__typeof__(b.open))any, b.supports = (__typeof__(b.supports))any;
            b.compile = (__typeof__(b.compile))any, b.run = (__typeof__(b.run))any;
            {body}
            return &b;
        }}
    """


def test_a_bad_library_is_listed_with_the_reason_and_the_others_load(c_library, opdock, tmp_path):
    sources = {
        "does not export the symbol opdock_get_backend": "int other(void) { return 0; }",
        "undefined symbol: absent": faulty("void absent(void); absent();"),
        "gave null": faulty("return NULL;"),
        "needs interface 1.2; this opdock has 1.1": faulty("b.minor++, b.struct_size += 8;"),
        "needs interface 2.1": faulty("b.major++;"),
        "bytes, where that of interface 1.1 has": faulty("b.struct_size -= 8;"),
        "too few to state a version": faulty("b.struct_size = 0;"),
        "`run` null, which is required": faulty("b.run = NULL;"),
        "`write` null, which `allocate` needs": faulty("b.allocate = (__typeof__(b.allocate))any;"),
        "states no `alignment`": faulty("", "info->alignment = 0;"),
        "9, which is no opdock_device_kind": faulty("", "info->kind = 9;"),
        "no card": faulty("", 'return opdock_fail(error, OPDOCK_UNAVAILABLE, "no %s", "card");'),
    }
    paths = {reason: c_library(source) for reason, source in sources.items()}
    paths["LD_PRELOAD"] = c_library(faulty(), flags=["-fsanitize=address"])
    paths |= {"No such file": tmp_path / "absent.so", "invalid ELF": Path(__file__)}
    entries = [f"bad{at}={path}" for at, path in enumerate(paths.values())]
    entries += f"good={c_library(faulty())}", "nameless.so"
    shown = opdock("devices", "--json", OPDOCK_LIBRARIES=os.pathsep.join(entries))
    listed = json.loads(shown.stdout)
    problems = {each["backend"]: each["problem"] for each in listed["backends"]}
    for at, reason in enumerate(paths):
        assert reason in problems[f"bad{at}"]
    assert problems["good"] is problems["reference"] is None
    assert "NAME=PATH" in {x["name"]: x["problem"] for x in listed["plugins"]}["nameless.so"]


def test_a_library_with_no_device_is_named_before_the_cpu_is_used(c_library, monkeypatch):
    library = c_library(faulty("", 'return opdock_fail(error, OPDOCK_UNAVAILABLE, "no card");'))
    monkeypatch.setenv("OPDOCK_LIBRARIES", f"card={library}")
    with pytest.warns(UserWarning, match="card has no device: no card"):
        next(Registry().defaults())


def test_a_verdict_lapses_with_the_build(c_library, monkeypatch):
    features = set()
    for body in "", "b.wants_values = true;":
        monkeypatch.setenv("OPDOCK_LIBRARIES", f"card={c_library(faulty(body))}")
        features.add(Registry().resolve("card").features)
    assert len(features) == 2


def test_devices_are_listed_opened_and_connected(registry):
    (listing,) = (each for each in registry.listings() if each.backend == "queued")
    assert [(x.name, x.hardware_id) for x in listing.devices] == [
        ("queued:0", "slot 0"),
        ("queued:1", "slot 1"),
    ]
    with registry.open("queued:1") as device:
        assert device.info == listing.devices[1]
    with registry.open("queued:far", threads=3) as device:
        assert (device.info.name, device.info.hardware_id) == ("queued:far", "far")
        assert device.info.features.startswith("3 threads, library ")


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (Status.DECLINED, DeviceError),
        (Status.UNAVAILABLE, UnavailableError),
        (Status.INVALID_INPUT, InputError),
        (Status.DEVICE_ERROR, DeviceError),
        (Status.OUT_OF_MEMORY, OutOfMemoryError),
        (Status.DEVICE_LOST, DeviceLostError),
        (Status.TIMEOUT, DeviceTimeoutError),
        (Status.NOT_CONFIGURED, NotConfiguredError),
        (99, DeviceError),
    ],
)
def test_each_status_is_its_error(registry, variable, status, error):
    with registry.open("queued") as device:
        variable("next_status").value = status
        message = "as asked, caf\N{REPLACEMENT CHARACTER}"
        with pytest.raises(UnavailableError, match=message) as opening:
            registry.open("queued")
        with pytest.raises(DeviceError, match=message) as allocating:
            device.allocate(8, "state")
        variable("next_status")
        assert type(opening.value.__cause__) is error
        assert allocating.type is (error if issubclass(error, DeviceError) else DeviceError)
        with pytest.raises(OutOfMemoryError):
            device.allocate(2**64 + 8, "state")


def layers():
    graph, rng = Graph(), np.random.default_rng(0)
    x, expected = graph.input("x", f32, (3, 32)), np.ones((3, 32))
    for at in range(2):
        weight = rng.normal(size=(32, 32)) / 8
        with graph.scope(f"layer{at}"):
            x = ops.unary("tanh", x @ graph.tensor(Weight.from_array(f"w{at}", weight, f32)).T)
        expected = np.tanh(expected @ weight.T)
    graph.output("y", x)
    return graph, expected


def test_a_graph_is_packed_fused_and_stored(registry, variable):
    (graph, expected), loaded = layers(), variable("loaded_programs")
    dropped = variable("dropped_values")
    for count in range(2):
        with registry.open("queued") as device, Scheduler(device) as scheduler:
            plan = scheduler.compile(graph)
            np.testing.assert_allclose(plan.run({"x": np.ones((3, 32))})["y"], expected, atol=1e-5)
        assert (loaded.value, dropped.value) == (count, 3 * (count + 1))


def test_precision_is_declared(registry):
    with registry.open("queued") as device:
        x = View.dense(device.allocate(8, "state"), 0, f32, [2])
        steps = (Step(ops.unary, (), (x,), (x,), {"kind": kind}) for kind in ("erf", "exp"))
        erf, exp = map(device.supports, steps)
    table = (Approximation("erf", relative=2**-12),)
    assert erf.precision == Precision(result="tf32", flushes=False, approximations=table)
    assert exp.precision == Precision()


class Affine(ops.Op):
    name = "tests.affine"

    def __call__(self, x, *, by, how):
        return self.emit([x], f32, x.shape, by=by, how=how)

    def reference(self, x, *, by, how):
        return x * by if how == "times" else x + by


def test_an_op_of_another_package_has_its_attributes(registry):
    graph, affine = Graph(), Affine()
    x = graph.input("x", f32, (2,))
    graph.output("y", affine(affine(x, by=3, how="times"), by=0.5, how="plus"))
    with registry.open("queued") as device, Scheduler(device) as scheduler:
        assert scheduler.compile(graph).run({"x": [1, 2]})["y"].tolist() == [3.5, 6.5]
        view = View.dense(device.allocate(8, "state"), 0, f32, [2])
        assert isinstance(device.supports(Step(affine, (), (view,), (view,), {"by": ()})), Declined)


def doubling(device):
    buffer = device.allocate(8, "state")
    buffer.write(0, f32.encode([1, 2]))
    x = View.dense(buffer, 0, f32, [2])
    return buffer, device.compile([Step(ops.binary, (), (x, x), (x,), {"kind": "add"})])


def test_the_library_never_sees_a_misuse(registry, variable):
    """It would abort, or use freed memory."""
    handles = variable("open_handles")
    device, other = registry.open("queued"), registry.open("queued")
    buffer, program = doubling(device)
    x = View.dense(buffer, 4, f32, [2])
    misuses = {
        "outside a buffer": lambda: buffer.read(4, 8),
        "outside its buffer": lambda: device.compile([Step(ops.copy, (), (x,), (x,), {})]),
        "another device's": lambda: other.compile([Step(ops.copy, (), (x,), (x,), {})]),
    }
    for message, misuse in misuses.items():
        with pytest.raises(DeviceError, match=message):
            misuse()
    program.run()
    buffer.close()
    kept, pending = doubling(device)
    fence = pending.run()
    for each in device, other, device, kept, pending:
        each.close()
    assert handles.value == 0
    for misuse in program.run, fence.wait, lambda: kept.read(0, 4), lambda: doubling(device):
        with pytest.raises(DeviceError, match="after it was closed"):
            misuse()


def test_what_is_dropped_is_closed(registry, variable):
    handles, device = variable("open_handles"), registry.open("queued")
    doubling(device)[1].run()
    buffer, program = doubling(device)
    assert handles.value == 3
    del device
    program.run().wait()
    assert f32.decode(buffer.read(0, 8)).tolist() == [2, 4]
    program.run()
    del buffer, program
    assert handles.value == 0


def test_an_interrupt_loses_no_handle(registry, variable, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    handles, device = variable("open_handles"), registry.open("queued")
    calls = partial(registry.open, "queued"), partial(doubling, device), partial(device.compile, [])
    variable("interrupts").value = 1
    for call in calls:
        with pytest.raises(KeyboardInterrupt):
            call()
    variable("interrupts")
    device.close()
    assert handles.value == 0


def test_a_joint_program_keeps_its_devices_from_the_garbage_collector(registry, variable):
    """That may run during a call to the other device, whose lock it would then wait for."""
    handles, devices = variable("open_handles"), [registry.open("queued") for _ in range(2)]
    source, target = (Region(each, each.allocate(8, "state"), 0, 8) for each in devices)
    target.device.compile_copy(source, target).run()
    del source, devices
    assert handles.value == 5
    target.device.close()
    assert handles.value == 0


def test_a_library_cannot_take_an_installed_name_or_break_the_default(library, monkeypatch):
    monkeypatch.setenv("OPDOCK_LIBRARIES", f"reference={library}")
    assert "already has a backend" in Registry().problems[f"reference={library}"]

    class Broken(LibraryBackend):
        name, library = "broken", property(lambda self: os.environ["AN_UNSET_VARIABLE"])

    plugin = SimpleNamespace(opdock_backends=hookimpl(lambda: [Broken()]))
    with pytest.warns(UserWarning, match="broken has no device: KeyError"):
        next(Registry({"broken": plugin, "cpu": opdock_cpu.plugin}).defaults())


def test_each_optional_function_passes_its_subject(registry):
    names = "dialogue", "queued runs", "timing", "stored programs"
    names += "copy between devices", "all-reduce"
    subjects = [replace(x, share=min(x.share, 1)) for x in SUBJECTS if x.name in names]
    report = run("queued", subjects, Settings("first use", seed=0, timeout=120))
    assert {x.subject.name: x.failure or x.status for x in report.results} == dict.fromkeys(
        names, "passed"
    )


@pytest.mark.slow
def test_it_conforms(library, opdock):
    command = "conform", "queued", "--profile=quick", "--seed=1"
    shown = opdock(*command, OPDOCK_LIBRARIES=f"queued={library}")
    assert shown.returncode == 0, shown.stdout
