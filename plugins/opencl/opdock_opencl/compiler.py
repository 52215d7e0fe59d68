"""Builds each kernel once in a process, with the fast paths that have passed their checks.

The driver or pyopencl caches the result on disk.
"""

import functools
import threading
import warnings
from collections.abc import Collection

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from opdock import DeviceError, DeviceLostError, OutOfMemoryError
from opdock_opencl import fast_paths
from opdock_opencl.errors import translated
from opdock_opencl.fast_paths import PROBE, FastPath
from opdock_simt.runtime import StepDownWarning
from opdock_simt.source import THREADS, Kernel

_NO_VERDICT = DeviceLostError, OutOfMemoryError
"""The errors that say nothing about a fast path, and so are passed on to the caller."""


class Compiler:
    def __init__(self, device: cl.Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._programs: dict[Kernel, cl.Program] = {}
        self._verdicts: dict[FastPath, str] = {}
        with translated(f"open {device.name}"):
            self.context = cl.Context([device])
            self.warp, self._offered = fast_paths.warp_of(device), fast_paths.offered(device)

    def instance(self, kernel: Kernel) -> cl.Kernel:
        """A new kernel object, whose arguments are its own."""
        with self._lock, translated(f"build the kernel {kernel}"):
            if kernel not in self._programs:
                self._programs[kernel] = self._fastest(kernel)
            return cl.Kernel(self._programs[kernel], kernel.name)

    def verdicts(self) -> dict[str, str]:
        """`ok` or `stepped down: why`, for each fast path that the driver offers."""
        with self._lock:
            self._trusted()
            return {path.value: verdict for path, verdict in self._verdicts.items()}

    def _trusted(self) -> list[FastPath]:
        for path in self._offered:
            if path not in self._verdicts:
                self._check(path)
        return [path for path in self._offered if self._verdicts[path] == "ok"]

    def _check(self, path: FastPath) -> None:
        try:
            results = fast_paths.probed(self.context, self._build(PROBE, [path]))
            if wrong := np.count_nonzero(results != self._plain_results):
                raise DeviceError(f"{wrong} of {results.size} results differ from the plain path's")
            self._verdicts[path] = "ok"
        except _NO_VERDICT:
            raise
        except DeviceError as error:
            self._step_down(path, error)

    @functools.cached_property
    def _plain_results(self) -> NDArray[np.int32]:
        return fast_paths.probed(self.context, self._build(PROBE, []))

    def _fastest(self, kernel: Kernel) -> cl.Program:
        """Build with as many fast paths as the driver takes, maybe fewer than in the probe."""
        paths, refusals = self._trusted(), []
        while True:
            try:
                program = self._build(kernel, paths)
                break
            except _NO_VERDICT:
                raise
            except DeviceError as error:
                if not paths:
                    raise  # The kernel itself is refused, so no path is to blame.
                refusals.append((paths.pop(), error))
        for path, refusal in refusals:
            self._step_down(path, refusal)
        return program

    def _step_down(self, path: FastPath, error: DeviceError) -> None:
        self._verdicts[path] = f"stepped down: {error}"
        message = f"the kernels on {self._device.name.strip()} do without {path.value}: {error}"
        warnings.warn(message, StepDownWarning, stacklevel=2)

    def _build(self, kernel: Kernel, paths: Collection[FastPath]) -> cl.Program:
        options = [f"-D{path.name}={path in paths:d}" for path in FastPath]
        if self._device.version.startswith("OpenCL 3."):
            options.append("-cl-std=CL3.0")
        elif FastPath.SUBGROUPS in paths:
            options.append("-cl-std=CL2.0")
        with translated(f"build the kernel {kernel}"), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers log every success.
            program = cl.Program(self.context, kernel.source("opencl", self.warp))
            program.build(options)
            if FastPath.SUBGROUPS in paths and not fast_paths.chooses_subgroup_size(self._device):
                self._demand_warps(cl.Kernel(program, kernel.name))
        return program

    def _demand_warps(self, kernel: cl.Kernel) -> None:
        try:
            query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
            size = kernel.get_sub_group_info(self._device, query, (THREADS,))
        except AttributeError:
            raise DeviceError("this pyopencl was built for an OpenCL before 2.1") from None
        if size != self.warp:
            raise DeviceError(f"a subgroup has {size} threads, and a warp {self.warp}")
