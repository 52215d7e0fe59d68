"""pyopencl's errors as opdock's."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from opdock import DeviceError, DeviceLostError, OutOfMemoryError

_FULL = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_FAULTS = (
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.INVALID_COMMAND_QUEUE,
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
)
"""The statuses by which a wait reports that a kernel died. The context is then unusable."""


@contextmanager
def translated(
    action: str, kind: type[DeviceError] = DeviceError, *, waits: bool = False
) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        code = getattr(error, "code", None)
        if code in _FULL:
            kind = OutOfMemoryError
        elif waits and code in _FAULTS:
            kind = DeviceLostError
        raise kind(f"OpenCL cannot {action}: {error}") from None
