"""The OpenCL devices that can run the kernels, and what all handles on one of them share."""

import functools
import os
import re
import threading
from contextlib import suppress
from typing import Literal

import pyopencl as cl

from opdock import OutOfMemoryError, UnavailableError, format_bytes
from opdock.backend import DeviceInfo, host_memory
from opdock_opencl import fast_paths
from opdock_opencl.compiler import Compiler
from opdock_simt.runtime import ALIGNMENT, ARGUMENT_BYTES, SHARED_BYTES
from opdock_simt.source import THREADS

_INSTALL = (
    "install your GPU's OpenCL driver (NVIDIA's driver, ROCm, intel-opencl-icd or "
    "mesa-opencl-icd), or PoCL (pocl-opencl-icd) to try it on the CPU"
)


class Adapter:
    """One device. It counts what the process has taken, as OpenCL cannot say what is free."""

    def __init__(self, index: int, device: cl.Device) -> None:
        self.name, self.device = f"opencl:{index}", device
        self._taken, self._lock = 0, threading.RLock()

    @functools.cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.device)

    @functools.cached_property
    def _features(self) -> str:
        paths = [path.value for path in fast_paths.offered(self.device)]
        return ", ".join([*paths, *os.environ.get("PYOPENCL_BUILD_OPTIONS", "").split()])

    def info(self) -> DeviceInfo:
        device, kind = self.device, _kind(self.device)
        free = device.global_mem_size - self._taken
        return DeviceInfo(
            name=self.name,
            description=device.name.strip(),
            driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
            features=self._features,
            hardware_id=_pci_address(device),
            kind=kind,
            total_memory=device.global_mem_size,
            free_memory=free if kind == "gpu" else min(free, host_memory()[1]),
            shares_host_memory=kind != "gpu",
            max_buffer=device.max_mem_alloc_size,
            alignment=ALIGNMENT,
            deterministic=True,
            fixed_pools=kind == "gpu",
            attention_follows_spans=True,
            fast_top_k=True,
        )

    def take(self, size: int) -> None:
        with self._lock:
            free, largest = (
                self.device.global_mem_size - self._taken,
                self.device.max_mem_alloc_size,
            )
            if size > min(free, largest):
                raise OutOfMemoryError(
                    f"cannot allocate {format_bytes(size)} on {self.name}, which has "
                    f"{format_bytes(free)} free and a largest buffer of {format_bytes(largest)}"
                )
            self._taken += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self._taken -= size


@functools.cache
def found() -> list[Adapter]:
    """Real GPUs come first, so that a bare `opencl` is one."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    devices = [device for platform in platforms for device in _devices(platform)]
    if not devices:
        what = "no OpenCL driver has a device" if platforms else "no OpenCL driver is installed"
        raise UnavailableError(f"{what}: {_INSTALL}")
    usable = [device for device in devices if not _lack(device)]
    if not usable:
        raise UnavailableError("; ".join(f"{x.name.strip()} lacks {_lack(x)}" for x in devices))
    usable.sort(key=lambda device: ("gpu", "integrated", "software").index(_kind(device)))
    return [Adapter(index, device) for index, device in enumerate(usable)]


def _devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        return list(platform.get_devices())
    except cl.Error:  # One broken driver must not hide the others.
        return []


def _kind(device: cl.Device) -> Literal["gpu", "integrated", "software"]:
    if device.type & cl.device_type.CPU:  # A simulator claims every type.
        return "software"
    return "integrated" if device.host_unified_memory else "gpu"


def _pci_address(device: cl.Device) -> str:
    """PyOpenCL can ask only NVIDIA's and AMD's drivers, each through its own extension."""
    with suppress(cl.Error):
        if "cl_nv_device_attribute_query" in device.extensions:
            return f"{device.pci_bus_id_nv:02x}:{device.pci_slot_id_nv:02x}"
        if "cl_amd_device_attribute_query" in device.extensions:
            place = device.topology_amd
            return f"{place.bus & 0xFF:02x}:{place.device & 0xFF:02x}.{place.function}"
    return ""


def _lack(device: cl.Device) -> str | None:
    version = tuple(map(int, re.findall(r"\d+", device.version)[:2]))
    needs = {
        "OpenCL 1.2": version >= (1, 2),
        "a compiler": device.available and device.compiler_available,
        "64-bit integers": device.profile == "FULL_PROFILE"
        or "cles_khr_int64" in device.extensions,
        "little-endian memory": device.endian_little,
        f"work-groups of {THREADS}": device.max_work_group_size >= THREADS,
        f"{format_bytes(SHARED_BYTES)} of local memory": device.local_mem_size >= SHARED_BYTES,
        f"{ARGUMENT_BYTES} bytes of arguments": device.max_parameter_size >= ARGUMENT_BYTES,
    }
    return next((need for need, met in needs.items() if not met), None)
