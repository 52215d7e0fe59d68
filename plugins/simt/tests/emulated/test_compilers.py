"""Every kernel compiles with the vendors' own compilers, and the hot ones spill no registers."""

import json
from pathlib import Path

import pytest
from benchmarks.kernel_report.resources import REPORT_OPTIONS, Resources

from opdock_simt import planning

SCRIPT = Path(__file__).with_name("compile_all.py")
QUICK = "cuda13 sm_90", "rocm7 gfx1100"
OTHERS = (
    *("cuda12 sm_70", "cuda13 sm_75", "cuda13 sm_87"),
    *("rocm7 gfx90a", "rocm7 gfx942", "rocm7 gfx1151", "rocm7 gfx1201"),
)


@pytest.fixture
def compile_on(emulate, tool, tmp_path):
    def run(machine, *arguments):
        if machine.startswith("cuda"):
            folder = next(tool(f"nvrtc{machine[4:6]}").rglob("libnvrtc.so.*")).parent
        else:
            # This is ROCm 6's, under the name that CuPy asks for.
            folder = tmp_path / "hiprtc"
            folder.mkdir()
            for library in (tool("hiprtc") / "lib").glob("*.so*"):
                (folder / library.name).symlink_to(library)
            (folder / "libhiprtc.so.7").symlink_to("libhiprtc.so")
        option = REPORT_OPTIONS["cuda" if machine.startswith("cuda") else "hip"]
        done = emulate(machine, SCRIPT, option, *arguments, compiler=folder)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def spilled(log):
    return Resources.from_log(log).spill_bytes > 0


@pytest.mark.parametrize("machine", [*QUICK, *OTHERS])
@pytest.mark.slow
def test_every_kernel_compiles_and_no_hot_one_spills(compile_on, machine):
    logs = compile_on(machine)
    kernels = {x for x in planning.KERNELS if not (x.matrix_units and "sm_70" in machine)}
    assert logs.keys() >= set(map(str, kernels))
    hot = map(str, kernels.intersection(planning.HOT))
    assert {name: logs[name] for name in hot if spilled(logs[name])} == {}


@pytest.mark.parametrize(
    "machine", [QUICK[1], pytest.param("cuda12 sm_90", marks=pytest.mark.slow)]
)
def test_a_variant_of_each_source_compiles(compile_on, machine):
    compiled = {name.split()[0] for name in compile_on(machine, "each source")}
    assert compiled > {kernel.name for kernel in planning.KERNELS}


@pytest.mark.parametrize("machine", QUICK)
def test_a_spill_would_be_seen(compile_on, machine):
    assert spilled(compile_on(machine, "greedy")["greedy"])
