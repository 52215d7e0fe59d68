"""Programs as captured graphs, so that a run is one call however many kernels it has."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceError, DeviceLostError, ops
from opdock.backend import Fence, Program, Step, View
from opdock.dtypes import i32
from opdock_simt import planning
from opdock_simt.on_cupy.launches import Calls
from opdock_simt.on_cupy.probation import PATIENCE, Probation, demand, holding
from opdock_simt.on_cupy.runtime import CupyRuntime
from opdock_simt.on_cupy.stream import Marks, Stream
from opdock_simt.runtime import Launch, Work

_SAMPLE = 1000


class Captured(Program):
    def __init__(self, stream: Stream, calls: Calls) -> None:
        self._stream = stream
        with stream.active("capture a graph"):
            # In this mode other threads, and other libraries in them, may go on using CUDA.
            runtime.streamBeginCapture(stream.handle, runtime.streamCaptureModeRelaxed)
            try:
                calls.enqueue()
            except BaseException:
                with suppress(runtime.CUDARuntimeError):  # The stream must leave its capture.
                    runtime.graphDestroy(runtime.streamEndCapture(stream.handle))
                raise
            graph = runtime.streamEndCapture(stream.handle)
            try:
                self._executable: int = runtime.graphInstantiate(graph)
            finally:
                runtime.graphDestroy(graph)

    def run(self) -> Fence:
        with self._stream.active("start a run"):
            runtime.graphLaunch(self._executable, self._stream.handle)
        return Marks([self._stream])

    def close(self) -> None:
        executable, self._executable = self._executable, 0
        if executable:
            with suppress(DeviceLostError), self._stream.active("free a graph"):
                runtime.graphExecDestroy(executable)


class CapturingRuntime(CupyRuntime):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        path = f"graph capture on {self.hardware.name}"
        self._capture = Probation(path, "kernels are launched one by one", self._check)

    def bind(self, work: Sequence[Work]) -> Program:
        calls = self.kernels.bind(work)
        # CuPy refuses cuBLAS during a capture.
        if work and all(isinstance(x, Launch) for x in work) and self._capture.passed:
            try:
                return Captured(self.stream, calls)
            except DeviceLostError:
                raise
            except DeviceError as error:
                self._capture.step_down(error)
        return calls

    def self_check(self) -> dict[str, str]:
        return {"graph capture": self._capture.verdict, **super().self_check()}

    def _check(self) -> None:
        """Two runs of two steps, each of which needs the one before: `b += a`, then `a -= b`."""
        start = np.random.default_rng(0).integers(-999, 1000, (2, _SAMPLE), np.int32)
        with ExitStack() as stack:
            plain, fast = (holding(start, self.memory, stack) for _ in range(2))
            for buffer in plain, fast:
                a, b = (View(buffer, at, i32, (_SAMPLE,), (1,)) for at in (0, start[0].nbytes))
                steps = (
                    Step(ops.binary, (), (b, a), (b,), {"kind": "add"}),
                    Step(ops.binary, (), (a, b), (a,), {"kind": "sub"}),
                )
                calls = self.kernels.bind(
                    [x for s in steps for x in planning.launches(s, self.limits)]
                )
                program = calls if buffer is plain else Captured(self.stream, calls)
                stack.enter_context(closing(program)).run()
                program.run().wait(PATIENCE)
            demand(fast, plain.read(0, start.nbytes).view(np.int32))
