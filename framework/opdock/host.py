"""The memory and the processors of the machine that this process runs on."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of cgroups: its folder, the files of limit and use, and the reclaimable entry.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def host_memory() -> tuple[int, int]:
    """Total and available bytes, within the container's limit if there is one."""
    import psutil  # Many commands never need it.

    system = psutil.virtual_memory()
    total, free = system.total, system.available
    for folder, limit_file, use_file, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):
            root = _CGROUPS / folder
            limit = int((root / limit_file).read_text())
            if limit < total:
                stats = dict(map(str.split, (root / "memory.stat").read_text().splitlines()))
                used = int((root / use_file).read_text()) - int(stats[reclaimable])
                total, free = limit, max(0, min(free, limit - used))
    return total, free


def host_cpus() -> int:
    """Since 1.1. How many logical CPUs this process may use, within its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    """The CPU quotas, in cores, of this process's cgroup (v1 or v2) and of those above it."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        old = [_CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in [_CGROUPS / group / "cpu.max"], old:
            with suppress(OSError, ValueError):  # No quota reads as "max" or -1.
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield max(1, round(quota / period))
