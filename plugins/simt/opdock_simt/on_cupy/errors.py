"""CuPy's exceptions, as opdock's."""

from collections.abc import Iterator
from contextlib import contextmanager

from cupy.cuda import driver, runtime

from opdock import DeviceError, DeviceLostError, OutOfMemoryError

# CUDA's runtime, its driver and HIP number these alike.
OUT_OF_MEMORY, NOT_READY, PEER_ALREADY_ENABLED = 2, 600, 704
_STICKY = frozenset({214, 220, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})
"""The errors, such as an illegal address, after which the process cannot use the GPU again."""


@contextmanager
def typed(doing: str) -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        kind: type[DeviceError] = DeviceError
        if error.status == OUT_OF_MEMORY:
            kind = OutOfMemoryError
        elif error.status in _STICKY:
            kind = DeviceLostError
        raise kind(f"{doing}: {error}") from error
    except RuntimeError as error:  # The libraries' own errors, and CuPy's refusals.
        raise DeviceError(f"{doing}: {type(error).__name__}: {error}") from error
