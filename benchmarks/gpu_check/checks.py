"""The stages that ask whether the device is right."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NoReturn

from opdock import DeviceError, installed
from opdock.backend import host_cpus

from .settings import Row, Settings

_MOST_JOBS = 8
_JOB_BYTES = 2 << 30
_CASE_SECONDS = 60
"""A case may have kernels to compile, on cores that are all busy."""


def conformance(settings: Settings) -> NoReturn:
    """The layers that can share a GPU. The host's judging is what takes their time."""
    room = installed().resolve(settings.device).free_memory // _JOB_BYTES
    jobs = max(1, min(host_cpus() // 2, room, _MOST_JOBS))
    _conform(settings, "conformance", jobs, "ops", "graphs", "models")


def protocol(settings: Settings) -> NoReturn:
    """The layers that fill the GPU's memory or watch it for leaks, and so need it alone."""
    _conform(settings, "protocol", 1, "protocol", "limits", "claims")


def _conform(settings: Settings, name: str, jobs: int, *layers: str) -> NoReturn:
    """The suite takes this process's place, since it reports what it has when it is stopped."""
    options = {
        "profile": "quick",
        "jobs": jobs,
        "timeout": _CASE_SECONDS,
        "json": settings.beside_report(f"-{name}.json"),
        "cases": settings.beside_report("-cases"),
    }
    flags = *(f"--{x}={value}" for x, value in options.items()), *(f"--layer={x}" for x in layers)
    os.execv(sys.executable, [sys.executable, "-um", "opdock", "conform", settings.device, *flags])


def compile_kernels(settings: Settings) -> Iterator[Row]:
    """Fills the cache of CUDA's or HIP's kernels. Other drivers compile when a kernel is used."""
    backend, _, index = settings.device.partition(":")
    if backend not in ("cuda", "hip"):
        return
    from opdock_simt import planning
    from opdock_simt.on_cupy import compiler, hardware
    from opdock_simt.source import Kernel

    def problem(kernel: Kernel) -> str | None:
        try:
            compiler.image(kernel, gpu.target)
        except DeviceError as error:
            return str(error)
        return None

    gpu = hardware.describe(int(index))
    kernels = list(filter(gpu.limits.can_run, planning.KERNELS))
    with ThreadPoolExecutor(host_cpus()) as pool:  # The compilers release the GIL.
        yield from ({"error": x, "ok": False} for x in pool.map(problem, kernels) if x)
    yield {"kernels": len(kernels), "compiler": compiler.version(), "threads": host_cpus()}


def fast_paths(settings: Settings) -> Iterator[Row]:
    if not find_spec("opdock_simt"):  # Only its backends have any.
        return
    from opdock_simt.device import SimtDevice

    with installed().open(settings.device, vet=False) as device:
        verdicts = device.runtime.self_check() if isinstance(device, SimtDevice) else {}
    for path, verdict in verdicts.items():
        yield {"path": path, "verdict": verdict, "ok": verdict.startswith(("ok", "absent"))}
