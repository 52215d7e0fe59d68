import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

from opdock import InputError, UnavailableError, installed
from opdock_conformance.options import Language
from opdock_conformance.scaffold import write_plugin
from opdock_llm.files import locate

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")
# At Python's default of 700, collecting garbage takes a sixth of the tests' time.
gc.set_threshold(50_000)


def pytest_collection_finish():
    """The modules stay until the end, so no later collection need look through them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_verdicts(tmp_path_factory, monkeypatch):
    """No test reads or changes the user's verdicts, or those of another test."""
    monkeypatch.setenv("OPDOCK_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def _no_llama_variables(monkeypatch):
    """The commands read llama-server's variables, which a developer's shell may have set."""
    for name in [name for name in os.environ if name.startswith("LLAMA_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def lacking():
    """Skips a test that lacks a tool, a driver or a model. In CI it fails the test instead."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def needs_cpu(lacking):
    """An install without a compiler has no `cpu`."""
    try:
        installed().resolve("cpu")
    except UnavailableError as error:
        lacking(str(error))


@pytest.fixture(scope="session")
def published(lacking):
    """Gives the folder of a model on the hub."""

    def download(name):
        try:
            return locate(name)
        except InputError as error:
            lacking(str(error))

    return download


@pytest.fixture(scope="session")
def smollm(published):
    """The folder of a small real model."""
    return published("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama_cpp_source(lacking):
    """llama.cpp's source tree. Only `slow` tests may use it."""
    if not (folder := os.environ.get("OPDOCK_TEST_LLAMA_CPP_SOURCE")):
        lacking("llama.cpp's source is missing: see .ci/slow-tools.sh")
    return Path(folder)


@pytest.fixture
def opdock(tmp_path):
    """Runs the command in a new process and an empty folder."""

    def run(*arguments, stdin="", **environment):
        return subprocess.run(
            [sys.executable, "-m", "opdock", *map(str, arguments)],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=tmp_path,
            env={**os.environ, "PYTHONUTF8": "1", **environment},
            timeout=600,
        )

    return run


@pytest.fixture
def install(tmp_path):
    """Makes a module's source a plugin, for the commands that the `opdock` fixture runs."""

    def write(name, source):
        info = tmp_path / f"opdock_{name}-1.0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: opdock-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opdock]\n{name} = opdock_{name}\n")
        (tmp_path / f"opdock_{name}.py").write_text(source, "utf-8")

    return write


@pytest.fixture
def demo(install, tmp_path_factory):
    """Installs the template as the device `demo`, with some code added at its end."""
    folder = tmp_path_factory.mktemp("template")
    write_plugin("demo", folder)
    return lambda added="": install("demo", (folder / "opdock_demo.py").read_text("utf-8") + added)


@pytest.fixture(scope="session")
def c_template(tmp_path_factory):
    """The folder that `opdock new-backend demo --language c` writes."""
    folder = tmp_path_factory.mktemp("template_c")
    write_plugin("demo", folder, Language.C)
    return folder


@pytest.fixture(scope="session")
def c_library(c_template, tmp_path_factory, lacking):
    """Builds a shared library, with no warning, from C files or texts beside the template's."""
    if not shutil.which("cc"):
        lacking("there is no C compiler")

    def build(*sources, flags=("-std=c11", "-pedantic")):
        folder = tmp_path_factory.mktemp("library")
        paths = [folder / f"{at}.c" if isinstance(x, str) else x for at, x in enumerate(sources)]
        for path, source in zip(paths, sources, strict=True):
            if path is not source:
                path.write_text(source)
        options = (
            "-O1 -shared -fPIC -fvisibility=hidden -Wall -Wextra -Werror -Wno-unused-parameter"
        )
        command = ["cc", *options.split(), *flags, "-I", c_template, *paths, "-lm"]
        subprocess.run([*command, "-o", folder / "backend.so"], check=True)
        return folder / "backend.so"

    return build


@pytest.fixture
def refused(opdock):
    """Runs the command, checks that it ends as bad input should, and gives its message."""

    def run(*arguments, **options):
        result = opdock(*arguments, **options)
        assert result.returncode == 2, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    return run
