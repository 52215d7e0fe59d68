"""cuBLAS's or hipBLAS's matmul of f16 operands into f32, as a yardstick. opdock uses neither."""

import ctypes
import importlib
from contextlib import ExitStack

import numpy as np

from opdock.dtypes import f16, f32
from opdock_testing import generated

from .settings import Row, Settings
from .timing import call_count, least_seconds

_NAMES = {"cuda": "cuBLAS", "hip": "hipBLAS"}
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Blas:
    """If the library is missing or fails, only its own figures are lost."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seconds: dict[tuple[int, int, int], float] = {}
        backend, _, self._index = settings.device.partition(":")
        self._usable = backend in _NAMES
        self.row: Row = {"blas": _NAMES.get(backend, "none for this backend")}
        """The library's name, or what went wrong with it."""

    def seconds(self, rows: int, columns: int, depth: int) -> float | None:
        """Those of `[rows, depth]` times `[columns, depth]`."""
        shape = rows, columns, depth
        if self._usable and shape not in self._seconds:
            try:
                with ExitStack() as stack:
                    self._seconds[shape] = self._time(stack, *shape)
            except (ImportError, RuntimeError) as error:
                self._usable, self.row = False, {"blas": f"{self.row['blas']} failed: {error}"}
        return self._seconds.get(shape)

    def _time(self, stack: ExitStack, rows: int, columns: int, depth: int) -> float:
        cuda = importlib.import_module("cupy.cuda")
        runtime, library = cuda.runtime, cuda.cublas
        runtime.setDevice(int(self._index))

        def allocate(size: int) -> int:
            stack.callback(runtime.free, address := runtime.malloc(size))
            return int(address)

        def random(count: int, copies: int) -> list[tuple[int, int, int]]:
            """On zeros a GPU would draw less power, and so run faster."""
            data = generated.matrix("sample", f16, count, depth).read()
            stack.callback(runtime.freeHost, pinned := runtime.hostAlloc(data.size, 0))
            ctypes.memmove(pinned, data.ctypes.data, data.size)
            addresses = [allocate(data.size) for _ in range(copies)]
            for address in addresses:
                upward = runtime.memcpyHostToDevice
                runtime.memcpyAsync(address, pinned, data.size, upward, stream.ptr)
            stream.synchronize()
            return [(address, runtime.CUDA_R_16F, depth) for address in addresses]

        def run() -> None:
            for b in matrices:  # The library's matrices are by columns: `out.T = b @ a.T`.
                library.gemmEx(
                    *(handle, library.CUBLAS_OP_T, library.CUBLAS_OP_N, columns, rows, depth),
                    *(_ONE.ctypes.data, *b, *a, _ZERO.ctypes.data, *out),
                    *(compute, library.CUBLAS_GEMM_DEFAULT),
                )
            stream.synchronize()

        # CuPy gives the library its current stream.
        stream = stack.enter_context(cuda.Stream(non_blocking=True))
        stack.callback(library.destroy, handle := library.create())
        compute = runtime.CUDA_R_32F if runtime.is_hip else library.CUBLAS_COMPUTE_32F
        calls = call_count(self._settings, f16.nbytes(columns * depth))
        (a,), matrices = random(rows, 1), random(columns, calls)
        out = allocate(f32.nbytes(rows * columns)), runtime.CUDA_R_32F, columns
        return least_seconds(self._settings, run) / calls
