"""The emulator must notice what a GPU would, or what it would get wrong only now and then."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
from cupy.cuda import runtime

from opdock import DeviceError, DeviceLostError, installed
from opdock_simt.on_cupy import matrix_units
from opdock_simt.runtime import Launch
from opdock_simt.source import THREADS, Kernel

REVERSAL = """
    SHARED float kept[THREADS];
    kept[thread_index()] = x[thread_index()];
    {barrier}
    x[thread_index()] = kept[THREADS - 1 - thread_index()];
"""
VALUES = np.arange(THREADS, dtype=np.float32)


@dataclass(frozen=True)
class Sample(Kernel):
    body: str = ""

    def source(self, dialect, warp):
        kernel = matrix_units.PROBE if "multiply" in self.body else Kernel("rope")
        headers = kernel.source(dialect, warp).partition("\nKERNEL void")[0]
        return f"{headers}\nKERNEL void sample(float *x) {{ {self.body} }}"


def launch(device, body, blocks=1):
    with closing(device.allocate(VALUES.nbytes, "state")) as buffer:
        buffer.write(0, VALUES.view(np.uint8))
        work = [Launch(Sample("sample", body=body), blocks, (buffer,))]
        device.runtime.kernels.bind(work).run().wait()
        return buffer.read(0, VALUES.nbytes).view(np.float32)


def launch_in_a_child(backend, body):
    """Runs this file as a script, since a kernel's fault spoils its process for good."""
    return subprocess.run([sys.executable, __file__, backend, body], capture_output=True, text=True)


def report_loss(backend, body):
    with installed().open(backend, vet=False) as device:
        with pytest.raises(DeviceLostError) as lost:
            launch(device, body)
        with pytest.raises(DeviceLostError):
            _ = device.info
    print(lost.value)


def test_a_missing_barrier_changes_the_result(gpu):
    assert np.array_equal(launch(gpu(), REVERSAL.format(barrier="sync_block();")), VALUES[::-1])
    assert np.isnan(launch(gpu(), REVERSAL.format(barrier=""))).any()


def test_a_warp_has_the_width_of_its_target(gpu):
    sums = launch(device := gpu(), "x[thread_index()] = warp_sum(x, x[thread_index()]);")
    warps = VALUES.reshape(-1, device.runtime.limits.warp)
    assert np.array_equal(sums, np.repeat(warps.sum(axis=1), warps.shape[1]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if (thread_index() < 40) sync_block();", "reached a barrier"),
        ("if (thread_index() % 2) *x = warp_sum(x, 1);", "reached a shuffle"),
        ("if (thread_index() % 2) *x = multiply_f16({}, {}, {}).at[0][0];", "a matrix instruction"),
    ],
)
def test_divergence_loses_the_device_which_still_closes(backend, body, cause):
    done = launch_in_a_child(backend, body)
    assert done.returncode == 0, done.stderr
    assert cause in done.stdout


@pytest.mark.skipif(not os.environ["STANDIN_TARGET"].startswith("gfx11"), reason="it is RDNA 3's")
def test_both_half_waves_must_hold_the_operands_of_a_wmma(backend):
    body = (
        "Left a = {}; a.parts[1][3] = thread_index() / 16; *x = multiply_f16(a, {}, {}).at[0][0];"
    )
    assert "the half-waves hold different operands" in launch_in_a_child(backend, body).stdout


@pytest.mark.parametrize(
    ("body", "fault"),
    [("x[THREADS] = 1;", signal.SIGSEGV), ("*x = AT(float4, x + 1).y;", signal.SIGILL)],
    ids=["out of bounds", "misaligned"],
)
def test_a_bad_access_is_fatal(backend, body, fault):
    assert launch_in_a_child(backend, body).returncode == -fault


def test_limits_are_enforced(gpu):
    with pytest.raises(DeviceError, match="grid is empty or too large"):
        launch(gpu(), "", blocks=2**31)
    with pytest.raises(DeviceError, match="too much shared memory"):
        launch(gpu(), "SHARED volatile float kept[12289]; *x = kept[thread_index()];")


def test_a_stream_is_lazy_and_its_copies_are_checked(gpu):
    stream, memory = (device := gpu()).runtime.stream, device.runtime.memory
    with closing(device.allocate(4, "state")) as buffer, stream.active("test"):

        def upload(size):
            where = buffer.address(), memory._address
            runtime.memcpyAsync(*where, size, runtime.memcpyHostToDevice, stream.handle)

        memory._pinned[:4] = 1
        upload(4)
        memory._pinned[:4] = 2
        assert buffer.read(0, 4).tolist() == [2] * 4
        with pytest.raises(runtime.CUDARuntimeError, match="out of bounds"):
            upload(5)


@pytest.mark.skipif(runtime.is_hip, reason="HIP programs are never captured")
def test_a_wait_spoils_a_capture(gpu):
    stream = gpu().runtime.stream
    with stream.active("test"):
        runtime.streamBeginCapture(stream.handle)
        with pytest.raises(DeviceError, match="illegal during a capture"):
            stream.finish()
        with pytest.raises(runtime.CUDARuntimeError, match="invalidated"):
            runtime.streamEndCapture(stream.handle)


if __name__ == "__main__":
    report_loss(*sys.argv[1:])
