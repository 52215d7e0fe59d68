"""The `vulkan` package, with opdock's errors in place of its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeAlias

from opdock import DeviceError, DeviceLostError, OutOfMemoryError, UnavailableError

__all__ = ["Handle", "chain", "checked", "doing", "driver_advice", "ffi", "vk"]

_ADVICE = {
    "darwin": "run `brew install molten-vk vulkan-loader`, and set DYLD_FALLBACK_LIBRARY_PATH to "
    "Homebrew's lib folder",
    "win32": "install the current driver from your GPU's maker",
}.get(
    sys.platform,
    "install the loader and your GPU's driver: on Debian or Ubuntu, libvulkan1 with "
    "mesa-vulkan-drivers (AMD, Intel) or with NVIDIA's driver",
)

try:
    import vulkan as vk
except OSError:
    raise UnavailableError(f"there is no Vulkan loader; {_ADVICE}") from None

ffi = vk.ffi

Handle: TypeAlias = Any
"""A Vulkan object or structure, as cffi has it."""

_OUT_OF_MEMORY = (
    vk.VkErrorOutOfDeviceMemory,
    vk.VkErrorOutOfHostMemory,
    vk.VkErrorMemoryMapFailed,
    vk.VkErrorTooManyObjects,
)


def driver_advice() -> str:
    for variable in "VK_DRIVER_FILES", "VK_ICD_FILENAMES":
        if files := os.environ.get(variable):
            return f"{variable} confines the loader to {files!r}; unset it, or {_ADVICE}"
    return _ADVICE


@contextmanager
def doing(what: str) -> Iterator[None]:
    try:
        yield
    except (vk.VkError, vk.VkException, KeyError) as error:
        # The package raises a KeyError for a result that is newer than it is.
        if isinstance(error, KeyError) and not isinstance(error.args[0], int):
            raise
        raise _translated(error, what) from None


def checked(result: int, what: str) -> None:
    """Raise for a failed result. A run's calls go straight to `vk.lib`, which is much faster."""
    if result != vk.VK_SUCCESS:
        raise _translated(vk.exception_codes.get(result, lambda: KeyError(result))(), what)


def chain(*structures: Handle) -> Handle:
    """Links structures by `pNext`, and gives the first. The caller keeps them all alive."""
    for structure, following in pairwise(structures):
        structure.pNext = ffi.addressof(following)
    return structures[0]


def _translated(error: Exception, what: str) -> DeviceError:
    result = f"VkResult {error}" if isinstance(error, KeyError) else type(error).__name__
    if isinstance(error, vk.VkErrorDeviceLost):
        return DeviceLostError(f"the Vulkan device was lost while {what}")
    if isinstance(error, _OUT_OF_MEMORY):
        return OutOfMemoryError(f"Vulkan ran out of memory while {what} ({result})")
    return DeviceError(f"Vulkan failed while {what} ({result})")
