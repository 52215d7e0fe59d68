"""Times a kernel's variants on a private buffer, before the program that needs one is captured."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, cached_property

import numpy as np

from opdock.backend import Buffer, Tuner
from opdock_simt import planning
from opdock_simt.on_cupy import compiler
from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory
from opdock_simt.on_cupy.probation import holding
from opdock_simt.on_cupy.timing import TimedCalls
from opdock_simt.planning import tiles
from opdock_simt.runtime import Candidate, Launch


class Trials:
    def __init__(self, memory: Memory, kernels: Kernels) -> None:
        self._memory, self._kernels, self._hardware = memory, kernels, memory.stream.hardware

    def fastest(
        self,
        shape_class: str,
        candidates: Sequence[Candidate],
        size: int,
        grids: Callable[[Candidate, Buffer], Sequence[Launch]],
    ) -> Candidate:
        with ExitStack() as stack:
            zeros = cache(lambda: holding(np.zeros(size, np.uint8), self._memory, stack))

            def measure(candidate: Candidate) -> float:
                work = planning.within_limits(grids(candidate, zeros()), self._hardware.limits)
                # The first pass keeps the GPU busy, so the second's time leaves out the host's.
                with closing(TimedCalls(self._kernels, self._memory.stream, [work] * 2)) as timed:
                    timed.run().wait()
                    _, start, stop = timed.timings()[-1]
                return stop - start

            return self._tuner.choose(shape_class, candidates, measure)

    @cached_property
    def _tuner(self) -> Tuner:
        source = tiles.TILED[0].source(compiler.DIALECT, self._hardware.target.warp)
        return Tuner(self._hardware.info(), source.encode())
