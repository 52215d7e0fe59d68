"""What the driver says of each GPU."""

import ctypes
import functools
import re
import sys
import zlib
from dataclasses import dataclass

import cupy
from cupy.cuda import runtime

from opdock import DeviceError, DeviceLostError, UnavailableError
from opdock.backend import DeviceInfo, host_memory
from opdock_simt.on_cupy import compiler
from opdock_simt.on_cupy.errors import typed
from opdock_simt.runtime import ALIGNMENT, Limits, MatrixUnit
from opdock_simt.source import MOST_THREADS

_HIP_THREADS = 2**32 - 1
"""In one grid: a dispatch counts threads in 32 bits, not blocks."""
_UUID_BYTES, _NVML_VERSION_BYTES = 16, 80
_MATRIX_UNITS: dict[tuple[str, int], MatrixUnit] = {
    ("sm_75", 32): "turing",
    (r"sm_([89]\d|\d{3})", 32): "ampere",
    (r"gfx11[05]\d", 32): "rdna3",
    (r"gfx120\d", 32): "rdna4",
    ("gfx90a", 64): "cdna2",
    ("gfx942|gfx950", 64): "cdna3",
}
"""By a pattern of the architecture, and the warp's width."""


@dataclass(frozen=True)
class Hardware:
    index: int
    description: str
    hardware_id: str
    target: compiler.Target
    integrated: bool
    total_memory: int
    limits: Limits

    @property
    def name(self) -> str:
        return f"{compiler.DIALECT}:{self.index}"

    def info(self) -> DeviceInfo:
        return DeviceInfo(
            name=self.name,
            description=self.description,
            driver=_software(),
            features=_driver_build(),
            hardware_id=self.hardware_id,
            kind="integrated" if self.integrated else "gpu",
            priority=20,
            total_memory=self.total_memory,
            free_memory=min(self._free_memory(), self.total_memory),
            shares_host_memory=self.integrated,
            max_buffer=self.total_memory,
            alignment=ALIGNMENT,
            deterministic=True,
            fixed_pools=not self.integrated,
            attention_follows_spans=True,
            fast_top_k=True,
        )

    def _free_memory(self) -> int:
        try:
            with typed(f"cannot query {self.name}"):
                runtime.setDevice(self.index)
                free: int = runtime.memGetInfo()[0]
        except DeviceLostError:
            raise
        except DeviceError:
            return 0  # It is full, or is another process's alone. The others are still listed.
        if self.integrated and not runtime.is_hip:
            # CUDA counts the system's file cache as used, which reading a model fills.
            return max(free, host_memory()[1])
        return free


def listing() -> list[DeviceInfo]:
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise UnavailableError(f"the driver offers no GPU to this CuPy ({error})") from None
    found = [describe(index) for index in range(count)]
    problems = [compiler.problem(hardware.target) for hardware in found]
    if found and all(problems):
        raise UnavailableError(problems[0])
    return [hardware.info() for hardware in found]


@functools.cache
def describe(index: int) -> Hardware:
    with typed(f"cannot query GPU {index}"):
        properties = runtime.getDeviceProperties(index)
    blocks = properties["maxGridSize"][0]
    if runtime.is_hip:
        architecture = properties["gcnArchName"].decode()
        blocks = min(blocks, _HIP_THREADS // MOST_THREADS)
    else:
        architecture = "sm_{major}{minor}".format(**properties)
    warp = properties["warpSize"]
    # CuPy reads the 16 bytes of the UUID as a C string, and has none for HIP.
    address = [properties[key] for key in ("pciDomainID", "pciBusID", "pciDeviceID")]
    identity = properties.get("uuid", b"")[:_UUID_BYTES] + repr(address).encode()
    return Hardware(
        index,
        f"{properties['name'].decode(errors='replace')} ({architecture})",
        f"{zlib.crc32(identity):08x}",
        compiler.Target(architecture, warp),
        bool(properties["integrated"] and properties["canMapHostMemory"]),
        properties["totalGlobalMem"],
        Limits(
            warp=warp,
            max_blocks=blocks,
            processors=properties["multiProcessorCount"],
            matrix_unit=_matrix_unit(architecture, warp),
        ),
    )


def _matrix_unit(architecture: str, warp: int) -> MatrixUnit | None:
    for (pattern, width), unit in _MATRIX_UNITS.items():
        if width == warp and re.fullmatch(pattern, architecture.partition(":")[0]):
            return unit
    return None


@functools.cache
def _software() -> str:
    version = runtime.driverGetVersion()
    if runtime.is_hip:
        api = f"HIP {version // 10**7}.{version // 10**5 % 100}"
    else:
        api = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return f"{api}, {compiler.version()}, CuPy {cupy.__version__}"


@functools.cache
def _driver_build() -> str:
    """NVML tells NVIDIA's build. CUDA gives only its API's version, which many builds share."""
    if runtime.is_hip:
        return f"driver build {runtime.driverGetVersion() % 10**5}"
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return ""
    except (OSError, AttributeError):
        return ""
    version = ctypes.create_string_buffer(_NVML_VERSION_BYTES)
    failed = nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return "" if failed else f"driver build {version.value.decode(errors='replace')}"
