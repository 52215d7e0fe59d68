"""Compiles in other processes, since two drivers' builds of LLVM cannot share one."""

import multiprocessing
from collections.abc import Mapping
from concurrent.futures import Future, ProcessPoolExecutor

from opdock.backend import host_cpus

from . import radv, rtc
from .gpus import Gpu
from .ledger import Pipeline, RtcProgram
from .resources import Compiled


def compile_all(
    kernels: Mapping[str, RtcProgram | Pipeline], gpu: Gpu
) -> dict[str, Future[Compiled]]:
    """Each kernel's finished job."""
    with ProcessPoolExecutor(host_cpus(), multiprocessing.get_context("spawn")) as pool:
        return {name: pool.submit(_compiled, kernel, gpu) for name, kernel in kernels.items()}


def _compiled(kernel: RtcProgram | Pipeline, gpu: Gpu) -> Compiled:
    return radv.compiled(kernel, gpu) if isinstance(kernel, Pipeline) else rtc.compiled(kernel, gpu)
