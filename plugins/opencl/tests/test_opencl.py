import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from opdock import (
    DeviceError,
    DeviceLostError,
    OutOfMemoryError,
    installed,
    open_device,
    ops,
)
from opdock.backend import Step, View
from opdock.dtypes import i32
from opdock_llm import Model
from opdock_simt.planning import rows
from opdock_testing.weight_types import BLOCK_TYPES, check_matmuls, check_values, converted_types

pytestmark = pytest.mark.usefixtures("opencl")

EVERY_OP = Path(__file__).parents[2] / "every_op.py"


def test_every_op():
    done = subprocess.run([sys.executable, EVERY_OP, "opencl"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_it_conforms(opdock, tmp_path):
    """PoCL is slow to compile, so `limits` and `claims` are left to the emulated GPUs' tests."""
    layers = [f"--layer={name}" for name in ("ops", "graphs", "protocol", "models")]
    options = "--profile=quick", "--seed=1", "--json=out.json", "--timeout=180"
    result = opdock("conform", "opencl", *options, *layers)
    assert result.returncode == 0, result.stdout
    cells = json.loads((tmp_path / "out.json").read_text())["devices"][0]["ops"]
    assert {cell["op"] for cell in cells} == {op.name for op in ops.ALL}
    assert [cell for cell in cells if cell["state"] != "native"] == []


def test_it_reads_every_weight_type_that_cpu_reads():
    assert converted_types("opencl") <= converted_types("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=str)
def test_every_kernel_reads_the_type(dtype):
    check_values("opencl", dtype)
    check_matmuls("opencl", dtype)


@pytest.mark.slow
def test_the_sample_models_give_their_logits():
    samples = sorted((Path(__file__).resolve().parents[4] / "shared").glob("models/*/model.gguf"))
    if not samples:
        pytest.skip("there is no reference data beside the repository")
    for path in samples:
        expected = np.load(path.with_name("expected.npz"))
        with Model.load(path, "opencl") as model:
            error = model.logits(expected["tokens"]) - expected["logits"]
        assert np.linalg.norm(error) < 2e-3 * np.linalg.norm(expected["logits"]), path


def test_with_no_driver_it_says_what_to_install(opdock, refused, tmp_path):
    hidden = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    listed = opdock("devices", **hidden)
    assert listed.returncode == 0
    assert "no OpenCL driver is installed" in listed.stdout
    assert "pocl-opencl-icd" in refused("conform", "opencl", **hidden)


def test_loading_the_plugin_loads_no_driver():
    code = "import sys, opdock; opdock.installed(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "opdock_opencl.plugin" in modules
    assert not {"pyopencl", "opdock_simt.planning"} & set(modules)


def test_pocl_is_never_the_default(opencl):
    if "Portable Computing Language" not in opencl.driver:
        pytest.skip("the first device is not PoCL's")
    assert opencl.kind == "software"
    assert installed().resolve().name != opencl.name


def test_subgroups_are_used_where_their_size_can_be_chosen():
    from opdock_opencl import adapters

    adapter = adapters.found()[0]
    needed = {"cl_khr_subgroups", "cl_intel_required_subgroup_size"}
    if not needed <= set(adapter.device.extensions.split()):
        pytest.skip("this driver has none")
    adapter.compiler.instance(rows.REDUCE)
    assert adapter.compiler.verdicts()["subgroups"] == "ok"


def test_memory_is_counted_across_handles_and_given_back():
    with open_device("opencl") as first, open_device("opencl") as second:
        total, largest = first.info.total_memory, first.info.max_buffer
        with closing(first.allocate(1 << 20, "state")):
            assert second.info.free_memory <= total - (1 << 20)
            with pytest.raises(OutOfMemoryError, match="largest buffer"):
                second.allocate(largest + 1, "state")
        # Were closed buffers still counted, these would add up to more than there is.
        size = min(largest, first.info.free_memory // 2)
        for _ in range(total // size + 1):
            first.allocate(size, "state").close()


@pytest.mark.parametrize("status", ["OUT_OF_RESOURCES", "INVALID_COMMAND_QUEUE"])
def test_a_fault_loses_the_device_but_a_failed_allocation_does_not(monkeypatch, status):
    import pyopencl as cl

    class FaultError(cl.Error):
        code = getattr(cl.status_code, status)

    def fail(*arguments, **options):
        raise FaultError(status)

    with open_device("opencl") as device, closing(device.allocate(4, "state")) as buffer:
        monkeypatch.setattr(cl, "enqueue_copy", fail)
        with pytest.raises(DeviceLostError, match=status):
            buffer.read(0, 4)
        with pytest.raises(OutOfMemoryError):
            device.allocate(4, "state")


def test_it_lists_devices_with_a_pyopencl_built_for_opencl_1_2():
    code = (
        "import opdock, pyopencl; del pyopencl.kernel_sub_group_info;"
        "print(opdock.installed().resolve('opencl').name)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "opencl:0\n"


def test_misuse_is_an_error_and_no_crash():
    def copy(buffer):
        x, out = (View(buffer, at, i32, (4,), (1,)) for at in (0, 16))
        return [Step(ops.copy, (), (x,), (out,), {})]

    with open_device("opencl") as device, open_device("reference") as other:
        buffer = device.allocate(32, "state")
        with pytest.raises(DeviceError, match="outside a buffer"):
            buffer.read(30, 4)
        with pytest.raises(DeviceError, match="another device's buffer"):
            device.compile(copy(other.allocate(32, "state")))
        program = device.compile(copy(buffer))
        program.close()
        buffer.close()
        with pytest.raises(DeviceError, match="run after it was closed"):
            program.run()
        with pytest.raises(DeviceError, match="used after it was closed"):
            buffer.write(0, np.zeros(4, np.uint8))
