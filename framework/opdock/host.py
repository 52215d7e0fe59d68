"""The memory of the machine that this process runs on."""

from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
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
