import dataclasses
import json
from types import SimpleNamespace

import pytest

from opdock import InputError, Registry, UnavailableError, hookimpl, open_device
from opdock.backend import Backend
from opdock.simulated import Cramped, Lazy


def plugin(label, *kinds, version=(1, 0), error=None):
    class Fake(Backend):
        name, interface = label, version

        def devices(self):
            if error:
                raise error
            info = open_device("reference").info
            return [
                dataclasses.replace(info, name=f"{label}:{at}", kind=k)
                for at, k in enumerate(kinds)
            ]

        def open(self, index, options):
            device = open_device("reference")
            device.opened = label, index, options.threads
            return device

    return SimpleNamespace(opdock_backends=hookimpl(lambda: [Fake()]))


def test_names_choose_a_device_and_its_simulations():
    registry = Registry({"p": plugin("gpu", "gpu", "gpu")})
    assert registry.open("gpu").opened == ("gpu", 0, None)
    device = registry.open("gpu:1+cramped+lazy", threads=3)
    assert (type(device), type(device.inner)) == (Lazy, Cramped)
    assert device.inner.inner.opened == ("gpu", 1, 3)


@pytest.mark.parametrize("name", ["tpu", "gpu:2", "gpu:-1", "gpu:", "gpu:x", "", "gpu+odd"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(InputError, match="unknown"):
        Registry({"p": plugin("gpu", "gpu", "gpu")}).open(name)


def test_the_default_is_the_best_real_device():
    plugins = {"a": plugin("a", "software", "reference"), "b": plugin("b", "cpu")}
    assert Registry(plugins).open().opened[:2] == ("b", 0)
    assert Registry(plugins | {"c": plugin("c", "integrated", "gpu")}).open().opened[:2] == ("c", 1)
    with pytest.raises(UnavailableError):
        Registry({"a": plugin("a", "software")}).open()


def test_each_broken_plugin_has_its_reason_and_the_rest_work():
    registry = Registry(
        {
            "new": plugin("new", "gpu", version=(1, 99)),
            "raises": SimpleNamespace(opdock_backends=hookimpl(lambda: 1 / 0)),
            "signature": SimpleNamespace(opdock_backends=hookimpl(lambda surprise: [])),
            "driver": plugin("driver", error=UnavailableError("install a driver")),
            "good": plugin("good", "cpu"),
            "twin": plugin("good", "gpu"),
        }
    )
    assert "needs interface 1.99" in registry.problems["new"]
    assert "ZeroDivisionError" in registry.problems["raises"]
    assert "surprise" in registry.problems["signature"]
    assert "already has" in registry.problems["twin"]
    assert registry.open().opened[0] == "good"
    with pytest.raises(UnavailableError, match="install a driver"):
        registry.open("driver")


def test_the_command_lists_a_plugin_that_fails_to_import(opdock, tmp_path):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[opdock]\nbroken = broken_plugin\n")
    (tmp_path / "broken_plugin.py").write_text("import a_missing_driver\n")
    text = opdock("devices")
    assert text.returncode == 0
    assert "broken (broken 1.0) is broken: ModuleNotFoundError" in text.stdout
    report = json.loads(opdock("devices", "--json").stdout)
    problems = {plugin["name"]: plugin["problem"] for plugin in report["plugins"]}
    assert "a_missing_driver" in problems["broken"]
    assert "reference" in [d["name"] for backend in report["backends"] for d in backend["devices"]]
