"""Element types: four plain ones, and GGUF's block-quantized ones."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opdock.errors import InputError

__all__ = [
    "ALL",
    "CACHE_TYPES",
    "FLOATS",
    "HEADER",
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

_CHUNK = 1 << 16
"""How many elements are converted at a time, so that the temporaries stay in cache."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A type whose `block` consecutive elements along the last axis take `block_bytes` bytes."""

    name: str
    block: int
    block_bytes: int
    _: KW_ONLY
    id: int = -1
    """Since 1.1. ggml's number for the type, as GGUF stores it and kernels take it."""
    f16_scales: tuple[int, ...] = ()
    """Since 1.1. The byte offsets in a block of its f16 scale and an adjacent minimum, if any."""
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
        """Fill `target` by applying gguf's `function` to `source`. Both have a row for each block.

        A chunk of blocks goes to gguf as one long row, because it converts only 16 rows at a time.
        """
        import gguf  # Slow to import, and most commands never need it.

        kind, run = gguf.GGMLQuantizationType(self.id), _CHUNK // self.block
        for start in range(0, len(source), run):
            result = getattr(gguf, function)(source[start : start + run].reshape(1, -1), kind)
            target[start : start + run] = result.reshape(-1, target.shape[1])


f32 = DType("f32", 1, 4, id=0, numpy=np.dtype(np.float32))
f16 = DType("f16", 1, 2, id=1, numpy=np.dtype(np.float16))
bf16 = DType("bf16", 1, 2, id=30)
i32 = DType("i32", 1, 4, id=26, numpy=np.dtype(np.int32))
q8_0 = DType("q8_0", 32, 34, id=8, f16_scales=(0,))
q4_0 = DType("q4_0", 32, 18, id=2, f16_scales=(0,))

FLOATS = (f32, f16, bf16)
CACHE_TYPES = (*FLOATS, q8_0, q4_0)
"""The types that `scatter_rows` can write f32 rows to, and that `attention` can read."""

ALL = (
    *FLOATS,
    i32,
    q8_0,
    q4_0,
    DType("q4_1", 32, 20, id=3, f16_scales=(0, 2)),
    DType("q5_0", 32, 22, id=6, f16_scales=(0,)),
    DType("q5_1", 32, 24, id=7, f16_scales=(0, 2)),
    DType("q2_k", 256, 84, id=10, f16_scales=(80, 82)),
    DType("q3_k", 256, 110, id=11, f16_scales=(108,)),
    DType("q4_k", 256, 144, id=12, f16_scales=(0, 2)),
    DType("q5_k", 256, 176, id=13, f16_scales=(0, 2)),
    DType("q6_k", 256, 210, id=14, f16_scales=(208,)),
    DType("tq1_0", 256, 54, id=34, f16_scales=(52,)),
    DType("tq2_0", 256, 66, id=35, f16_scales=(64,)),
    DType("mxfp4", 32, 17, id=39),
    DType("nvfp4", 64, 36, id=40),
    DType("iq2_xxs", 256, 66, id=16, f16_scales=(0,)),
    DType("iq2_xs", 256, 74, id=17, f16_scales=(0,)),
    DType("iq2_s", 256, 82, id=22, f16_scales=(0,)),
    DType("iq3_xxs", 256, 98, id=18, f16_scales=(0,)),
    DType("iq3_s", 256, 110, id=21, f16_scales=(0,)),
    DType("iq1_s", 256, 50, id=19, f16_scales=(0,)),
    DType("iq1_m", 256, 56, id=29),
    DType("iq4_nl", 32, 18, id=20, f16_scales=(0,)),
    DType("iq4_xs", 256, 136, id=23, f16_scales=(0,)),
)
"""Every type. After a change, run `python framework/generate_headers.py` to update `HEADER`."""

HEADER = Path(__file__).parent / "include" / "opdock_types.h"
"""Each type's id and block sizes as macros, for kernels in C, C++, CUDA, OpenCL C or GLSL."""

_BY_NAME = {dtype.name: dtype for dtype in ALL}


def named(name: str) -> DType:
    """The type called `name`, in either case."""
    try:
        return _BY_NAME[name.lower()]
    except KeyError:
        raise InputError(f"unknown type {name!r}; the types are {', '.join(_BY_NAME)}") from None
