"""Programs as captured graphs, so that a run is one call however many kernels it has."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceError, DeviceLostError, OutOfMemoryError, ops
from opdock.backend import Program, Step, View
from opdock.dtypes import i32
from opdock_simt import planning
from opdock_simt.on_cupy.launches import Calls
from opdock_simt.on_cupy.probation import SAMPLE, Probation, demand, finish, holding
from opdock_simt.on_cupy.runtime import CupyRuntime
from opdock_simt.on_cupy.stream import Stream
from opdock_simt.runtime import Launch


class Graph(Calls):
    """A program whose one call launches a graph of `calls`."""

    def __init__(self, stream: Stream, calls: Calls) -> None:
        super().__init__(stream, [self._launch])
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

    def _launch(self) -> None:
        runtime.graphLaunch(self._executable, self._stream.handle)

    def close(self) -> None:
        super().close()
        executable, self._executable = self._executable, 0
        if executable:
            with suppress(DeviceLostError), self._stream.active("free a graph"):
                runtime.graphExecDestroy(executable)


class CapturingRuntime(CupyRuntime):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        path = f"graph capture on {self.hardware.name}"
        self._capture = Probation(path, "kernels are launched one by one", self._check)

    def bind(self, work: Sequence[Launch]) -> Program:
        calls = self.kernels.bind(work)  # First, so that a kernel's errors are not the capture's.
        try:
            if work and self._capture.passed:
                return Graph(self.stream, calls)
        except DeviceLostError:
            raise
        except OutOfMemoryError:
            pass  # There may be room for the next program's graph.
        except DeviceError as error:
            self._capture.step_down(error)
        return calls

    def self_check(self) -> dict[str, str]:
        return {"graph capture": self._capture.verdict, **super().self_check()}

    def _check(self) -> None:
        """Check capture on two runs of two steps that depend in turn: `b += a`, then `a -= b`."""
        start = np.random.default_rng(0).integers(-999, 1000, (2, SAMPLE), np.int32)
        with ExitStack() as stack:
            plain, fast = (holding(start, self.memory, stack) for _ in range(2))
            for buffer in plain, fast:
                a, b = (View(buffer, at, i32, (SAMPLE,), (1,)) for at in (0, start[0].nbytes))
                steps = (
                    Step(ops.binary, (), (b, a), (b,), {"kind": "add"}),
                    Step(ops.binary, (), (a, b), (a,), {"kind": "sub"}),
                )
                work = [x for step in steps for x in planning.launches(step, self.limits)]
                program = self.kernels.bind(work)
                if buffer is fast:
                    program = Graph(self.stream, program)
                stack.enter_context(closing(program)).run()
                finish(program.run(), self.stream)
            demand(fast, plain.read(0, start.nbytes).view(np.int32))
