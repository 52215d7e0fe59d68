"""Element types: four plain ones, and GGUF's block-quantized ones."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opdock.errors import InputError

__all__ = [
    "ALL",
    "CACHE_TYPES",
    "FLOATS",
    "Array",
    "Bytes",
    "DType",
    "bf16",
    "f16",
    "f32",
    "i32",
    "named",
    "q4_0",
    "q8_0",
]

Array: TypeAlias = NDArray[Any]
"""NumPy's array."""
Bytes: TypeAlias = NDArray[np.uint8]
"""Memory on the host."""

_RUN = 1 << 16
"""Elements that are converted at a time, so that the temporaries stay in cache."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A type whose `block` consecutive elements along the last axis take `block_bytes` bytes."""

    name: str
    block: int
    block_bytes: int
    _: KW_ONLY
    numpy: np.dtype[Any] | None = None
    """NumPy's equivalent, if it has one. Values of other types are float32 arrays on the host."""
    since: tuple[int, int] = (1, 0)
    """The interface version that added the type."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)  # Types compare by identity, in another process too.

    def nbytes(self, elements: int) -> int:
        """The size of this many elements, which must be whole blocks."""
        return elements // self.block * self.block_bytes

    def decode(self, data: Bytes) -> Array:
        """Read `[..., row bytes]` as `[..., row length]`. NumPy's own types need no copy."""
        data = np.ascontiguousarray(data)
        shape = (*data.shape[:-1], data.shape[-1] // self.block_bytes * self.block)
        if self.numpy is not None:
            return data.reshape(-1).view(self.numpy).reshape(shape)
        values = np.empty(shape, np.float32)
        self._convert(
            "dequantize", data.reshape(-1, self.block_bytes), values.reshape(-1, self.block)
        )
        return values

    def encode(self, values: ArrayLike) -> Bytes:
        """Round `[..., row length]` to this type, as `[..., row bytes]`."""
        rows = np.ascontiguousarray(values, np.float32 if self.numpy is None else self.numpy)
        if rows.shape[-1] % self.block:
            raise InputError(
                f"{self} needs rows in multiples of {self.block}, not {rows.shape[-1]}"
            )
        shape = (*rows.shape[:-1], self.nbytes(rows.shape[-1]))
        if self.numpy is not None:
            return rows.reshape(-1).view(np.uint8).reshape(shape)
        data = np.empty(shape, np.uint8)
        try:
            self._convert(
                "quantize", rows.reshape(-1, self.block), data.reshape(-1, self.block_bytes)
            )
        except NotImplementedError:
            raise InputError(f"opdock reads {self} but cannot quantize to it") from None
        return data

    def _convert(self, function: str, source: Array, target: Array) -> None:
        """Both have a row for each block. Left alone, gguf takes 16 rows at a time."""
        import gguf  # Slow to import, and most commands never need it.

        kind, run = gguf.GGMLQuantizationType[self.name.upper()], _RUN // self.block
        for start in range(0, len(source), run):
            result = getattr(gguf, function)(source[start : start + run].reshape(1, -1), kind)
            target[start : start + run] = result.reshape(-1, target.shape[1])


f32 = DType("f32", 1, 4, numpy=np.dtype(np.float32))
f16 = DType("f16", 1, 2, numpy=np.dtype(np.float16))
bf16 = DType("bf16", 1, 2)
i32 = DType("i32", 1, 4, numpy=np.dtype(np.int32))
q8_0 = DType("q8_0", 32, 34)
q4_0 = DType("q4_0", 32, 18)

FLOATS = (f32, f16, bf16)
CACHE_TYPES = (*FLOATS, q8_0, q4_0)
"""Those that `scatter_rows` can write f32 rows to, and that `attention` can read."""

ALL = (
    *FLOATS,
    i32,
    q8_0,
    q4_0,
    DType("q4_1", 32, 20),
    DType("q5_0", 32, 22),
    DType("q5_1", 32, 24),
    DType("q2_k", 256, 84),
    DType("q3_k", 256, 110),
    DType("q4_k", 256, 144),
    DType("q5_k", 256, 176),
    DType("q6_k", 256, 210),
    DType("tq1_0", 256, 54),
    DType("tq2_0", 256, 66),
    DType("mxfp4", 32, 17),
    DType("nvfp4", 64, 36),
    DType("iq2_xxs", 256, 66),
    DType("iq2_xs", 256, 74),
    DType("iq2_s", 256, 82),
    DType("iq3_xxs", 256, 98),
    DType("iq3_s", 256, 110),
    DType("iq1_s", 256, 50),
    DType("iq1_m", 256, 56),
    DType("iq4_nl", 32, 18),
    DType("iq4_xs", 256, 136),
)

_BY_NAME = {dtype.name: dtype for dtype in ALL}


def named(name: str) -> DType:
    """The type called `name`, in either case."""
    try:
        return _BY_NAME[name.lower()]
    except KeyError:
        raise InputError(f"unknown type {name!r}; the types are {', '.join(_BY_NAME)}") from None
