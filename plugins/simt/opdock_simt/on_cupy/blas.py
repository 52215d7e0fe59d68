"""Large matmuls on tensor cores, through cuBLAS or hipBLAS.

Both operands are copied to f16, the weight a band of rows at a time, and sums are kept in f32.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceError, DType, ops
from opdock.backend import Array, Buffer, Precision, Step, Supported, View
from opdock.dtypes import f16, f32, i32, q8_0
from opdock_simt import planning
from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory, own
from opdock_simt.on_cupy.probation import AbsentError, Probation, demand, finish, holding
from opdock_simt.packing import byte_strides
from opdock_simt.planning.arguments import Long, ceil_div, pieces, threads
from opdock_simt.runtime import ALIGNMENT, Work
from opdock_simt.source import Kernel

NAME = "hipBLAS" if runtime.is_hip else "cuBLAS"
REPAIR = Kernel("repair")

MIN_ROWS, MIN_WEIGHTS = 64, 1 << 18
"""Below these, copying the weight would take longer than the shared kernels' whole matmul."""
MIN_ROWS_IN_PLACE = 9
"""The fewest rows if the weight needs no copy. Fewer are bound by memory on any kernel."""
_BAND_BYTES, _MAX_ACTIVATION_BYTES = 32 << 20, 256 << 20
_TILE = 8
"""Tensor cores want rows that start at multiples of this many f16 values."""
_INT_MAX = 2**31 - 1
_TRIALS = ((f16, 67, 260), (f16, 9, 512), (q8_0, 128, 512))
"""The type, rows and width of each check: a padded weight, one read in place, one of blocks."""
_TRIAL_COLUMNS, _TRIAL_BAND = 136, 64
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Blas:
    def __init__(self, memory: Memory, kernels: Kernels) -> None:
        self._memory, self._kernels, self._stream = memory, kernels, memory.stream
        self._limits = self._stream.hardware.limits
        self._library: Any = None
        self._handle = 0
        path = f"{NAME} on {self._stream.hardware.name}"
        self.probation = Probation(path, "prefill uses the plain kernels", self._check)

    def claim(self, step: Step) -> Supported | None:
        if step.op is ops.matmul and _suits(step) and self.probation.passed:
            a, b = step.inputs
            return Supported(precision=Precision("f16"), workspace=_workspace(a, b, _band(b)))
        return None

    def work(self, step: Step, band_rows: int = 0) -> Iterator[Work]:
        (a, b), (out,), space = step.inputs, step.outputs, step.workspace
        assert space
        band_rows = band_rows or _band(b)
        narrow = _as_f16(a, space.buffer, space.offset)
        yield from self._copy(a, narrow)
        if _is_ready(b):
            yield self._gemm(narrow, b, out)
        else:
            for start in range(0, b.shape[0], band_rows):
                rows = _part(b, 0, start, band_rows)
                band = _as_f16(rows, space.buffer, space.offset + _f16_bytes(*a.shape))
                yield from self._copy(rows, band)
                yield self._gemm(narrow, band, _part(out, 1, start, band_rows))
        count = out.shape[0] * out.shape[1]
        repair = threads(REPAIR.reading(b.dtype), count, a, b, out, out.shape, Long(a.shape[1]))
        yield from pieces(repair, self._limits.max_blocks)

    def close(self) -> None:
        handle, self._handle = self._handle, 0
        if handle:
            with suppress(DeviceError), self._stream.active(f"close {NAME}"):
                self._library.destroy(handle)

    def _copy(self, x: View, out: View) -> Sequence[Work]:
        return planning.launches(Step(ops.copy, (), (x,), (out,), {}), self._limits)

    def _gemm(self, a: View, b: View, out: View) -> Work:
        def operand(view: View) -> tuple[int, int, int]:
            address = own(view.buffer, self._stream).address(view.offset, view.end - view.offset)
            kind = runtime.CUDA_R_16F if view.dtype is f16 else runtime.CUDA_R_32F
            return address, kind, view.strides[0]

        # The library's matrices are by columns, so it computes `out.T = b @ a.T`.
        library = self._library
        compute = runtime.CUDA_R_32F if runtime.is_hip else library.CUBLAS_COMPUTE_32F
        call = partial(
            library.gemmEx,
            *(self._handle, library.CUBLAS_OP_T, library.CUBLAS_OP_N, b.shape[0], *a.shape),
            *(_ONE.ctypes.data, *operand(b), *operand(a), _ZERO.ctypes.data, *operand(out)),
            *(compute, library.CUBLAS_GEMM_DEFAULT),
        )

        def enqueue() -> None:
            with self._stream.cupy:  # CuPy gives the library its own current stream each time.
                call()

        return enqueue

    def _check(self) -> None:
        self._library = _load()
        with self._stream.active(f"open {NAME}"):
            self._handle = self._handle or self._library.create()
        rng = np.random.default_rng(0)
        for dtype, rows, width in _TRIALS:
            # Integers with 127 in every block, whose sums are exact in every precision.
            a, b = (rng.integers(-30, 31, (n, width)) for n in (rows, _TRIAL_COLUMNS))
            a[:, ::32] = b[:, ::32] = 127
            if dtype is f16:
                a[1, 2] = 2**16
            self._compare(a, b, dtype)

    def _compare(self, a: Array, b: Array, dtype: DType) -> None:
        poison = np.full((len(a), len(b)), 0.5)
        with ExitStack() as stack:

            def place(values: Array, dtype: DType) -> View:
                buffer = holding(dtype.encode(values), self._memory, stack)
                return View(buffer, 0, dtype, values.shape, (values.shape[1], 1))

            plain = Step(
                ops.matmul, (), (place(a, f32), place(b, dtype)), (place(poison, f32),), {}
            )
            terms = planning.supports(plain, self._limits)
            assert isinstance(terms, Supported)
            size = max(terms.workspace, _workspace(plain.inputs[0], plain.inputs[1], _TRIAL_BAND))
            words = ceil_div(size, i32.block_bytes)
            space = holding(np.zeros(words, np.int32), self._memory, stack)
            plain = replace(plain, workspace=View(space, 0, i32, (words,), (1,)))
            fast = replace(plain, outputs=(place(poison, f32),))
            work = [*planning.launches(plain, self._limits), *self.work(fast, _TRIAL_BAND)]
            finish(self._kernels.bind(work).run(), self._stream)
            expected = plain.outputs[0].buffer.read(0, f32.nbytes(poison.size)).view(np.float32)
            demand(fast.outputs[0].buffer, expected)


