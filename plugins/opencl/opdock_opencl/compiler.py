"""Builds each kernel once in a process. The driver or pyopencl caches the result on disk."""

import threading
import warnings

import pyopencl as cl

from opdock_opencl.errors import translated
from opdock_simt.source import THREADS, Kernel

_FIRST_DP4A = (6, 1)
"""NVIDIA's first compute capability with that instruction."""
_SUBGROUP_SIZE = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE


class Compiler:
    def __init__(self, device: cl.Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._programs: dict[Kernel, cl.Program] = {}
        with translated(f"open {device.name}"):
            self.context = cl.Context([device])
        extensions = device.extensions.split()
        amd = "cl_amd_device_attribute_query" in extensions and device.type == cl.device_type.GPU
        self.warp = 64 if amd and device.wavefront_width_amd == 64 else 32
        # A subgroup serves as a warp only where its size can be chosen, or is the wavefront's.
        self._chosen = "cl_intel_required_subgroup_size" in extensions
        self.subgroups = "cl_khr_subgroups" in extensions and (self._chosen or amd)
        self._dp4a = (
            "cl_nv_device_attribute_query" in extensions
            and (
                device.compute_capability_major_nv,
                device.compute_capability_minor_nv,
            )
            >= _FIRST_DP4A
        )

    def instance(self, kernel: Kernel) -> cl.Kernel:
        """A new one, whose arguments are its own."""
        with self._lock, translated(f"build the kernel {kernel}"):
            if kernel not in self._programs:
                self._programs[kernel] = self._with_subgroups(kernel) or self._build(kernel, False)
            return cl.Kernel(self._programs[kernel], kernel.name)

    def _with_subgroups(self, kernel: Kernel) -> cl.Program | None:
        """Unless the driver refuses them, or makes them another size than the warp's."""
        if not self.subgroups:
            return None
        try:
            program = self._build(kernel, True)
            self.subgroups = self._chosen or self.warp == cl.Kernel(
                program, kernel.name
            ).get_sub_group_info(self._device, _SUBGROUP_SIZE, (THREADS,))
        except cl.Error:
            self.subgroups = False
        return program if self.subgroups else None

    def _build(self, kernel: Kernel, subgroups: bool) -> cl.Program:
        options = [f"-DSUBGROUPS={subgroups:d}", f"-DNVIDIA_DP4A={self._dp4a:d}"]
        if self._device.version.startswith("OpenCL 3."):
            options.append("-cl-std=CL3.0")
        elif subgroups:
            options.append("-cl-std=CL2.0")
        program = cl.Program(self.context, kernel.source("opencl", self.warp))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers log every success.
            program.build(options)
        return program
