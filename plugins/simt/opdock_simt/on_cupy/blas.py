"""Large products on tensor cores, through cuBLAS or hipBLAS.

Both operands are copied to f16, the weight a band of rows at a time, and sums are kept in f32.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceError, ops
from opdock.backend import Buffer, Precision, Step, Supported, View
from opdock.dtypes import f16, f32, i32
from opdock_simt import planning
from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory, own
from opdock_simt.on_cupy.probation import PATIENCE, AbsentError, Probation, demand, holding
from opdock_simt.planning.arguments import Long, ceil_div, pieces, threads
from opdock_simt.runtime import ALIGNMENT, Work
from opdock_simt.source import Kernel

NAME = "hipBLAS" if runtime.is_hip else "cuBLAS"
REPAIR = Kernel("repair")

MIN_ROWS, MIN_WEIGHTS = 64, 1 << 18
"""Below these, copying the weight would take longer than the shared kernels' whole product."""
_BAND_BYTES, _MAX_ACTIVATION_BYTES = 32 << 20, 256 << 20
_TILE = 8
"""Tensor cores want rows that start at multiples of this many f16 values."""
_INT_MAX = 2**31 - 1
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
            return Supported(Precision("f16"), _workspace(*step.inputs))
        return None

    def work(self, step: Step) -> Iterator[Work]:
        (a, b), (out,), space = step.inputs, step.outputs, step.workspace
        assert space
        narrow = _as_f16(a, space.buffer, space.offset)
        yield from self._copy(a, narrow)
        if _is_ready(b):
            yield self._product(narrow, b, out)
        else:
            for start in range(0, b.shape[0], _band(b)):
                rows = _part(b, 0, start, _band(b))
                band = _as_f16(rows, space.buffer, space.offset + _f16_bytes(*a.shape))
                yield from self._copy(rows, band)
                yield self._product(narrow, band, _part(out, 1, start, _band(b)))
        count = out.shape[0] * ceil_div(out.shape[1], 4)
        repair = threads(REPAIR, count, a, b, out, out.shape, Long(a.shape[1]))
        yield from pieces(repair, self._limits.max_blocks)

    def close(self) -> None:
        handle, self._handle = self._handle, 0
        if handle:
            with suppress(DeviceError), self._stream.active(f"close {NAME}"):
                self._library.destroy(handle)

    def _copy(self, x: View, out: View) -> Sequence[Work]:
        return planning.launches(Step(ops.copy, (), (x,), (out,), {}), self._limits)

    def _product(self, a: View, b: View, out: View) -> Work:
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
        """Small integers, whose sums are exact either way, and one activation past f16's range."""
        try:
            self._library = importlib.import_module("cupy.cuda").cublas
        except ImportError as error:
            raise AbsentError(str(error).strip().splitlines()[0]) from None
        with self._stream.active(f"open {NAME}"):
            self._handle = self._library.create()
        rows, columns, width = 67, 72, 260
        rng = np.random.default_rng(0)
        a = rng.integers(-99, 100, (rows, width)).astype(np.float32)
        b = rng.integers(-99, 100, (columns, width)).astype(np.float16)
        a[1, 2] = 2**16
        poison = np.full((rows, columns), -1, np.float32)
        with ExitStack() as stack:

            def place(values: Any) -> View:
                dtype = {np.float16: f16, np.float32: f32, np.int32: i32}[values.dtype.type]
                strides = tuple(stride // values.itemsize for stride in values.strides)
                return View(holding(values, self._memory, stack), 0, dtype, values.shape, strides)

            plain = Step(ops.matmul, (), (place(a), place(b)), (place(poison),), {})
            terms = planning.supports(plain, self._limits)
            assert isinstance(terms, Supported)
            words = max(terms.workspace, _workspace(*plain.inputs)) // i32.block_bytes + 1
            plain = replace(plain, workspace=place(np.zeros(words, np.int32)))
            fast = replace(plain, outputs=(place(poison),))
            work = [*planning.launches(plain, self._limits), *self.work(fast)]
            stack.enter_context(closing(self._kernels.bind(work))).run().wait(PATIENCE)
            expected = plain.outputs[0].buffer.read(0, poison.nbytes).view(np.float32)
            demand(fast.outputs[0].buffer, expected)


def _suits(step: Step) -> bool:
    """A model with f32 weights keeps f32 products."""
    (a, b), (out,) = step.inputs, step.outputs
    if len(b.shape) != 2 or b.dtype is f32:
        return False
    (rows, columns), width = out.shape, a.shape[1]
    large = rows >= MIN_ROWS and columns * width >= MIN_WEIGHTS
    by_rows = out.strides[1] == 1 and columns <= out.strides[0] <= _INT_MAX
    return large and by_rows and _f16_bytes(rows, width) <= _MAX_ACTIVATION_BYTES


def _is_ready(b: View) -> bool:
    """Whether the library can read this weight where it is."""
    (stride, step), start = b.strides, b.offset // f16.block_bytes
    by_rows = b.dtype is f16 and step == 1 and b.shape[1] <= stride <= _INT_MAX
    return by_rows and stride % _TILE == start % _TILE == 0


def _workspace(a: View, b: View) -> int:
    band = 0 if _is_ready(b) else min(_band(b), b.shape[0])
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
    return replace(x, offset=x.offset + start * x.byte_strides[axis], shape=tuple(shape))
