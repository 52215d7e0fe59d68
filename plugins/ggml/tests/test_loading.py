"""Folders that hold no ggml, or not one that the plugin knows."""

import shutil
import subprocess
import warnings

import pytest

from opdock import Registry
from opdock_cpu import plugin as cpu
from opdock_ggml import plugin


def problem(monkeypatch, folder):
    monkeypatch.setenv("OPDOCK_GGML_PATH", str(folder))
    (listing,) = Registry({"ggml": plugin}).listings()
    assert not listing.devices
    return listing.problem


@pytest.fixture
def stand_in(tmp_path, lacking):
    """Builds a library that has a version and little else, and gives its folder."""
    if not shutil.which("cc"):
        lacking("there is no C compiler")

    def build(version):
        source = f'const char *ggml_version(void) {{ return "{version}"; }} void ggml_init() {{}}'
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libggml.so"]
        subprocess.run(command, input=source, text=True, check=True)
        shutil.copy(tmp_path / "libggml.so", tmp_path / "libggml-base.so")
        return tmp_path

    return build


def test_without_the_variable_it_is_listed_with_the_reason_and_draws_no_warning(
    monkeypatch, needs_cpu
):
    assert "OPDOCK_GGML_PATH is not set" in problem(monkeypatch, "")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert next(Registry({"ggml": plugin, "cpu": cpu}).defaults()).name == "cpu"


def test_a_wrong_folder_is_named_with_what_it_lacks(monkeypatch, tmp_path):
    assert f"{tmp_path / 'x'}, but it is absent" in problem(monkeypatch, tmp_path / "x")
    assert "absent" in problem(monkeypatch, "x" * 5000)
    assert "not a folder" in problem(monkeypatch, __file__)
    assert "no shared library named ggml-base" in problem(monkeypatch, tmp_path)
    for name in "libggml.so", "libggml-base.so":
        (tmp_path / name).write_text("not a library")
    assert "does not load" in problem(monkeypatch, tmp_path)


@pytest.mark.parametrize("version", ["0.9.4", "2.0.0", "unknown"])
def test_an_unknown_version_is_refused_by_name(monkeypatch, stand_in, version):
    expected = f"is version {version}, and this plugin knows 0.12 to 1.x"
    assert expected in problem(monkeypatch, stand_in(version))


def test_a_missing_function_is_named(monkeypatch, stand_in):
    assert "1.7.0, lacks ggml_commit" in problem(monkeypatch, stand_in("1.7.0"))


def test_an_unknown_layout_is_refused(script):
    assert "has an unknown layout of tensors" in script("scenarios.py", "another_layout")


def test_two_ggmls_are_not_mixed(script, stand_in):
    other = stand_in("1.0.0") / "libggml.so"
    output = script("scenarios.py", "another_layout", LD_PRELOAD=str(other))
    assert f"this process uses another ggml, {other}" in output
