"""pyopencl's errors as opdock's."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from opdock import DeviceError, OutOfMemoryError

_FULL = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@contextmanager
def translated(action: str, kind: type[DeviceError] = DeviceError) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        full = getattr(error, "code", None) in _FULL
        raise (OutOfMemoryError if full else kind)(f"OpenCL cannot {action}: {error}") from None
