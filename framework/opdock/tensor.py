"""Tensors: strided views of storage. Reshaping, slicing and transposing them runs no kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Number
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np

from opdock.dtypes import DType, f32, i32
from opdock.errors import GraphError
from opdock.storage import Storage, check_shape

if TYPE_CHECKING:
    from opdock.graph import Graph

Index: TypeAlias = int | slice | EllipsisType | None

_INDEX_TYPES = (int, np.integer, EllipsisType, NoneType)
_OVERLAP_EFFORT = 100_000


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(strides[::-1])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A view of `storage` within `graph`. Strides and the offset count elements.

    Its operators add calls to the graph, and `==` is one of them. Use `is` to tell tensors apart.
    """

    graph: Graph
    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        if self.strides == (dense := dense_strides(self.shape)) or not self.size:
            return True
        axes = zip(self.shape, self.strides, dense, strict=True)
        return all(n == 1 or mine == theirs for n, mine, theirs in axes)

    @property
    def mT(self) -> Tensor:  # noqa: N802 (NumPy's name)
        """The last two axes swapped. Only `@` can read such a view of a block type."""
        if len(self.shape) < 2:
            raise GraphError(f"mT: {self} has only one axis")
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The axes reversed."""
        return self.mT if len(self.shape) == 2 else self.transpose()

    @property
    def _transposes_blocks(self) -> bool:
        return self.dtype.block > 1 and self.strides[-1] != 1

    @property
    def _whole(self) -> bool:
        """Whether it is all of its storage, in order."""
        return self.size == math.prod(self.storage.shape) and self.contiguous

    @property
    def _is_storage(self) -> bool:
        """Whether it is all of its storage, in order and in the storage's own shape."""
        return self.shape == self.storage.shape and self.contiguous

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        """Any view of the same storage, starting `offset` elements after this one."""
        shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
        what, block = f"a view of {self}", self.dtype.block
        check_shape(what, self.dtype, shape)
        if len(strides) != len(shape) or min(strides) < 0:
            raise GraphError(f"{what}: shape {shape} cannot have strides {strides}")
        if 0 in shape:
            return Tensor(self.graph, self.storage, shape, dense_strides(shape))
        offset = self.offset + operator.index(offset)
        if offset < 0 or offset + span(shape, strides) > math.prod(self.storage.shape):
            raise GraphError(f"{what} reaches outside its storage")
        if block > 1 and (strides[-1] != 1 or any(n % block for n in (offset, *strides[:-1]))):
            raise GraphError(f"{what} cuts through its {block}-element blocks")
        return Tensor(self.graph, self.storage, shape, strides, offset)

    def reshape(self, *shape: int) -> Tensor:
        """The same elements in another shape. One extent may be -1. It never copies."""
        if not all(isinstance(n, int | np.integer) for n in shape):
            raise GraphError(f"reshape takes each extent as an int of its own, not {shape}")
        known = math.prod(n for n in shape if n != -1)
        if shape.count(-1) == 1 and known:
            shape = tuple(self.size // known if n == -1 else n for n in shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise GraphError(f"reshape: {self} cannot become {list(shape)}")
        if self.contiguous:
            return self.as_strided(shape, dense_strides(shape))
        # Merge the old axes into evenly spaced runs, then cut the new ones from those.
        runs: list[tuple[int, int]] = []
        for n, stride in zip(self.shape, self.strides, strict=True):
            if n > 1:
                merges = runs and runs[-1][1] == n * stride
                runs.append((n * runs.pop()[0] if merges else n, stride))
        strides, left, stride = [], 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, stride = runs.pop()
            if left % n:
                raise GraphError(
                    f"reshape: this strided {self} needs a copy to become {list(shape)}"
                )
            strides.append(stride)
            left, stride = left // n, stride * n
        return self.as_strided(shape, strides[::-1])

    def transpose(self, *axes: int) -> Tensor:
        """Permute the axes. With no arguments, reverse them."""
        every = list(range(len(self.shape)))
        order = list(axes) or every[::-1]
        if sorted(order) != every:
            raise GraphError(f"transpose: {axes} is not an order of the axes of {self}")
        return self.as_strided([self.shape[a] for a in order], [self.strides[a] for a in order])

    def broadcast_to(self, *shape: int) -> Tensor:
        if shape == self.shape:
            return self
        new = len(shape) - len(self.shape)
        if new < 0 or any(n not in (1, to) for n, to in zip(self.shape, shape[new:], strict=True)):
            raise GraphError(f"{self} does not broadcast to {list(shape)}")
        kept = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * new + kept)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's basic indexing, with positive steps."""
        items = list(key) if isinstance(key, tuple) else [key]
        parts = (p for i in items for p in ((i.start, i.stop, i.step) if type(i) is slice else [i]))
        if not all(isinstance(part, _INDEX_TYPES) for part in parts):
            raise GraphError(f"{self} takes only ints and slices as indices; see gather_rows")
        spare = len(self.shape) - sum(item is not None and item is not ... for item in items)
        if spare < 0 or items.count(...) > 1:
            raise GraphError(f"too many indices for {self}")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * spare
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset = [], [], 0
        for item in items:
            n, stride = (1, 0) if item is None else next(axes)
            if isinstance(item, int | np.integer):
                if not -n <= item < n:
                    raise GraphError(f"index {item} is out of range for {self}")
                offset += item % n * stride
                continue
            cut = item if isinstance(item, slice) else slice(None)
            if cut.step is not None and cut.step < 1:
                raise GraphError(f"a slice of {self} needs a positive step")
            taken = range(n)[cut]
            shape.append(len(taken))
            strides.append(stride * taken.step)
            offset += stride * taken.start
        return self.as_strided(shape, strides, offset)

    def _same_view(self, other: Tensor) -> bool:
        """Whether every element of `other` is the element of `self` at the same index."""
        if (self.storage, self.offset, self.shape) != (other.storage, other.offset, other.shape):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(n == 1 or mine == theirs for n, mine, theirs in axes)

    def _overlaps(self, other: Tensor) -> bool:
        """Whether they share an element. Where that is too hard to decide, they do."""
        if self.storage is not other.storage or not (self.size and other.size):
            return False
        arrays = self._dummy_array(), other._dummy_array()
        try:
            return np.shares_memory(*arrays, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    @property
    def _repeats(self) -> bool:
        """Whether two indices may name one element, as in a broadcast."""
        extent = 0
        for stride, n in sorted(zip(self.strides, self.shape, strict=True)):
            if n > 1 and stride <= extent:
                return bool(self.size)
            extent += stride * (n - 1)
        return False

    def _dummy_array(self) -> np.ndarray:
        """An array of bytes with this layout and no memory behind it. Never read it."""
        strided = np.lib.stride_tricks.as_strided
        return strided(strided(_ORIGIN, (self.offset + 1,), (1,))[-1:], self.shape, self.strides)

    def _binary(self, kind: str, a: Tensor | float, b: Tensor | float) -> Tensor:
        from opdock.ops import binary  # Ops are declared in terms of tensors.

        return binary(kind, a, b)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._binary("add", self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._binary("sub", self, other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._binary("mul", self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._binary("div", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return self._binary("sub", other, self)

    def __rtruediv__(self, other: float) -> Tensor:
        return self._binary("div", other, self)

    def __neg__(self) -> Tensor:
        from opdock.ops import unary

        return 0 - self if self.dtype is i32 else unary("neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return _matmul(other, self)

    def __eq__(self, other: Tensor | float) -> Tensor:  # type: ignore[override]
        return self._binary("eq", self, other) if _has_elements(other) else NotImplemented

    def __ne__(self, other: Tensor | float) -> Tensor:  # type: ignore[override]
        return (self == other) == 0 if _has_elements(other) else NotImplemented

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self._binary("lt", self, other)

    def __le__(self, other: Tensor | float) -> Tensor:
        return self._binary("le", self, other)

    def __gt__(self, other: Tensor | float) -> Tensor:
        return self._binary("lt", other, self)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return self._binary("le", other, self)

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"{self} is neither true nor false, since it has no values until its graph runs: "
            "use `ops.where` to choose by its elements, and `is` or `is None` to test for a tensor"
        )

    __hash__ = object.__hash__
    __radd__ = __add__
    __rmul__ = __mul__
    __array_ufunc__ = None  # A NumPy scalar on the left defers to the methods above.


def _has_elements(x: object) -> bool:
    """Whether `tensor == x` asks about elements, so that a plain False would mislead."""
    is_array = hasattr(x, "__array__") or hasattr(x, "__dlpack__")
    return is_array or isinstance(x, Tensor | Storage | Number | list | tuple | range)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `a @ b`. Two vectors give one element, since a tensor has at least one axis."""
    from opdock.ops import copy, matmul

    for operand in a, b:
        matmul.operand("each side of @", operand)
    a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1
    rows, columns = a[None] if a_is_vector else a, b[None] if b_is_vector else b.mT
    if rows.shape[-1] != columns.shape[-1]:
        matmul.fail(f"{a} @ {b} has rows of {rows.shape[-1]} but columns of {columns.shape[-1]}")
    if rows._transposes_blocks or columns._transposes_blocks:
        matmul.fail(
            f"{a} @ {b} must sum along the blocks of a weight `w`, as `x @ w.T` and `w @ x` do; "
            "otherwise copy it to f32 first"
        )
    if f32 not in (a.dtype, b.dtype) or i32 in (a.dtype, b.dtype):
        matmul.fail(f"{a} @ {b} needs f32 on one side, and a float or block type on the other")
    if a.dtype is f32:
        product = matmul(rows, columns)
    else:  # Only the op's second operand may be stored in a narrower type.
        product = matmul(columns, rows).mT
        product = product if product.contiguous else copy(product)
    if a_is_vector:
        product = product[..., 0, :]
    return product[..., 0] if b_is_vector and len(product.shape) > 1 else product


_ORIGIN = np.zeros(1, np.uint8)
