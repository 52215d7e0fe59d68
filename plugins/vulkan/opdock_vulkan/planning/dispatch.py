"""What planning gives: dispatches of kernels, with arguments by the names that the shaders use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from opdock import DType
from opdock.backend import Precision, Step, View
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.spirv import readable_types

STRIP = 16
"""The elements that a kernel decodes at once."""
ELEMENT_WORK = 32
"""What moving one element costs, in multiply-adds."""
MOST_TURNS = 1 << 15
"""The most loop iterations that planning gives a thread. It is half of what lavapipe allows."""

_EACH_THREADS = 128
_WORKSPACE_ALIGNMENT = 256


class UnsupportedError(Exception):
    """The kernels cannot run the step, for the reason in the message."""


@dataclass(frozen=True)
class Kernel:
    """A shader, with values for its specialization constants."""

    name: str
    constants: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, name: str, **constants: int) -> Kernel:
        return cls(name, tuple(constants.items()))

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.constants)})"


@dataclass(frozen=True)
class Table:
    segments: tuple[View, ...]
    """The table's segments, each with three axes."""
    written: bool = False


Argument: TypeAlias = View | Table | tuple[int, ...] | int | float


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    groups: int
    work: int
    """An estimate of the most multiply-adds that one workgroup does."""
    arguments: Mapping[str, Argument]


@dataclass
class Plan:
    """One step's dispatches, as they are being planned."""

    step: Step
    abilities: Abilities
    dispatches: list[Dispatch] = field(default_factory=list)
    precision: Precision = field(default_factory=Precision)
    workspace: int = 0

    def add(self, kernel: Kernel, groups: int, work: int, /, **arguments: Argument) -> None:
        if groups:
            self.dispatches.append(Dispatch(kernel, groups, max(1, work), arguments))

    def each(
        self, kernel: Kernel, shape: tuple[int, ...], work: int = 1, /, **arguments: Argument
    ) -> None:
        """Add a kernel of each.glsl, in which a thread moves about `work` elements."""
        groups = ceil_div(math.prod(shape), _EACH_THREADS)
        self.add(kernel, groups, _EACH_THREADS * ELEMENT_WORK * work, shape=shape, **arguments)

    def scratch(self, dtype: DType, *shape: int) -> View:
        """A new dense array in the workspace. Before memory is planned, it lies nowhere real."""
        home = self.step.workspace or self.step.writes[0]
        start = self.workspace + -self.workspace % _WORKSPACE_ALIGNMENT
        self.workspace = start + dtype.nbytes(math.prod(shape))
        return View.dense(home.buffer, home.offset + start, dtype, shape)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    """Round up to a power of two, so that a specialization constant makes few pipelines."""
    return 1 << max(least - 1, 0).bit_length()


def type_id(view: View) -> int:
    """The id of an operand's type, or an `UnsupportedError` if the kernels cannot read it."""
    if view.offset % math.gcd(view.dtype.block_bytes, 16):
        raise UnsupportedError(f"its {view.dtype} operand does not start at a whole block")
    if view.dtype not in readable_types():
        raise UnsupportedError(f"no kernel reads {view.dtype}")
    return view.dtype.id


def wide(*views: View) -> bool:
    """Whether each row is whole strips that load 16 bytes at a time, or else is of blocks."""
    return all(
        view.dtype.block > 1
        or (
            view.strides[-1] == 1
            and view.shape[-1] % STRIP == 0
            and all(n % 16 == 0 for n in (view.offset, *_used_strides(view)))
        )
        for view in views
    )


def pieces(extent: int, size: int) -> Iterator[range]:
    """`range(extent)` in pieces of `size`. An empty extent is one empty piece."""
    return (range(at, min(at + size, extent)) for at in range(0, max(extent, 1), size))


def cut(view: View, axis: int, part: range) -> View:
    """`part` of an axis. Along the last, it must be whole blocks."""
    shape = list(view.shape)
    shape[axis] = len(part)
    offset = view.offset + view.dtype.nbytes(part.start * view.strides[axis])
    return replace(view, offset=offset, shape=tuple(shape))


def with_heads(view: View) -> View:
    """[rows, elements] as [rows, 1, elements]."""
    if len(view.shape) == 3:
        return view
    (rows, size), (row_stride, stride) = view.shape, view.strides
    return replace(view, shape=(rows, 1, size), strides=(row_stride, 0, stride))


def _used_strides(view: View) -> Iterator[int]:
    outer = zip(view.byte_strides[:-1], view.shape[:-1], strict=True)
    return (stride for stride, extent in outer if extent > 1)
