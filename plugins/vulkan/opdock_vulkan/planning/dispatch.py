"""What planning gives: dispatches of kernels, with arguments by the names that the shaders use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from opdock import DType
from opdock.backend import Precision, Step, View
from opdock.dtypes import i32
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.spirv import readable_types

STRIP = 16
"""The elements that a kernel decodes at once."""
OCTET = 8
"""The f16 elements in 16 bytes."""
ELEMENT_WORK = 32
"""What moving one element costs, in multiply-adds."""
MOST_TURNS = 1 << 15
"""The most loop iterations that planning gives a thread. It is half of what lavapipe allows."""
INT8_BLOCK = 32
"""The int8 activations that have one scale."""

_VALUES_PER_CODES_WORD, _VALUES_PER_FACTORS_WORD = 4, 8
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


@dataclass(frozen=True)
class Address:
    """A view that takes no descriptor: a `Segment` of table.glsl."""

    view: View
    written: bool = False


Argument: TypeAlias = (
    "View | Address | Table | tuple[int, ...] | int | float | list[dict[str, Argument]]"
)
"""A list fills the array of structures with which a shader's arguments may end."""


@dataclass(frozen=True)
class Int8Rows:
    """A matmul's activations in the format of quantizing.glsl, as i32 with the same outer axes."""

    codes: View
    factors: View

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"int8_codes": self.codes, "int8_factors": self.factors}

    def map(self, change: Callable[[View], View]) -> Int8Rows:
        return Int8Rows(change(self.codes), change(self.factors))

    def flat(self) -> Int8Rows:
        """Its distinct rows, end to end."""
        return self.map(
            lambda x: View.dense(x.buffer, x.offset, i32, [math.prod(distinct_rows(x).shape)])
        )

    def cut(self, axis: int, part: range) -> Int8Rows:
        """`part` of an axis of the activations. Along axis -1, it must be whole blocks."""
        if axis != -1:
            return self.map(lambda view: cut(view, axis, part))
        sizes = _VALUES_PER_CODES_WORD, _VALUES_PER_FACTORS_WORD
        codes, factors = (range(part.start // n, part.stop // n) for n in sizes)
        return Int8Rows(cut(self.codes, -1, codes), cut(self.factors, -1, factors))


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    groups: int
    work: int
    """An estimate of the most multiply-adds that one workgroup does."""
    arguments: Mapping[str, Argument]


class Unit(NamedTuple):
    """One step of a program, or several that run as one."""

    steps: tuple[int, ...]
    dispatches: list[Dispatch]


@dataclass
class Plan:
    """One step's dispatches, as they are being planned."""

    step: Step
    abilities: Abilities
    dispatches: list[Dispatch] = field(default_factory=list)
    precision: Precision = field(default_factory=Precision)
    workspace: int = 0
    int8_input: Int8Rows | None = None
    """Where a matmul reads its activations. They are quantized before its dispatches run."""
    f16_input: tuple[View, View] | None = None
    """A tiled matmul's activations as f16, with their marks, once a dispatch has made them."""
    int8_output: Int8Rows | None = None
    """Where later matmuls want the step's result, until its planner takes that on."""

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

    def scratch_rows(self, a: View, dtype: DType, size: int) -> View:
        """A row of the workspace for each row of `a`. One that is broadcast is stored once."""
        outer = distinct_rows(a).shape[:-1]
        dense = self.scratch(dtype, *outer, size)
        steps = zip(dense.strides[:-1], outer, strict=True)
        strides = (stride * (extent > 1) for stride, extent in steps)
        return replace(dense, shape=(*a.shape[:-1], size), strides=(*strides, 1))

    def quantized(self, a: View) -> Int8Rows:
        """The matmul's activations as int8."""
        self.precision = Precision("int8", INT8_BLOCK)
        if self.int8_input is None:
            sizes = _VALUES_PER_CODES_WORD, _VALUES_PER_FACTORS_WORD
            self.int8_input = Int8Rows(
                *(self.scratch_rows(a, i32, a.shape[-1] // n) for n in sizes)
            )
        return self.int8_input

    def take_int8_output(self, unit: int) -> Int8Rows | None:
        """Take on writing the result as int8 too, if it is wanted and each `unit` is whole blocks.

        It comes as one flat row.
        """
        if unit % INT8_BLOCK:
            return None
        taken, self.int8_output = self.int8_output, None
        return taken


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


def packed(*views: View) -> bool:
    """The constant PACKED of blocks.glsl."""
    return any(view.packing for view in views)


def wide(*views: View, unit: int = STRIP) -> bool:
    """Whether each row is whole `unit`s that load 16 bytes at a time, or else is of blocks."""
    return all(
        view.dtype.block > 1
        or (
            view.strides[-1] == 1
            and view.shape[-1] % unit == 0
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
    assert not view.packing or len(part) == shape[axis]
    shape[axis] = len(part)
    offset = view.offset + view.dtype.nbytes(part.start * view.strides[axis])
    return replace(view, offset=offset, shape=tuple(shape))


def distinct_rows(view: View) -> View:
    """Without the repeats of its broadcast outer axes."""
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    outer = (extent if stride else 1 for extent, stride in axes)
    return replace(view, shape=(*outer, view.shape[-1]))


def with_heads(view: View) -> View:
    """[rows, elements] as [rows, 1, elements]."""
    if len(view.shape) == 3:
        return view
    (rows, size), (row_stride, stride) = view.shape, view.strides
    return replace(view, shape=(rows, 1, size), strides=(row_stride, 0, stride))


def _used_strides(view: View) -> Iterator[int]:
    outer = zip(view.byte_strides[:-1], view.shape[:-1], strict=True)
    return (stride for stride, extent in outer if extent > 1)
