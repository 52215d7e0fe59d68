"""A device's compiled programs are kept on disk, and used only for the same steps and code."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opdock import DeviceError, Graph, Scheduler, disk_cache, open_device, ops
from opdock.backend import DiskCache
from opdock.dtypes import f32
from opdock.simulated import Wrapper

PLUGIN = """
from opdock import Graph, Scheduler, dtypes, open_device
from opdock.simulated import Wrapper

class Storing(Wrapper):
    def compile(self, steps):
        print("compiled")
        program = self.inner.compile(steps)
        program.serialize = lambda: b"code"
        return program

    def deserialize(self, steps, data):
        print("loaded", data.decode())
        return self.inner.compile(steps)

graph = Graph()
graph.output("y", graph.input("x", dtypes.f32, [2]) * 3)
print(*Scheduler(Storing(open_device("reference"))).compile(graph).run({"x": [1, 2]})["y"])
"""


class Storing(Wrapper):
    def __init__(self, refuses=False, **info):
        super().__init__(open_device("reference"))
        self.refuses, self.changes, self.compiled = refuses, info, 0

    @property
    def info(self):
        return dataclasses.replace(super().info, **self.changes)

    def compile(self, steps):
        self.compiled += 1
        program = self.inner.compile(steps)
        program.serialize = lambda: b"code"
        return program

    def deserialize(self, steps, data):
        assert data == b"code"
        if self.refuses:
            raise DeviceError("it is for an older firmware")
        return self.inner.compile(steps)


def compiles(device=None, kind="exp", rows=2, start=0, factor=2, keep=False):
    """Whether a new scheduler has to compile this graph."""
    graph, device = Graph(), device or Storing()
    middle = ops.unary(kind, graph.input("x", f32, (rows, 8))[:, start : start + 4])
    graph.output("y", middle * factor)
    if keep:
        graph.output("middle", middle)
    with Scheduler(device) as scheduler:
        assert (scheduler.compile(graph).run({"x": [[0] * 8] * rows})["y"] <= factor).all()
    return bool(device.compiled)


def entries(folder="programs"):
    return list(Path(os.environ["OPDOCK_HOME"]).rglob(f"{folder}/*"))


def test_a_second_process_loads_it_until_the_plugin_changes(tmp_path):
    def run(source):
        (tmp_path / "storing.py").write_text(source)
        command = [sys.executable, "-B", "-c", "import storing"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    assert run(PLUGIN) == ["compiled", "3.0 6.0"]
    assert run(PLUGIN) == ["loaded code", "3.0 6.0"]
    assert run(PLUGIN + "# An edit.") == ["compiled", "3.0 6.0"]


def test_a_script_stores_nothing_since_an_edit_to_it_cannot_be_seen(tmp_path):
    (tmp_path / "script.py").write_text(PLUGIN)
    subprocess.check_call([sys.executable, tmp_path / "script.py"])
    assert not entries()


@pytest.mark.parametrize("change", [{"kind": "tanh"}, {"rows": 3}, {"start": 1}, {"keep": True}])
def test_other_steps_are_compiled(change):
    assert [compiles(), compiles(**change), compiles(), compiles(**change)] == [1, 1, 0, 0]


def test_the_contents_of_a_weight_do_not_matter():
    assert [compiles(factor=2), compiles(factor=3)] == [True, False]


@pytest.mark.parametrize("field", ["description", "driver", "features"])
def test_another_device_or_driver_compiles_them_again(field):
    assert [compiles(), compiles(Storing(**{field: "new"})), compiles()] == [True, True, False]


def test_so_does_another_kind_of_device_in_the_same_plugin():
    class Other(Storing):
        pass

    assert [compiles(), compiles(Other())] == [True, True]


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:-1] + b"!", lambda x: b""])
def test_a_damaged_entry_never_reaches_the_device_and_is_replaced(damage):
    compiles()
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_that_the_device_refuses_is_compiled_again():
    assert [compiles(), compiles(Storing(refuses=True))] == [True, True]


def test_the_folder_stays_near_its_limit_but_is_seldom_listed(monkeypatch):
    listings, trim = [], disk_cache._trim
    monkeypatch.setattr(disk_cache, "_trim", lambda folder: listings.append(trim(folder)))
    monkeypatch.setattr(disk_cache, "LARGEST_ENTRY", 16 * 4096)
    monkeypatch.setattr(disk_cache, "_FOLDER_BYTES", 64 * 4096)
    for number in range(400):
        DiskCache("many").store(str(number), b"the same for every key")
    assert 10 < len(listings) < 50
    assert 64 <= len(entries("many")) < 128
