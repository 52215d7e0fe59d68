"""The subject `claims/timing`: a timed program is right, and its times are possible."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opdock.backend import Device, Fence, Finished, Program, Step, TimedProgram, Timing
from opdock.simulated import Wrapper
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError, blame
from opdock_conformance.layers.graphs import Network, _network

_CLOCK_RATE, _CLOCK_TICK = 1.05, 1e-4
"""How fast a device's clock may run against the host's, and how coarse it may be, in seconds."""


@dataclass(frozen=True)
class TimedNetwork(Case):
    network: Network

    def check(self, device: Device) -> Outcome:
        if device.interface < (1, 1):
            raise NotRunError("declined")
        return self.network.check(_AlwaysTimed(device))

    def __str__(self) -> str:
        return f"with `compile_timed`, {self.network}"


class _AlwaysTimed(Wrapper):
    def compile(self, steps: Sequence[Step]) -> Program:
        with blame("`compile_timed`"):
            program = self.inner.compile_timed(steps)
        if program is None:
            raise NotRunError("declined")
        if not isinstance(program, TimedProgram):
            raise ViolationError(f"`compile_timed` gave {program!r:.80}, not a TimedProgram")
        return self.relay(program, steps)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        assert isinstance(program, TimedProgram)
        began = time.perf_counter()
        program.run().wait()
        seconds = time.perf_counter() - began
        with blame("`timings`"):
            _check(list(program.timings()), len(steps), seconds)
        return Finished()


def _check(timings: Sequence[Timing], steps: int, seconds: float) -> None:
    counts = Counter(index for timing in timings for index in timing.steps)
    for index in sorted({*counts, *range(steps)}):
        if counts[index] != (index in range(steps)):
            raise ViolationError(f"step {index} of {steps} is in {counts[index]} of its timings")
    for timing in timings:
        if not (timing.steps and -math.inf < timing.start <= timing.stop < math.inf):
            raise ViolationError(f"{timing} needs a step, and a start that is not after its stop")
    for before, after in itertools.pairwise(timings):
        if after.start < before.stop:
            raise ViolationError(f"{after} starts before the one before it, {before}, stops")
    if (taken := timings[-1].stop - timings[0].start) > _CLOCK_RATE * seconds + _CLOCK_TICK:
        raise ViolationError(
            f"its timings span {taken:.3g} s, but the run took {seconds:.3g} s from launch to fence"
        )


SUBJECTS = [Subject("claims", "timing", lambda d: TimedNetwork(_network(d)), 0.2, cost=2)]
