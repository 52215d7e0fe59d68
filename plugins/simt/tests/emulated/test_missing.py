"""With something missing, a plugin still loads, and `opdock devices` names the cause."""

import ctypes
import subprocess
import sys

import pytest

LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}


def problem(shown, backend):
    return next(line for line in shown.splitlines() if line.startswith(f"{backend}: no device"))


@pytest.mark.parametrize(("backend", "cupy"), [("cuda", "cupy-cuda13"), ("hip", "cupy-rocm7")])
def test_with_no_driver_nothing_heavy_is_imported(opdock, refused, tool, backend, cupy):
    try:
        ctypes.CDLL(LIBRARIES[backend])
        pytest.skip("this machine has the driver")
    except OSError:
        pass
    done = opdock("devices", PYTHONPATH=str(tool(cupy)), PYTHONPROFILEIMPORTTIME="1")
    assert LIBRARIES[backend] in problem(done.stdout, backend)
    assert "CuPy" not in problem(done.stdout, backend)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "opdock_simt.on_cupy.backend" in imported
    assert not imported & {"cupy", "opdock_simt.planning"}
    assert LIBRARIES[backend] in refused("conform", backend)


def test_with_no_cupy_the_extras_are_named(tool):
    tool("cupy-cuda13")
    hide = "import sys; sys.modules['cupy'] = None; from opdock.cli import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", hide, "devices"], text=True)
    assert "[cuda13]" in problem(shown, "cuda")
    assert "[rocm7]" in problem(shown, "hip")


@pytest.mark.parametrize(
    ("machine", "backend", "cause"),
    [
        ("cuda13 sm_90 --devices 0", "cuda", "offers no GPU"),
        ("rocm7 gfx90a --devices 0", "hip", "offers no GPU"),
        ("cuda13 sm_70", "cuda", "opdock-cuda[cuda12]"),
    ],
)
def test_a_gpu_that_is_absent_or_too_old(emulate, machine, backend, cause):
    assert cause in problem(emulate(machine, "-m", "opdock", "devices").stdout, backend)


@pytest.mark.parametrize(
    ("machine", "backend", "cause"),
    [("cuda13 sm_90", "cuda", "NVRTC does not load"), ("rocm7 gfx90a", "hip", "hiprtc does not")],
)
def test_a_missing_compiler(emulate, tmp_path, machine, backend, cause):
    shown = emulate(machine, "-m", "opdock", "devices", compiler=tmp_path).stdout
    if f"{backend}:0" in shown:
        pytest.skip("this machine has a compiler of its own")
    assert cause in problem(shown, backend)
