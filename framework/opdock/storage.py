"""The storage that tensors are views of. It is only declared here: a scheduler gives it memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from opdock import dtypes
from opdock.dlpack import SupportsDLPack, imported
from opdock.dtypes import Array, Bytes, DType
from opdock.errors import GraphError, InputError

MAX_RANK = 4

Values: TypeAlias = ArrayLike | SupportsDLPack

_CONVERTED_AT_ONCE = 1 << 22
_I32 = np.iinfo(np.int32)


def check_shape(what: str, dtype: DType, shape: tuple[int, ...]) -> None:
    if not isinstance(dtype, DType):
        raise GraphError(f"{what}: {dtype!r} is not one of opdock.dtypes")
    if not isinstance(shape, tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise GraphError(f"{what}: a shape is a tuple of non-negative ints, not {shape!r}")
    if not 1 <= len(shape) <= MAX_RANK:
        raise GraphError(f"{what}: shape {shape} must have 1 to {MAX_RANK} axes")
    if shape[-1] % dtype.block:
        raise GraphError(
            f"{what}: rows of {shape[-1]} are not whole {dtype.block}-blocks of {dtype}"
        )


def numbers(what: str, values: Values) -> Array:
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        try:
            return imported(what, values).values()
        except InputError as refusal:
            try:  # Some convert though they cannot be shared, as one on several devices does.
                values = np.asarray(values)
            except Exception:
                raise refusal from refusal.__cause__
            if values.dtype.kind not in "biuf":
                raise
    with contextlib.suppress(ValueError):
        if (array := np.asarray(values)).dtype.kind in "biuf":
            return array
    raise InputError(f"{what} must be a regular array of real numbers, not {values!r:.40}")


@dataclass(frozen=True, eq=False)
class Storage:
    """A contiguous array. A plain `Storage` is a temporary, which lives within one run."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    shared: ClassVar[bool] = False
    """Whether it outlives a plan, and is the same memory in every graph that names it."""

    def __post_init__(self) -> None:
        check_shape(self.name, self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    def _checked(self, given: Values) -> Array:
        """`given`, if it has this shape and storing it would at most round it."""
        if (
            type(given) is np.ndarray
            and given.dtype is self.dtype.numpy
            and given.shape == self.shape
        ):
            return given
        what = f"{type(self).__name__.lower()} {self.name!r}"
        values = numbers(what, given)
        if values.shape == self.shape:
            if self.dtype is not dtypes.i32 or values.dtype == np.int32 or not values.size:
                return values
            if values.dtype.kind != "f" and _I32.min <= values.min() and values.max() <= _I32.max:
                return values
        raise InputError(
            f"{what} is {self.dtype}{list(self.shape)}, "
            f"which cannot hold this {values.dtype}{list(values.shape)}"
        )


@dataclass(frozen=True, eq=False)
class Input(Storage):
    """An array that the caller gives for each run."""


@dataclass(frozen=True, eq=False)
class State(Storage):
    """A mutable array that a device keeps between runs, such as a KV cache. It starts undefined."""

    _: KW_ONLY
    device: int = 0
    """The index of its home among the scheduler's devices, unless a split gives it others."""
    pinned: bool = False
    """Whether it stays whole at that home under any split. A graph that writes it is not split."""

    shared: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Weight(Storage):
    """An immutable array, read when a device first needs it, and then shared by all plans."""

    source: Callable[[int, int], Bytes] = field(repr=False)
    """Gives the bytes of `[start:stop]` along the first axis."""

    shared: ClassVar[bool] = True

    @classmethod
    def from_array(cls, name: str, values: Values, dtype: DType = dtypes.f32) -> Weight:
        """A weight that holds a copy of `values`, rounded or quantized to `dtype`."""
        array = np.atleast_1d(numbers(name, values))
        check_shape(name, dtype, array.shape)
        return cls.from_bytes(name, dtype, array.shape, dtype.encode(array).copy())

    @classmethod
    def from_dlpack(cls, name: str, values: SupportsDLPack) -> Weight:
        """A weight that reads another library's array in place. The array must not change.

        It has the array's own type: f32, f16, bf16 or i32.
        """
        if not hasattr(values, "__dlpack__"):
            raise InputError(f"weight {name!r}: a {type(values).__name__} has no `__dlpack__`")
        is_numpy = isinstance(values, np.ndarray)
        array, is_bf16 = (values, False) if is_numpy else imported(f"weight {name!r}", values)
        rows = np.atleast_1d(np.asarray(array))
        plain = {x.numpy: x for x in dtypes.ALL if x.numpy is not None}
        if (dtype := dtypes.bf16 if is_bf16 else plain.get(rows.dtype)) is None:
            raise InputError(
                f"weight {name!r}: an array of {rows.dtype} cannot be shared, as it is not f32, "
                "f16, bf16 or i32; `Weight.from_array` converts it"
            )
        return cls(
            name, dtype, rows.shape, lambda a, b: np.ascontiguousarray(rows[a:b]).view(np.uint8)
        )

    @classmethod
    def from_bytes(cls, name: str, dtype: DType, shape: tuple[int, ...], data: Bytes) -> Weight:
        """A weight that reads `data`, which is in `dtype` already and must not change."""
        flat, row = data.reshape(-1), math.prod(shape[1:])
        return cls(
            name, dtype, shape, lambda a, b: flat[dtype.nbytes(a * row) : dtype.nbytes(b * row)]
        )

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        """The bytes of `[start:stop]`, as `[..., row bytes]`."""
        stop = self.shape[0] if stop is None else stop
        *outer, row = (stop - start, *self.shape[1:])
        data, shape = self.source(start, stop), (*outer, self.dtype.nbytes(row))
        if data.dtype != np.uint8 or data.size != math.prod(shape):
            raise GraphError(
                f"weight {self.name}: its source gave {data.size} of {data.dtype}, "
                f"not {math.prod(shape)} bytes"
            )
        return data.reshape(shape)

    def astype(self, dtype: DType) -> Weight:
        """The same values in another type, converted as they are read."""
        if dtype is self.dtype:
            return self

        row = math.prod(self.shape[1:])
        step = max(1, _CONVERTED_AT_ONCE // max(1, row))

        def source(start: int, stop: int) -> Bytes:
            data = np.empty(dtype.nbytes((stop - start) * row), np.uint8)
            for at in range(start, stop, step):
                part = dtype.encode(self.dtype.decode(self.read(at, min(at + step, stop))))
                data[dtype.nbytes((at - start) * row) :][: part.size] = part.reshape(-1)
            return data

        return Weight(self.name, dtype, self.shape, source)


class Constant(Weight):
    """A graph's own small weight. Each plan has a copy, which goes when the plan does."""

    shared: ClassVar[bool] = False
