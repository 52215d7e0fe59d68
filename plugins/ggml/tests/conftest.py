import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def ggml_folder(lacking):
    """It has a variable of its own, so that no other test finds ggml's devices."""
    if not (folder := os.environ.get("OPDOCK_TEST_GGML_PATH")):
        lacking("OPDOCK_TEST_GGML_PATH does not name a folder of ggml's libraries")
    return folder


@pytest.fixture
def script(ggml_folder):
    """Runs a script of this folder and gives its output. ggml stays out of pytest's process, which
    it would give another OpenMP and another Vulkan loader."""

    def run(name, *arguments, **environment):
        settings = {"OPDOCK_GGML_PATH": ggml_folder, "OMP_WAIT_POLICY": "passive", **environment}
        result = subprocess.run(
            [sys.executable, HERE / name, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | settings,
            timeout=1800,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert not result.stderr
        return result.stdout

    return run


@pytest.fixture
def on_lavapipe(ggml_folder, lacking):
    """The variables under which ggml's first device is the newer lavapipe."""
    prefix = Path(os.environ.get("OPDOCK_TEST_NEWER_LAVAPIPE", "absent"))
    drivers = list(prefix.glob("share/vulkan/icd.d/lvp_icd.*.json"))
    if not drivers:
        lacking("OPDOCK_TEST_NEWER_LAVAPIPE does not name a lavapipe")
    if not list(Path(ggml_folder).glob("*ggml-vulkan*")):
        pytest.skip("this ggml has no Vulkan backend")
    return {
        "VK_ICD_FILENAMES": str(drivers[0]),
        "GGML_VK_VISIBLE_DEVICES": "0",
        "GGML_VK_DISABLE_COOPMAT": "1",
        "GGML_VK_DISABLE_COOPMAT2": "1",
    }
