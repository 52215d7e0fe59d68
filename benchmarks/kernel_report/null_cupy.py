"""CuPy's bindings of a GPU that runs nothing, under the real host code of `cuda` and `hip`.

Its memory always reads as zeros, and every fast path is taken to pass its check.
"""

import ctypes
import importlib
import itertools
import mmap
import sys
from collections import Counter
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from opdock.backend import Device, Options

from .gpus import Gpu
from .ledger import Ledger, RtcProgram

_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3
_ADDRESS_STEP = 1 << 40


def open_device(gpu: Gpu, ledger: Ledger) -> Device:
    """The plugin's own device. The process can use no other CuPy afterwards."""
    driver, cupy, cuda = _Driver(gpu, ledger), ModuleType("cupy"), ModuleType("cupy.cuda")
    vars(cuda).update(driver.bindings())
    vars(cupy).update(cuda=cuda, __version__="null")
    sys.modules.update({"cupy": cupy, "cupy.cuda": cuda})
    from opdock_simt.on_cupy import backend, compiler, probation

    def image(kernel: Any, target: Any) -> str:
        code, _ = compiler.build(kernel, target)
        ledger.kernels[str(kernel)] = driver.programs[int(code.rstrip(b"\0"))]
        return str(kernel)

    def step_down(path: probation.Probation, error: Exception) -> str:
        if not isinstance(error, ArithmeticError):  # Only wrong results are to be expected.
            raise error
        path._verdict = "ok"
        return path._verdict

    mock.patch.object(probation.Probation, "step_down", step_down).start()
    mock.patch.object(compiler, "image", image).start()
    mock.patch.object(backend.CupyBackend, "load").start()
    (plugin,) = importlib.import_module(f"opdock_{gpu.backend}.plugin").opdock_backends()
    device: Device = plugin.open(0, Options())
    return device


def _nothing(*arguments: object, **options: object) -> int:
    return 0


class _Error(RuntimeError):
    pass


class _Event:
    ptr = 1
    synchronize = record = staticmethod(_nothing)

    def __init__(self, **flags: bool) -> None:
        pass


class _Stream(nullcontext[None]):
    ptr = 1
    synchronize = wait_event = staticmethod(_nothing)

    def __init__(self, non_blocking: bool) -> None:
        super().__init__()

    def record(self, event: _Event) -> _Event:
        return event


class _Driver:
    def __init__(self, gpu: Gpu, ledger: Ledger) -> None:
        self._gpu, self._ledger = gpu, ledger
        self.programs: dict[int, RtcProgram] = {}
        self._numbers = itertools.count(1)
        self._sizes: dict[int, int] = {}
        self._pinned: list[mmap.mmap] = []
        self._capture: Counter[str] | None = None

    def bindings(self) -> dict[str, object]:
        """The names in `cupy.cuda`. Any other call is an error, and so cannot go uncounted."""
        idle = "setDevice freeHost eventQuery graphDestroy graphExecDestroy driverGetVersion"
        runtime = SimpleNamespace(
            **dict.fromkeys(idle.split(), _nothing),
            is_hip=self._gpu.backend == "hip",
            CUDARuntimeError=_Error,
            CUDA_R_16F=2,
            CUDA_R_32F=0,
            memcpyHostToDevice=_TO_DEVICE,
            memcpyDeviceToHost=_TO_HOST,
            memcpyDeviceToDevice=_WITHIN_DEVICE,
            streamCaptureModeRelaxed=2,
            getDeviceCount=lambda: 1,
            getDeviceProperties=self._properties,
            memGetInfo=lambda: (self._gpu.memory - sum(self._sizes.values()), self._gpu.memory),
            malloc=self._allocate,
            free=self._sizes.pop,
            hostAlloc=self._pin,
            memcpyAsync=self._copy,
            streamBeginCapture=self._begin_capture,
            streamEndCapture=self._end_capture,
            graphInstantiate=lambda graph: graph,
            graphLaunch=self._launch_graph,
        )
        # A kernel's name stands for its image, its module and its function.
        driver = SimpleNamespace(
            CUDADriverError=_Error,
            moduleLoadData=lambda image: image,
            moduleGetFunction=lambda module, name: module,
            moduleUnload=_nothing,
            launchKernel=self._launch,
        )
        nvrtc = SimpleNamespace(
            NVRTCError=_Error,
            getVersion=lambda: (0, 0),
            getSupportedArchs=lambda: [int(self._gpu.architecture.removeprefix("sm_"))],
            createProgram=lambda source, *_: (next(self._numbers), source),
            compileProgram=self._compile,
            **dict.fromkeys(("getCUBIN", "getPTX"), lambda program: b"%d" % program[0]),
            getProgramLog=lambda program: "",
            destroyProgram=_nothing,
        )
        return {
            "runtime": runtime,
            "driver": driver,
            "nvrtc": nvrtc,
            "cublas": mock.Mock(gemmEx=self._call_library),
            "Stream": _Stream,
            "Event": _Event,
            "get_elapsed_time": lambda start, end: 1.0,
        }

    def _properties(self, index: int) -> dict[str, object]:
        gpu = self._gpu
        capability = gpu.architecture.removeprefix("sm_")
        return {
            **dict.fromkeys(("pciDomainID", "pciBusID", "pciDeviceID", "integrated"), 0),
            "name": gpu.name.encode(),
            "gcnArchName": gpu.architecture.encode(),
            "major": capability[:-1],
            "minor": capability[-1],
            "warpSize": gpu.warp,
            "multiProcessorCount": gpu.processors,
            "totalGlobalMem": gpu.memory,
            "maxGridSize": (2**31 - 1, 65535, 65535),
        }

    def _allocate(self, size: int) -> int:
        address = next(self._numbers) * _ADDRESS_STEP
        self._sizes[address] = size
        return address

    def _pin(self, size: int, flags: int) -> int:
        self._pinned.append(pages := mmap.mmap(-1, size))
        return ctypes.addressof(ctypes.c_char.from_buffer(pages))

    def _copy(self, target: int, source: int, size: int, direction: int, stream: int) -> None:
        if direction == _TO_HOST:
            ctypes.memset(target, 0, size)

    def _compile(self, program: tuple[int, str], options: list[str]) -> None:
        self.programs[program[0]] = RtcProgram(program[1], tuple(options))

    def _launch(self, kernel: str, *_: object) -> None:
        (self._ledger.tally.launches if self._capture is None else self._capture)[kernel] += 1

    def _begin_capture(self, stream: int, mode: int) -> None:
        self._capture = Counter()

    def _end_capture(self, stream: int) -> Counter[str] | None:
        graph, self._capture = self._capture, None
        return graph

    def _launch_graph(self, graph: Counter[str], stream: int) -> None:
        self._ledger.tally.launches.update(graph)
        self._ledger.tally.submissions += 1

    def _call_library(self, *_: object) -> None:
        self._ledger.tally.library_calls += 1
