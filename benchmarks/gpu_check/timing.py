"""Times one call of an op, as the mean over a program that makes it many times."""

import math
import time
import warnings
from collections.abc import Callable

import numpy as np

from opdock import DType, FallbackWarning, Graph, OpdockError, Scheduler, State, Tensor, Weight
from opdock.backend import Device
from opdock.dtypes import f32, i32
from opdock_testing import generated

from .settings import Row, Settings

_ROUNDS, _WARM_UP_SECONDS = 5, 0.1
_FEWEST_CALLS, _MOST_CALLS = 2, 256


class Operands:
    """Makes a call's operands, and counts the bytes that it must read and write."""

    def __init__(self) -> None:
        self.graph, self.bytes = Graph(), 0
        self._data: dict[tuple[DType, tuple[int, ...]], Weight] = {}
        self._out: State | None = None

    def random(self, *shape: int, dtype: DType = f32) -> Tensor:
        """A new one each time, so that no call finds it in a cache or shares work on it."""
        if (dtype, shape) not in self._data:
            data = generated.matrix("sample", dtype, math.prod(shape[:-1]), shape[-1]).read()
            self._data[dtype, shape] = Weight.from_bytes("sample", dtype, shape, data)
        weight = Weight("sample", dtype, shape, self._data[dtype, shape].source)
        self.bytes += weight.nbytes
        return self.graph.tensor(weight)

    def ids(self, values: object) -> Tensor:
        return self.graph.constant(np.asarray(values), i32)

    def out(self, *shape: int) -> Tensor:
        """The same one each time, so that each call waits for the last, as in a model."""
        self._out = self._out or State("out", f32, shape)
        self.bytes += self._out.nbytes
        return self.graph.tensor(self._out)


def call_count(settings: Settings, size: int) -> int:
    """How many calls, of `size` bytes each, it takes to leave none of the first in a cache."""
    return min(max(math.ceil(settings.uncached_bytes / size), _FEWEST_CALLS), _MOST_CALLS)


def time_op(
    settings: Settings, device: Device, call: Callable[[Operands], object]
) -> tuple[float, int]:
    """The seconds and the bytes of one call."""
    operands = Operands()
    call(operands)
    size = operands.bytes
    for _ in range((calls := call_count(settings, size)) - 1):
        call(operands)
    with Scheduler(device) as scheduler, warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)  # It would time another kernel.
        return least_seconds(settings, scheduler.compile(operands.graph).run) / calls, size


def timed_row(
    settings: Settings,
    device: Device,
    call: Callable[[Operands], object],
    figures: Callable[[float, int], Row],
) -> Row:
    """The `figures` of a call's seconds and bytes, or why it has none, so that the next can run."""
    try:
        seconds, size = time_op(settings, device, call)
    except FallbackWarning as warning:
        return {"not_timed": str(warning)}
    except OpdockError as error:
        return {"error": str(error), "ok": False}
    return {"us": seconds * 1e6} | figures(seconds, size)


def least_seconds(settings: Settings, work: Callable[[], object]) -> float:
    """The quickest of a few runs, after enough of them to raise an idle GPU's clock."""

    def seconds() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    spent = seconds()
    while spent < _WARM_UP_SECONDS and not settings.small:
        spent += seconds()
    return min(seconds() for _ in range(1 if settings.small else _ROUNDS))
