"""Compiles kernels with NVRTC or hiprtc, and keeps them on disk. It needs no GPU.

CuPy's `RawModule` is no use here: it flushes subnormals, and needs CUDA's headers or `hipcc`.
"""

import functools
from dataclasses import dataclass

from cupy.cuda import nvrtc, runtime

from opdock import DeviceError
from opdock.backend import DiskCache
from opdock_simt.source import Kernel

DIALECT, _NAME = ("hip", "hiprtc") if runtime.is_hip else ("cuda", "NVRTC")

_DISK = DiskCache("kernels")


@dataclass(frozen=True)
class Target:
    architecture: str
    """The GPU's architecture, such as `sm_90`, or `gfx90a:xnack-`."""
    warp: int


@functools.cache
def version() -> str:
    return "{} {}.{}".format(_NAME, *nvrtc.getVersion())


def problem(target: Target) -> str | None:
    """Why nothing can be compiled for `target`, if that is known beforehand."""
    try:
        found = version()
    except (RuntimeError, OSError) as error:
        return f"{_NAME} does not load: {str(error).strip().splitlines()[0]}"
    if not runtime.is_hip and not _known_up_to(target):
        return (
            f"{found} cannot compile for {target.architecture}: "
            "a GPU older than sm_75 needs CUDA 12, as in opdock-cuda[cuda12]"
        )
    return None


def image(kernel: Kernel, target: Target) -> bytes:
    """The code to load. A cache that is damaged or cannot be written only costs time."""
    key = repr((version(), _options(target), kernel.source(DIALECT, target.warp)))
    if (code := _DISK.load(key)) is None:
        code, _ = build(kernel, target)
        _DISK.store(key, code)
    return code


def build(kernel: Kernel, target: Target, *extra: str) -> tuple[bytes, str]:
    """Compile without the cache, and give the code and the compiler's log."""
    options = _options(target)
    source = kernel.source(DIALECT, target.warp)
    program = nvrtc.createProgram(source, f"{kernel.name}.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*options, *extra])
        # Under HIP, `getPTX` gives the code object. Both calls drop a last byte, taken for a NUL.
        fetch = nvrtc.getCUBIN if "=sm_" in options[0] else nvrtc.getPTX
        return fetch(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise DeviceError(
            f"{version()} cannot compile `{kernel}` for {target.architecture}: {error}\n"
            f"{nvrtc.getProgramLog(program)}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def _options(target: Target) -> tuple[str, ...]:
    if runtime.is_hip:
        return f"--offload-arch={target.architecture}", "-std=c++17", "-O3"
    newest = f"sm_{max(_known_up_to(target))}"
    # For a GPU that NVRTC does not know, the driver finishes the job from PTX.
    named = newest if newest == target.architecture else newest.replace("sm_", "compute_")
    # A kernel uses only some of the functions in its headers, of which NVRTC would warn.
    return f"--gpu-architecture={named}", "--std=c++17", "--diag-suppress=177"


def _known_up_to(target: Target) -> list[int]:
    capability = int(target.architecture.removeprefix("sm_"))
    return [known for known in nvrtc.getSupportedArchs() if known <= capability]