def _load() -> Any:
    """CuPy's binding. A library that is there but does not load is a fault, and not absent."""
    try:
        return importlib.import_module("cupy.cuda").cublas
    except ImportError as error:
        # CuPy for CUDA searches with cuda-pathfinder, and CuPy for ROCm leaves it to the loader.
        searched = type(error.__cause__).__name__ == "DynamicLibNotFoundError"
        if searched or (runtime.is_hip and "No such file" in str(error)):
            raise AbsentError(f"{NAME} is not installed") from None
        raise


def _suits(step: Step) -> bool:
    """Whether a step should go to the library. A model with f32 weights keeps f32 matmuls."""
    (a, b), (out,) = step.inputs, step.outputs
    if len(b.shape) != 2 or b.dtype is f32:
        return False
    (rows, columns), width = out.shape, a.shape[1]
    fewest = MIN_ROWS_IN_PLACE if _is_ready(b) else MIN_ROWS
    large = rows >= fewest and columns * width >= MIN_WEIGHTS
    by_rows = out.strides[1] == 1 and columns <= out.strides[0] <= _INT_MAX
    return large and by_rows and _f16_bytes(rows, width) <= _MAX_ACTIVATION_BYTES


def _is_ready(b: View) -> bool:
    """Whether the library can read this weight where it is."""
    (stride, step), start = b.strides, b.offset // f16.block_bytes
    by_rows = b.dtype is f16 and step == 1 and b.shape[1] <= stride <= _INT_MAX
    return by_rows and stride % _TILE == start % _TILE == 0


def _workspace(a: View, b: View, band_rows: int) -> int:
    band = 0 if _is_ready(b) else min(band_rows, b.shape[0])
    return _f16_bytes(*a.shape) + _f16_bytes(band, b.shape[1])


def _band(b: View) -> int:
    return max(_TILE, _BAND_BYTES // f16.nbytes(_padded(b.shape[1])) // _TILE * _TILE)


def _padded(width: int) -> int:
    return ceil_div(width, _TILE) * _TILE


def _f16_bytes(rows: int, width: int) -> int:
    return ceil_div(f16.nbytes(rows * _padded(width)), ALIGNMENT) * ALIGNMENT


def _as_f16(x: View, buffer: Buffer, offset: int) -> View:
    return View(buffer, offset, f16, x.shape, (_padded(x.shape[1]), 1))


def _part(x: View, axis: int, start: int, most: int) -> View:
    shape = list(x.shape)
    shape[axis] = min(most, shape[axis] - start)
    return replace(x, offset=x.offset + start * byte_strides(x)[axis], shape=tuple(shape))
