"""A running instance of one of ggml's backends, with its threads, and the programs that it runs."""

import ctypes
import functools
from contextlib import ExitStack

from opdock import DeviceError, DeviceLostError
from opdock.backend import Fence, Finished, Program, host_cpus
from opdock_ggml.adapters import Adapter
from opdock_ggml.library import Context, text
from opdock_ggml.prototypes import SUCCESS

_MOST_THREADS = 512
"""ggml's own limit."""
_THREADPOOL_PARAMS_BYTES = 1 << 14
"""Ample room for a struct of about 530 bytes, which only ggml reads and writes."""


class Runner:
    def __init__(self, adapter: Adapter, threads: int | None) -> None:
        self._adapter, self._library = adapter, adapter.library
        self._threads = min(threads or _physical_cores(), _MOST_THREADS)
        self._resources, self._backend = ExitStack(), 0
        self._start()

    def run(self, graph: int) -> None:
        if not self._backend:
            raise DeviceLostError(f"{self._adapter.name} is closed")
        # ggml reuses descriptor sets, whose spare entries still name buffers that are gone. Vulkan
        # allows that, but lavapipe 22 crashes on it. A new instance has new sets.
        if self._adapter.is_lavapipe and self._adapter.freed_buffers != self._freed_at_start:
            self.close()
            self._start()
        status = self._library.ggml_backend_graph_compute(self._backend, graph)
        if status != SUCCESS:
            raise DeviceError(text(self._library.ggml_status_to_string(status)))

    def close(self) -> None:
        self._backend = 0
        self._resources.close()

    def _start(self) -> None:
        library, adapter = self._library, self._adapter
        self._backend = library.ggml_backend_dev_init(adapter.handle, None)
        if not self._backend:
            raise DeviceError(f"ggml could not start its {adapter.backend} backend")
        self._freed_at_start = adapter.freed_buffers
        procedure = functools.partial(library.procedure, adapter.registry)
        if set_threads := procedure("ggml_backend_set_n_threads"):
            set_threads(self._backend, self._threads)
        # Without a pool, the CPU backend would start new threads for each run.
        if set_pool := procedure("ggml_backend_cpu_set_threadpool"):
            parameters = ctypes.create_string_buffer(_THREADPOOL_PARAMS_BYTES)
            library.ggml_threadpool_params_init(parameters, self._threads)
            pool = procedure("ggml_threadpool_new")(parameters)
            self._resources.callback(procedure("ggml_threadpool_free"), pool)
            set_pool(self._backend, pool)
        self._resources.callback(library.ggml_backend_free, self._backend)


class GraphProgram(Program):
    """One ggml graph, and the context that holds its tensors."""

    def __init__(self, runner: Runner, context: Context, graph: int) -> None:
        self._runner, self._context, self._graph = runner, context, graph

    def run(self) -> Fence:
        self._runner.run(self._graph)
        return Finished()

    def close(self) -> None:
        self._context.close()


def _physical_cores() -> int:
    import psutil

    return min(psutil.cpu_count(logical=False) or host_cpus(), host_cpus())
