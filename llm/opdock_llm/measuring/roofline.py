"""A device's bandwidth and matmul rate, as a short probe through opdock finds them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdock import (
    DType,
    FallbackWarning,
    Graph,
    GraphError,
    InputError,
    OutOfMemoryError,
    Profile,
    ProfileSpan,
    Scheduler,
    State,
    Weight,
    ops,
)
from opdock.backend import Bytes, Device
from opdock.dtypes import f32

_STREAMED_SIDES = (512, 1024, 2048, 4096, 8192)
"""An f32 square of the last takes 256 MiB, which is more than most caches hold."""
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
    """Whether both come from probes. For one that it declines, the best of its steps stands in."""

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
    matvecs = (_matmul(f32, 1, side) for side in _STREAMED_SIDES)
    # Only the largest size counts, since a smaller one may stay in a cache.
    streamed = [
        rates
        for graphs in (matvecs, map(_copy, _STREAMED_SIDES))
        for rates in [*_probe(device, graphs)][-1:]
    ]
    multiplied = [*_probe(device, (_matmul(dtype, side // 2, side) for side in _MATMUL_SIDES))]
    seen = [(x.bytes / x.seconds, x.flops / x.seconds) for x in steps if x.seconds]
    return Roofline(
        max((bandwidth for bandwidth, _ in streamed or seen), default=0.0),
        max((rate for _, rate in multiplied or seen), default=0.0),
        dtype.name,
        probed=bool(streamed and multiplied),
    )


def _probe(device: Device, graphs: Iterable[Graph]) -> Iterator[tuple[float, float]]:
    """Bytes and FLOPs a second, for each of these ever larger graphs that the device takes."""
    for graph in graphs:
        try:
            runs = _runs(device, graph)
        except (GraphError, OutOfMemoryError):
            continue
        if seconds := min(sum(span.seconds for span in spans) for spans in runs):
            yield sum(x.bytes for x in runs[0]) / seconds, sum(x.flops for x in runs[0]) / seconds
        if seconds > _LONG_ENOUGH:
            return


def _runs(device: Device, graph: Graph) -> list[list[ProfileSpan]]:
    """The steps of each of a few runs."""
    rng, runs = np.random.default_rng(0), []
    inputs = {name: rng.standard_normal(x.shape, np.float32) for name, x in graph.inputs.items()}
    with warnings.catch_warnings(), Scheduler(device) as scheduler, Profile(scheduler) as profile:
        warnings.simplefilter("ignore", FallbackWarning)
        plan = scheduler.compile(graph)
        for _ in range(_RUNS):
            profile.clear()
            plan.run(inputs)
            runs.append([span for span in profile.spans if span.calls])
    return runs


def _matmul(dtype: DType, rows: int, side: int) -> Graph:
    graph = Graph()
    weight = graph.tensor(_weight(dtype, side, side))
    graph.output("y", ops.matmul(graph.input("x", f32, (rows, side)), weight))
    return graph


def _copy(side: int) -> Graph:
    """It moves as many bytes as a matvec of that side, and shows what a poor matmul would hide."""
    graph, source = Graph(), _weight(f32, side // 2, side)
    ops.copy(graph.tensor(source), out=graph.tensor(State("probe", f32, source.shape)))
    return graph


def _weight(dtype: DType, rows: int, width: int) -> Weight:
    try:
        some = dtype.encode(np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, width)))
    except InputError:  # The type has no encoder. Blocks of zeros are valid in every type.
        some = np.zeros((_DISTINCT_ROWS, dtype.nbytes(width)), np.uint8)

    def source(start: int, stop: int) -> Bytes:
        return some[np.arange(start, stop) % _DISTINCT_ROWS]

    return Weight("probe", dtype, (rows, width), source)
