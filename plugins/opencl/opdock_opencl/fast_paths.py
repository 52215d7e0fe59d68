"""What a driver may offer beyond OpenCL 1.2, and the sample on which each offer is tried."""

from enum import Enum

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from opdock_opencl.errors import translated
from opdock_simt.source import THREADS, Kernel

PROBE = Kernel("probe")

_FIRST_DP4A = (6, 1)
"""NVIDIA's first compute capability with the `dp4a` instruction."""
_PROBE_THREADS = 8 * THREADS


class FastPath(Enum):
    """An optional feature of a driver. Each name is a macro of `preludes/opencl.h`."""

    SUBGROUPS = "subgroups"
    INTEGER_DOT = "the integer dot product"
    NVIDIA_DP4A = "inline dp4a"


def warp_of(device: cl.Device) -> int:
    return 64 if _is_amd_gpu(device) and device.wavefront_width_amd == 64 else 32


def chooses_subgroup_size(device: cl.Device) -> bool:
    return _has(device, "cl_intel_required_subgroup_size")


def offered(device: cl.Device) -> list[FastPath]:
    # A subgroup serves as a warp only where its size can be chosen, or is the wavefront's.
    sized = chooses_subgroup_size(device) or _is_amd_gpu(device)
    has = {
        FastPath.SUBGROUPS: _has(device, "cl_khr_subgroups") and sized,
        FastPath.INTEGER_DOT: _has(device, "cl_khr_integer_dot_product"),
        FastPath.NVIDIA_DP4A: _has(device, "cl_nv_device_attribute_query")
        and (device.compute_capability_major_nv, device.compute_capability_minor_nv) >= _FIRST_DP4A,
    }
    return [path for path in FastPath if has[path]]


def probed(context: cl.Context, program: cl.Program) -> NDArray[np.int32]:
    """What a build of `PROBE` makes of a fixed sample, on a queue and buffers of its own."""
    words = np.random.default_rng(0).integers(1 << 32, size=3 * _PROBE_THREADS, dtype=np.uint32)
    results = np.zeros(words.size, np.int32)
    with translated("run a check"):
        queue, flags = cl.CommandQueue(context), cl.mem_flags.COPY_HOST_PTR
        given, out = (cl.Buffer(context, flags, hostbuf=x) for x in (words, results))
        kernel = cl.Kernel(program, PROBE.name)
        kernel.set_arg(0, given)
        kernel.set_arg(1, out)
        cl.enqueue_nd_range_kernel(queue, kernel, (_PROBE_THREADS,), (THREADS,))
    with translated("finish a check", waits=True):
        cl.enqueue_copy(queue, results, out)
    return results


def _has(device: cl.Device, extension: str) -> bool:
    return extension in device.extensions.split()


def _is_amd_gpu(device: cl.Device) -> bool:
    return _has(device, "cl_amd_device_attribute_query") and device.type == cl.device_type.GPU
