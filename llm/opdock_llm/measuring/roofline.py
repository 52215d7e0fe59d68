"""A device's bandwidth and matmul rate, as a short probe through opdock finds them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdock import (
    DType,
    FallbackWarning,
    Graph,
    GraphError,
    OutOfMemoryError,
    Profile,
    ProfileSpan,
    Scheduler,
    Weight,
    ops,
)
from opdock.backend import Bytes, Device
from opdock.dtypes import f32

_MATVEC_SIDES = (512, 1024, 2048, 4096, 8192)
"""In f32 the last takes 256 MiB, which is more than most caches hold."""
_MATMUL_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH = 0.04
"""After a run of this many seconds, no larger size is tried."""
_RUNS = 4
_DISTINCT_ROWS = 16


@dataclass(frozen=True)
class Roofline:
    """Bytes and FLOPs a second. A rate is 0 if the device was seen to do no such work."""

    bandwidth: float
    flop_rate: float
    weight_type: str
    """That of the matmul which gave `flop_rate`."""
    probed: bool
    """Whether it ran both probes. In place of one that it declines is the best of its steps."""

    def least_seconds(self, flops: int, size: int) -> float:
        pairs = (flops, self.flop_rate), (size, self.bandwidth)
        return max((amount / rate for amount, rate in pairs if rate), default=0.0)


def measure(device: Device, steps: Sequence[ProfileSpan]) -> Roofline:
    """The limits of a device that no scheduler is using, for the weights that its `steps` read."""
    work: Counter[DType] = Counter()
    for step in steps:
        for call in (call for call in step.calls if call.op is ops.matmul):
            work[call.inputs[1].dtype] += step.flops
    dtype = max(work, key=work.__getitem__, default=f32)
    # Only the largest weight counts, since a smaller one may stay in a cache.
    streamed = [*_probe(device, f32, [(1, side) for side in _MATVEC_SIDES])][-1:]
    multiplied = [*_probe(device, dtype, [(side // 2, side) for side in _MATMUL_SIDES])]
    seen = [
        (step.bytes / step.seconds, step.flops / step.seconds) for step in steps if step.seconds
    ]
    return Roofline(
        max((bandwidth for bandwidth, _ in streamed or seen), default=0.0),
        max((rate for _, rate in multiplied or seen), default=0.0),
        dtype.name,
        probed=bool(streamed and multiplied),
    )


def _probe(
    device: Device, dtype: DType, shapes: Sequence[tuple[int, int]]
) -> Iterator[tuple[float, float]]:
    """Bytes and FLOPs a second, for each `[rows, side]` by `[side, side]` that the device takes."""
    for rows, side in shapes:
        try:
            runs = _matmul(device, dtype, rows, side)
        except (GraphError, OutOfMemoryError):
            continue
        if seconds := min(sum(span.seconds for span in spans) for spans in runs):
            yield sum(x.bytes for x in runs[0]) / seconds, sum(x.flops for x in runs[0]) / seconds
        if seconds > _LONG_ENOUGH:
            return


def _matmul(device: Device, dtype: DType, rows: int, side: int) -> list[list[ProfileSpan]]:
    """The steps of each of a few runs."""
    rng = np.random.default_rng(0)
    some = dtype.encode(rng.standard_normal((_DISTINCT_ROWS, side)))

    def source(start: int, stop: int) -> Bytes:
        return some[np.arange(start, stop) % _DISTINCT_ROWS]

    graph, runs = Graph(), []
    weight = graph.tensor(Weight("probe", dtype, (side, side), source))
    graph.output("y", ops.matmul(graph.input("x", f32, (rows, side)), weight))
    x = rng.standard_normal((rows, side), np.float32)
    with warnings.catch_warnings(), Scheduler(device) as scheduler, Profile(scheduler) as profile:
        warnings.simplefilter("ignore", FallbackWarning)
        plan = scheduler.compile(graph)
        for _ in range(_RUNS):
            profile.clear()
            plan.run({"x": x})
            runs.append([span for span in profile.spans if span.calls])
    return runs
