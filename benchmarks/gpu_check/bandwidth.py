"""Bytes per second of the ops that memory bounds, on operands that no cache holds.

bandwidth.py DEVICE BYTES
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from copies import driver_copy
from opdock import DType, Graph, Scheduler, State, Tensor, Weight, dtypes, installed, ops
from opdock.dtypes import f32, i32

_WIDTH, _KV_HEADS, _GROUP, _HEAD, _PAGE, _EXPERTS = 4096, 8, 4, 128, 64, 8
_WEIGHT_TYPES = ("f16", "q8_0", "q4_0", "q4_k", "q6_k")
_CALLS, _ROUNDS = 8, 3


class Sample:
    """A graph of one op, which reads each byte of its operands and writes each of its output."""

    def __init__(self) -> None:
        self.graph, self.bytes = Graph(), 0

    def operand(self, *shape: int, dtype: DType = f32) -> Tensor:
        # With these bits of every byte fixed, any type's values are finite and not subnormal.
        run = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8) & 0xBD | 0x20
        data = np.resize(run, dtype.nbytes(math.prod(shape)))
        self.bytes += data.size
        return self.graph.tensor(Weight.from_bytes("sample", dtype, shape, data))

    def ids(self, values: object) -> Tensor:
        return self.graph.constant(np.asarray(values), i32)

    def out(self, *shape: int) -> Tensor:
        self.bytes += f32.nbytes(math.prod(shape))
        return self.graph.tensor(State("out", f32, shape))


def calls(size: int) -> Iterator[tuple[str, Callable[[Sample], Callable[[], object]]]]:
    """Each op's name, and what binds it to operands of about `size` bytes."""
    rows = size // f32.nbytes(_WIDTH)

    def rowwise(op: Callable[..., object], count: int, s: Sample) -> Callable[[], object]:
        return partial(
            op, *(s.operand(rows, _WIDTH) for _ in range(count)), out=s.out(rows, _WIDTH)
        )

    def gather(s: Sample) -> Callable[[], object]:
        ids = s.ids(np.arange(rows)[::-1])
        return partial(ops.gather_rows, s.operand(rows, _WIDTH), ids, out=s.out(rows, _WIDTH))

    def rope(s: Sample) -> Callable[[], object]:
        shape, turns = (rows, _WIDTH // _HEAD, _HEAD), s.operand(rows, _HEAD // 2)
        return partial(ops.rope, s.operand(*shape), turns, turns, pairs="halves", out=s.out(*shape))

    def matvec(dtype: DType, s: Sample) -> Callable[[], object]:
        count = size // dtype.nbytes(_WIDTH)
        weights = s.operand(count, _WIDTH, dtype=dtype)
        return partial(ops.matmul, s.operand(1, _WIDTH), weights, out=s.out(1, count))

    def experts(dtype: DType, s: Sample) -> Callable[[], object]:
        count, ids = size // dtype.nbytes(_EXPERTS * _WIDTH), s.ids([range(_EXPERTS)])
        weights, out = s.operand(_EXPERTS, count, _WIDTH, dtype=dtype), s.out(1, _EXPERTS, count)
        return partial(ops.matmul_experts, weights, s.operand(1, 1, _WIDTH), ids, out=out)

    def attention(dtype: DType, s: Sample) -> Callable[[], object]:
        pages, shape = (
            size // dtype.nbytes(_PAGE * _KV_HEADS * _HEAD),
            (1, _KV_HEADS * _GROUP, _HEAD),
        )
        tables = (s.operand(_KV_HEADS, pages * _PAGE, _HEAD, dtype=dtype) for _ in "kv")
        keys, values = (table.transpose(1, 0, 2) for table in tables)
        inputs = s.operand(*shape), s.ids([range(pages)]), s.ids([[0, 0, pages * _PAGE]])
        out = s.out(*shape)
        return partial(ops.attention, keys, values, *inputs, page_size=_PAGE, scale=1.0, out=out)

    yield "copy", partial(rowwise, ops.copy, 1)
    yield "binary add", partial(rowwise, partial(ops.binary, "add"), 2)
    yield "glu silu", partial(rowwise, partial(ops.glu, "silu"), 2)
    yield "rms_norm", partial(rowwise, partial(ops.rms_norm, eps=1e-5), 1)
    yield "softmax", partial(rowwise, ops.softmax, 1)
    yield "gather_rows", gather
    yield "rope", rope
    for name in _WEIGHT_TYPES:
        yield f"matmul {name}, one row", partial(matvec, dtypes.named(name))
    yield "matmul_experts q4_0, one token", partial(experts, dtypes.q4_0)
    for dtype in dtypes.f16, dtypes.q8_0:
        yield f"attention {dtype}, one token", partial(attention, dtype)


def rate(device: str, bind: Callable[[Sample], Callable[[], object]]) -> float:
    """A program makes the call several times, so that starting it and waiting count for little."""
    sample = Sample()
    call = bind(sample)
    for _ in range(_CALLS):
        call()
    with Scheduler(device) as scheduler:
        return _CALLS * sample.bytes / _seconds(scheduler.compile(sample.graph).run)


def driver_rate(device: str, size: int) -> float | None:
    if not (opened := driver_copy(installed().resolve(device), size)):
        return None
    with opened as copy:
        return _CALLS * 2 * size / _seconds(partial(copy, _CALLS))


def _seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + _ROUNDS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


if __name__ == "__main__":
    device, size = sys.argv[1], int(sys.argv[2])
    rates = {name: rate(device, bind) for name, bind in calls(size)}
    print(json.dumps({"driver": driver_rate(device, size), "ops": rates}))
