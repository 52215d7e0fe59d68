import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from opdock import (
    ConformanceWarning,
    FallbackWarning,
    InputError,
    NotConfiguredError,
    Registry,
    UnavailableError,
    Verdict,
    hookimpl,
    open_device,
    verdicts,
)
from opdock.backend import Backend
from opdock.fingerprint import fingerprint
from opdock.simulated import Cramped, Lazy


def plugin(label, *kinds, version=(1, 0), error=None, **facts):
    class Fake(Backend):
        name, interface = label, version

        def devices(self):
            if error:
                raise error
            info = open_device("reference").info
            return [
                dataclasses.replace(info, name=f"{label}:{at}", kind=k, **facts)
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
    with pytest.warns(FallbackWarning, match="a:1 is used, which is slow"):
        Registry({"a": plugins["a"]}).open()


def test_a_card_is_used_through_its_best_api_whatever_size_each_reports():
    plugins = {
        "a": plugin("a", "gpu", total_memory=8 << 30),
        "b": plugin("b", "gpu", total_memory=7 << 30, priority=10),
        "c": plugin("c", "integrated", priority=20),
    }
    assert Registry(plugins).resolve().name == "b:0"


def test_a_backend_that_is_not_set_up_is_listed_but_draws_no_warning(recwarn):
    unset = plugin("unset", error=NotConfiguredError("its variable is not set"))
    registry = Registry({"unset": unset, "host": plugin("host", "cpu")})
    assert "its variable is not set" in [each.problem for each in registry.listings()]
    assert next(registry.defaults()).kind == "cpu"
    assert not recwarn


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


def test_the_command_lists_a_plugin_that_fails_to_import(opdock, install):
    install("broken", "import a_missing_driver")
    text = opdock("devices")
    assert text.returncode == 0
    assert "broken (opdock-broken 1.0) is broken: ModuleNotFoundError" in text.stdout
    report = json.loads(opdock("devices", "--json").stdout)
    problems = {plugin["name"]: plugin["problem"] for plugin in report["plugins"]}
    assert "a_missing_driver" in problems["broken"]
    assert "reference" in [d["name"] for backend in report["backends"] for d in backend["devices"]]


def test_a_command_that_typer_rejects_breaks_no_other(opdock, install):
    source = "import opdock\ndef odd(x: 'Undefined'): ...\n"
    install("odd", source + "opdock_commands = opdock.hookimpl(lambda: [odd])")
    assert "odd (opdock-odd 1.0) is broken" in opdock("devices").stdout


def test_a_backend_that_lists_no_device_infos_has_a_problem():
    broken = plugin("odd")
    (backend,) = broken.opdock_backends()
    backend.devices = lambda: ["gpu"]
    broken.opdock_backends = hookimpl(lambda: [backend])
    registry = Registry({"odd": broken, "good": plugin("good", "cpu")})
    assert registry.open().opened[0] == "good"


def test_a_backend_that_misnames_its_device_has_a_problem():
    (backend,) = plugin("gpu", "gpu").opdock_backends()
    backend.name = "card"
    registry = Registry({"p": SimpleNamespace(opdock_backends=hookimpl(lambda: [backend]))})
    with pytest.raises(UnavailableError, match="'gpu:0' must be named 'card:0' or 'card'"):
        registry.open("card")


def test_a_device_of_an_unknown_kind_is_refused_with_the_kinds():
    with pytest.raises(UnavailableError, match=r"among gpu, integrated, .* not 'accelerator'"):
        Registry({"p": plugin("npu", "accelerator")}).open("npu")


def checker(status, checked):
    def first_check(device):
        checked.append(device)
        return Verdict(status=status, profile="first use", seed=0, date="2000-01-01")

    return SimpleNamespace(opdock_first_check=hookimpl(first_check))


def test_a_gpu_is_checked_once_before_its_first_use():
    checked = []
    plugins = {"a": plugin("a", "gpu"), "b": plugin("b", "cpu"), "c": checker("passed", checked)}
    for name in "b", None, "a":
        assert Registry(plugins).open(name).opened[0] == (name or "a")
    assert checked == ["a:0"]


def test_a_failed_device_is_never_picked_and_warns_when_named():
    plugins = {"a": plugin("a", "gpu"), "b": plugin("b", "cpu"), "c": checker("failed", [])}
    with pytest.warns(ConformanceWarning, match="passing over a:0"):
        assert Registry(plugins).open().opened[0] == "b"
    with pytest.warns(ConformanceWarning, match="a:0 FAILED"):
        assert Registry(plugins).open("a").opened[0] == "a"


@pytest.mark.parametrize("answer", [lambda device: None, lambda device: 1 / 0])
def test_a_check_that_gives_no_verdict_is_no_pass(answer):
    check = SimpleNamespace(opdock_first_check=hookimpl(answer))
    registry = Registry({"a": plugin("a", "gpu"), "b": plugin("b", "cpu"), "c": check})
    with pytest.warns(ConformanceWarning, match="passing over a:0, which could not be checked"):
        assert registry.open().opened[0] == "b"
    assert registry.verdict(registry.resolve("a")) is None


@pytest.mark.parametrize(("status", "used", "checks"), [("passed", "a", 1), ("failed", "b", 0)])
@pytest.mark.filterwarnings("ignore::opdock.ConformanceWarning")
def test_a_verdict_of_1_0_opens_but_only_a_failure_speaks_for_unknown_code(status, used, checks):
    checked, old = [], Verdict(status=status, profile="deep", seed=1, date="2000-01-01")
    plugins = {"a": plugin("a", "gpu"), "b": plugin("b", "cpu"), "c": checker("passed", checked)}
    registry = Registry(plugins)
    verdicts.store(info := registry.resolve("a"), "", old)
    assert registry.verdict(info) == old
    assert (registry.open().opened[0], len(checked)) == (used, checks)


def test_a_verdict_holds_for_one_version_of_the_kernels(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for package, source in {"opdock_card": "import opdock_shaders", "opdock_shaders": ""}.items():
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(source)
    (backend,) = plugin("a", "gpu").opdock_backends()
    type(backend).__module__ = "opdock_card.plugin"

    def registry():
        return Registry({"a": SimpleNamespace(opdock_backends=hookimpl(lambda: [backend]))})

    info = registry().resolve("a")
    verdict = Verdict(status="passed", profile="quick", seed=1, date="2000-01-01")
    for kernel in "opdock_card/matmul.cu", "opdock_shaders/matmul.spv":
        registry().record(info, verdict)
        assert registry().verdict(info) == verdict
        assert registry().verdict(dataclasses.replace(info, features="matrix units")) is None
        (tmp_path / kernel).write_text("changed")
        assert registry().verdict(info) is None


PASSED = Verdict(status="passed", profile="deep", seed=1, date="2000-01-01")
FAILED = dataclasses.replace(PASSED, status="failed")


def with_code(monkeypatch, code, status="passed", **facts):
    """A registry whose GPU has this fingerprint and gets `status` from its first check."""
    monkeypatch.setattr("opdock.vetting.fingerprint", lambda *_: code)
    registry = Registry({"a": plugin("a", "gpu", **facts), "c": checker(status, [])})
    return registry, registry.resolve("a")


@pytest.mark.parametrize("card", ["", "01:00"])
def test_a_failure_in_the_suite_outlives_a_change_of_code_until_a_pass(monkeypatch, card):
    registry, info = with_code(monkeypatch, "old", hardware_id=card)
    registry.record(info, FAILED)
    registry, info = with_code(monkeypatch, "new", hardware_id=card, features="other")
    assert registry.verdict(info) == FAILED
    assert "FAILED" in registry.objection(info)
    assert registry.verdict(dataclasses.replace(info, driver="newer")) is None
    registry.record(info, PASSED)
    assert (registry.verdict(info), registry.objection(info)) == (PASSED, None)


def test_a_failure_of_the_first_check_lapses_with_the_code(monkeypatch):
    registry, info = with_code(monkeypatch, "old", "failed")
    assert registry.objection(info)
    registry, info = with_code(monkeypatch, "new", "passed")
    assert registry.objection(info) is None


def test_a_verdict_is_about_one_card_and_a_failure_follows_it(monkeypatch):
    registry, bad = with_code(monkeypatch, "", hardware_id="01:00")
    good = dataclasses.replace(bad, hardware_id="02:00")
    registry.record(good, PASSED)
    assert registry.verdict(bad) is None
    registry.record(bad, FAILED)
    registry.record(good, PASSED)
    assert (registry.verdict(good), registry.verdict(bad)) == (PASSED, FAILED)
    assert registry.verdict(dataclasses.replace(bad, name="a:1")) == FAILED


@pytest.mark.parametrize("folder", ["source", "site-packages"])
def test_a_single_module_is_fingerprinted_with_its_other_files(tmp_path, monkeypatch, folder):
    sources = {
        "opdock_single.py": "import card_kernels",
        "card_kernels.py": "SOURCE = 'kernels/add.cu'",
        "kernels/add.cu": "",
    }
    (tmp_path / folder / "kernels").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / folder / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path / folder)
    installed = SimpleNamespace(name="opdock-single", files=[*sources], requires=[])
    seen = {fingerprint("opdock_single", installed)}
    (tmp_path / folder / "report.html").write_text("")
    assert fingerprint("opdock_single", installed) in seen
    for name, source in sources.items():
        (tmp_path / folder / name).write_text(f"{source}\n")
        seen.add(fingerprint("opdock_single", installed))
    assert len(seen) == 1 + len(sources)


def test_a_newer_file_of_passed_samples_is_ignored_with_a_warning():
    info = open_device("reference").info
    verdicts.store_samples(info, "", ["a"])
    assert verdicts.load_samples(info, "") == {"a"}
    (path,) = Path(os.environ["OPDOCK_HOME"]).rglob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.warns(UserWarning, match="version 2"):
        assert not verdicts.load_samples(info, "")


def test_a_verdict_holds_for_one_driver_and_may_be_damaged():
    registry = Registry({"a": plugin("a", "cpu")})
    info = registry.resolve("a")
    verdict = Verdict(status="passed", profile="quick", seed=1, date="2000-01-01")
    registry.record(info, verdict)
    assert registry.verdict(info) == verdict
    assert registry.verdict(dataclasses.replace(info, driver="newer")) is None
    (path,) = Path(os.environ["OPDOCK_HOME"]).rglob("*.json")
    path.write_text("[")
    with pytest.warns(UserWarning, match=path.name):
        assert registry.verdict(info) is None


def test_a_device_that_is_not_listed_is_reached_only_by_name():
    asked = []

    class Far(Backend):
        name, interface = "far", (1, 0)

        def devices(self):
            return []

        def open(self, index, options):
            raise AssertionError

        def connect(self, address, options):
            asked.append((address, options.threads))
            return open_device("reference")

    far = SimpleNamespace(opdock_backends=hookimpl(lambda: [Far()]))
    registry = Registry({"far": far, "near": plugin("near", "cpu")})
    assert registry.open().opened[0] == "near"
    assert not asked
    assert type(registry.open("far:host/gpu:1+lazy", threads=2)) is Lazy
    assert registry.resolve("far").name == "reference"
    assert asked == [("host/gpu:1", 2), ("", None)]
