import os
import subprocess
import sys

import hypothesis
import pytest

from opdock import InputError, UnavailableError, open_device
from opdock_llm.files import locate

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def needs_cpu():
    """An install without a compiler has no `cpu`. CI must not pass by skipping it."""
    try:
        open_device("cpu").close()
    except UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model. CI must not pass by skipping it."""
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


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
def refused(opdock):
    """Runs the command, checks that it ends as bad input should, and gives its message."""

    def run(*arguments, **options):
        result = opdock(*arguments, **options)
        assert result.returncode == 2, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    return run
