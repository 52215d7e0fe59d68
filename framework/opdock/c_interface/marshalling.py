"""Writes steps as the structs of opdock.h.

A plan has hundreds of steps, and each is written three times: for `supports`, `fuse` and `compile`.
A model's layers repeat, so each struct starts as a copy of a cached one that lacks only addresses.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_void_p, sizeof
from numbers import Real
from typing import Any

from opdock.c_interface import abi, ids
from opdock.dataflow import Dataflow, Value, dataflows
from opdock.dtypes import DType
from opdock.errors import DeviceError
from opdock.interface import Buffer
from opdock.ops import Op
from opdock.steps import Packing, Step, View

Place = tuple[c_void_p | None, int | None, int]
"""A buffer's handle or else its address on the host, and its size."""

_UNPLANNED: Place = None, None, sys.maxsize
_POINTER = sizeof(c_void_p)


class Structs:
    """Owns the structs that it writes. Each address that it gives is valid while it lives."""

    def __init__(self, locate: Callable[[Buffer], Place] | None = None) -> None:
        """Without `locate`, buffers are placeholders."""
        self.buffers: list[Buffer] = []
        """Those that the views lie in, by their `buffer_id`."""
        self.memory: list[object] = []
        self._locate = locate
        self._places: dict[int, tuple[int, Place]] = {}
        self._values: dict[Value, int] = {}
        self._last_views: list[int] = []

    def steps(self, steps: Sequence[Step], *, with_values: bool = False) -> int:
        """An `opdock_steps`."""
        if not with_values:
            return self.array([*map(self.step, steps)])
        flows = enumerate(dataflows(steps))
        return self.array([self.step(step, flow, at) for at, flow in flows for step in flow])

    def step(self, step: Step, flow: Dataflow | None = None, graph: int = 0) -> int:
        views = self._last_views = [self.view(view, flow) for view in step.views]
        model, its_memory = _step(step.op, step.mandatory, *step.attrs.items())
        self.memory += model, its_memory
        struct, at = abi.Step.from_buffer_copy(model), self.array(views)
        if step.tables:
            tables, access = [], (step.op.reads_tables, step.op.writes_tables)
            for segments in step.tables:
                tables.append(self.keep(abi.Table.of(at, len(segments), *access)))
                at += len(segments) * _POINTER
            struct.tables, struct.table_count = self.array(tables), len(tables)
        struct.inputs, struct.input_count = at, len(step.inputs)
        struct.outputs, struct.output_count = at + len(step.inputs) * _POINTER, len(step.outputs)
        if step.workspace:
            struct.workspace = views[-1]
        if step.label:
            struct.label = step.label.encode(errors="replace")
        struct.group, struct.graph = -1 if step.group is None else step.group, graph
        return self.keep(struct)

    def step_and_view(self, step: Step, view: View) -> tuple[int, int]:
        """A step, and the struct of one of its own views, which the library knows by address."""
        return self.step(step), self._last_views[step.views.index(view)]

    def view(self, view: View, flow: Dataflow | None = None) -> int:
        if (known := self._places.get(id(buffer := view.buffer))) is None:
            place = self._locate(buffer) if self._locate else _UNPLANNED
            known = self._places[id(buffer)] = len(self.buffers), place
            self.buffers.append(buffer)
        model = _view(view.dtype, view.shape, view.strides, view.packing)
        struct, offset = abi.View.from_buffer_copy(model), view.offset
        struct.buffer_id, (handle, address, room) = known
        struct.offset = offset
        if model.size and not 0 <= offset <= room - model.size:
            raise DeviceError("a step reaches outside its buffer")
        if address:
            struct.data = address + offset
        elif handle is not None:
            struct.buffer = handle.value
        if flow is not None:
            struct.value = self._value(flow.value(view))
        self.memory += model, struct
        return addressof(struct)

    def array(self, addresses: Sequence[int]) -> int:
        """An array of pointers."""
        return self.keep(_pointers(len(addresses))(*addresses))

    def keep(self, struct: Any) -> int:
        self.memory.append(struct)
        return addressof(struct)

    def _value(self, value: Value) -> int:
        if value not in self._values:
            flags = value.live_in, value.live_out, value.constant
            self._values[value] = self.keep(abi.Value.of(self.view(value.whole), *flags))
        return self._values[value]


def has_plain_attrs(step: Step) -> bool:
    """Whether C can be given them. Another package's op may have attributes of any type."""
    return step.op in ids.OPS or all(isinstance(x, str | Real) for x in step.attrs.values())


@functools.lru_cache(64)
def _pointers(count: int) -> Any:
    """Making an array's type takes ten times as long as making the array."""
    return c_void_p * count


@functools.lru_cache(256)
def _view(
    dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], packing: Packing | None
) -> abi.View:
    view = View(None, 0, dtype, shape, strides, packing=packing)  # type: ignore[arg-type]
    struct = abi.View.of()
    struct.size, struct.type, struct.rank = view.end, dtype.id, len(shape)
    struct.shape, struct.byte_strides = shape, view.byte_strides
    struct.packing = packing and packing.name.encode()
    return struct


@functools.lru_cache(256)
def _step(op: Op, mandatory: bool, *attrs: tuple[str, Any]) -> tuple[abi.Step, Structs]:
    struct = abi.Step.of(ids.OPS.get(op, ids.OTHER_OP), mandatory, op.name.encode(), b"")
    structs = Structs()
    struct.attrs = structs.keep(own := abi.Attrs.of())
    if op in ids.OPS:
        for name, value in {**_defaults(op), **dict(attrs)}.items():
            setattr(own, name, ids.KINDS[value] if isinstance(value, str) else value)
    else:
        named = [structs.keep(_named_attr(*each)) for each in attrs]
        struct.named_attrs, struct.named_attr_count = structs.array(named), len(named)
    return struct, structs


def _defaults(op: Op) -> Mapping[str, Any]:
    """Those of its later attributes, which a step leaves out."""
    later = [
        name for name in op.additions if isinstance(name, str) and name not in op.optional_inputs
    ]
    return {name: inspect.signature(op).parameters[name].default for name in later}


def _named_attr(name: str, value: str | float) -> abi.NamedAttr:
    fields = (value.encode(), 0) if isinstance(value, str) else (None, value)
    return abi.NamedAttr.of(name.encode(), *fields)
