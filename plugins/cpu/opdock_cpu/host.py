"""The number of threads that `cpu` takes by default."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

from opdock.backend import host_cpus

_PROCESSORS = Path("/sys/devices/system/cpu")


def cores() -> int:
    """The physical cores that this process may use, within the container's share of their time."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "linux":
        return physical
    allowed = os.sched_getaffinity(0)
    limits = [physical, host_cpus()]
    with contextlib.suppress(OSError):
        siblings = (_PROCESSORS / f"cpu{n}/topology/thread_siblings_list" for n in allowed)
        limits.append(len({path.read_text() for path in siblings}))
    return min(limits)
