"""The kernels in which a model spends its time, each alone, at Llama-3-8B's shapes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdock import DType, dtypes, installed, ops
from opdock.backend import Device
from opdock.dtypes import f16, q8_0
from opdock_llm.modeling.cache_layout import PAGE_SIZE
from opdock_testing.generated import Sizes

from . import bandwidth
from .blas import Blas
from .model import prompt_length, sizes_of
from .settings import Row, Settings
from .timing import Operands, timed_row

_Q4_K, _Q6_K = dtypes.named("q4_k"), dtypes.named("q6_k")
_OTHER_TYPES = "q4_0", "q8_0", "f16", "q5_k", "q3_k", "q2_k", "iq4_xs"
_PREFILL_TYPES = 3
"""The first so many of them are timed in a prefill too."""
_SEQUENCES = 8


def _opened(stage: Callable[[Settings, Device], Iterator[Row]]) -> Callable[..., Iterator[Row]]:
    def run(settings: Settings) -> Iterator[Row]:
        with installed().open(settings.device, vet=False) as device:
            yield from stage(settings, device)

    return run


@_opened
def matvec(settings: Settings, device: Device) -> Iterator[Row]:
    def figures(seconds: float, size: int) -> Row:
        yardstick = _against(blas.seconds(1, columns, depth), seconds)
        return bandwidth.rates(rate, seconds, size) | yardstick

    sizes, blas = sizes_of(settings), Blas(settings)
    rate, row = bandwidth.measure(settings, device)
    yield row
    head = _Q6_K, sizes.vocabulary, sizes.width
    for dtype, columns, depth in *_matrices(settings, _OTHER_TYPES), head:
        call = partial(_matmul, dtype, 1, columns, depth)
        yield {"weights": f"{dtype}{[columns, depth]}"} | timed_row(settings, device, call, figures)
    yield blas.row


@_opened
def prefill_matmul(settings: Settings, device: Device) -> Iterator[Row]:
    def figures(seconds: float, size: int) -> Row:
        yardstick = _against(blas.seconds(rows, columns, depth), seconds)
        return {"tflop_per_s": 2 * rows * columns * depth / seconds / 1e12} | yardstick

    blas, rows = Blas(settings), prompt_length(settings)
    for dtype, columns, depth in _matrices(settings, _OTHER_TYPES[:_PREFILL_TYPES]):
        call = partial(_matmul, dtype, rows, columns, depth)
        yield {"weights": f"{dtype}{[columns, depth]}"} | timed_row(settings, device, call, figures)
    yield {"rows": rows} | blas.row


@_opened
def decode_attention(settings: Settings, device: Device) -> Iterator[Row]:
    sizes, short, long = sizes_of(settings), prompt_length(settings), _long_context(settings)
    rate, row = bandwidth.measure(settings, device)
    yield row
    loads = (f16, 1, short), (f16, 1, long), (q8_0, 1, long), (f16, _SEQUENCES, long // 4)
    for dtype, sequences, context in loads:
        call = partial(_attention, sizes, dtype, [(at, 0, context) for at in range(sequences)])
        load = {"cache": dtype.name, "sequences": sequences, "context": context}
        yield load | timed_row(settings, device, call, partial(bandwidth.rates, rate))


@_opened
def flash_attention(settings: Settings, device: Device) -> Iterator[Row]:
    """BLAS has no attention, so its rate on the largest matmul of a layer is the yardstick."""

    def figures(seconds: float, size: int) -> Row:
        rate = 4 * sizes.width * sum(stop for _, _, stop in spans) / seconds
        return {"tflop_per_s": rate / 1e12, "of_blas": peak and rate / peak}

    sizes, tokens, blas = sizes_of(settings), prompt_length(settings), Blas(settings)
    matmul = blas.seconds(tokens, sizes.hidden, sizes.width)
    peak = matmul and 2 * tokens * sizes.hidden * sizes.width / matmul
    yield {"tokens": tokens} | blas.row | {"blas_tflop_per_s": peak and peak / 1e12}
    deep = _long_context(settings) - tokens
    for dtype, depth in (f16, 0), (f16, deep), (q8_0, deep):
        spans = [(0, 0, depth + token + 1) for token in range(tokens)]
        call = partial(_attention, sizes, dtype, spans)
        yield {"cache": dtype.name, "depth": depth} | timed_row(settings, device, call, figures)


def _long_context(settings: Settings) -> int:
    return 4 * PAGE_SIZE if settings.small else sizes_of(settings).context


def _matrices(settings: Settings, others: tuple[str, ...]) -> list[tuple[DType, int, int]]:
    """Those of a layer in Q4_K_M, and the gate in other types."""
    sizes = sizes_of(settings)
    gate, down = (sizes.hidden, sizes.width), (sizes.width, sizes.hidden)
    layer = (_Q4_K, *gate), (_Q4_K, sizes.width, sizes.width), (_Q4_K, *down), (_Q6_K, *down)
    return list(dict.fromkeys([*layer, *((dtypes.named(name), *gate) for name in others)]))


def _against(blas_seconds: float | None, seconds: float) -> Row:
    return {
        "blas_f16_us": blas_seconds and blas_seconds * 1e6,
        "of_blas": blas_seconds and blas_seconds / seconds,
    }


def _matmul(dtype: DType, rows: int, columns: int, depth: int, x: Operands) -> None:
    weights = x.random(columns, depth, dtype=dtype)
    ops.matmul(x.random(rows, depth), weights, out=x.out(rows, columns))


def _attention(sizes: Sizes, dtype: DType, spans: list[tuple[int, int, int]], x: Operands) -> None:
    (last, _, context), size = spans[-1], sizes.width // sizes.heads
    pages = np.arange((last + 1) * -(-context // PAGE_SIZE)).reshape(last + 1, -1)
    # As in the runtime's cache, a head's cells lie together.
    tables = (x.random(sizes.kv_heads, pages.size * PAGE_SIZE, size, dtype=dtype) for _ in "kv")
    keys, values = (table.transpose(1, 0, 2) for table in tables)
    shape = len(spans), sizes.heads, size
    inputs = x.random(*shape), x.ids(pages), x.ids(spans)
    ops.attention(keys, values, *inputs, page_size=PAGE_SIZE, scale=1.0, out=x.out(*shape))
