"""The device's bandwidth, and the share of it that the simple ops reach."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdock import installed, ops
from opdock.backend import Device
from opdock.dtypes import f32, q4_0

from .copies import driver_copy
from .settings import Row, Settings
from .timing import Operands, least_seconds, time_op, timed_row

_WIDTH, _HEAD, _EXPERTS = 4096, 128, 8
_COPIES = 8


def measure(settings: Settings, device: Device) -> tuple[float, Row]:
    """The bytes per second of a copy, counting reads and writes, and a row that says so."""
    size = settings.uncached_bytes // 2
    if opened := driver_copy(device.info, size):
        with opened as copy:
            seconds, by = least_seconds(settings, partial(copy, _COPIES)) / _COPIES, "the driver"
    else:
        seconds, by = time_op(settings, device, _calls(size)["copy"])[0], "the backend's own op"
    return 2 * size / seconds, {"copy_by": by, "gb_per_s": 2 * size / seconds / 1e9}


def rates(bandwidth: float, seconds: float, size: int) -> Row:
    return {"gb_per_s": size / seconds / 1e9, "of_bandwidth": size / seconds / bandwidth}


def streaming_ops(settings: Settings) -> Iterator[Row]:
    with installed().open(settings.device, vet=False) as device:
        bandwidth, row = measure(settings, device)
        yield row
        for name, call in _calls(settings.uncached_bytes // 4).items():
            yield {"op": name} | timed_row(settings, device, call, partial(rates, bandwidth))


def _calls(size: int) -> dict[str, Callable[[Operands], object]]:
    """Each on operands of about `size` bytes."""
    rows = size // f32.nbytes(_WIDTH)

    def rowwise(op: Callable[..., object], count: int, x: Operands) -> None:
        op(*(x.random(rows, _WIDTH) for _ in range(count)), out=x.out(rows, _WIDTH))

    def gather(x: Operands) -> None:
        ids = x.ids(np.arange(rows)[::-1])
        ops.gather_rows(x.random(rows, _WIDTH), ids, out=x.out(rows, _WIDTH))

    def rope(x: Operands) -> None:
        shape, turns = (rows, _WIDTH // _HEAD, _HEAD), x.random(rows, _HEAD // 2)
        ops.rope(x.random(*shape), turns, turns, pairs="halves", out=x.out(*shape))

    def experts(x: Operands) -> None:
        count, ids = size // q4_0.nbytes(_EXPERTS * _WIDTH), x.ids([range(_EXPERTS)])
        weights, out = x.random(_EXPERTS, count, _WIDTH, dtype=q4_0), x.out(1, _EXPERTS, count)
        ops.matmul_experts(weights, x.random(1, 1, _WIDTH), ids, out=out)

    return {
        "copy": partial(rowwise, ops.copy, 1),
        "binary add": partial(rowwise, partial(ops.binary, "add"), 2),
        "glu silu": partial(rowwise, partial(ops.glu, "silu"), 2),
        "rms_norm": partial(rowwise, partial(ops.rms_norm, eps=1e-5), 1),
        "softmax": partial(rowwise, ops.softmax, 1),
        "gather_rows": gather,
        "rope": rope,
        "matmul_experts q4_0, one token": experts,
    }
