"""Weights in the form that one device holds them: converted, split and packed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from opdock.backend import Buffer
from opdock.dtypes import Bytes
from opdock.errors import DeviceError
from opdock.graph import Node
from opdock.steps import Packing, Step, View
from opdock.storage import State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Piece(Storage):
    """The rows of `weight` from `start` on, as `dtype`, perhaps in a device's own layout."""

    weight: Weight
    start: int
    packing: Packing | None

    @property
    def nbytes(self) -> int:
        return self.packing.size if self.packing else super().nbytes

    @property
    def form(self) -> Hashable:
        """A key that tells the pieces of one weight apart, and does not keep the weight alive."""
        return self.dtype, self.start, self.shape, self.packing

    def read(self) -> Bytes:
        return self.weight.astype(self.dtype).read(self.start, self.start + self.shape[0])


@dataclass(frozen=True)
class Unallocated(Buffer):
    """Stands for a tensor's buffer until memory is planned."""

    storage: Storage

    def write(self, offset: int, data: Bytes) -> None:
        raise DeviceError("a buffer was written before memory was planned")

    def read(self, offset: int, size: int) -> Bytes:
        raise DeviceError("a buffer was read before memory was planned")

    def close(self) -> None:
        raise DeviceError("a buffer was closed before memory was planned")


Locate = Callable[[Storage], tuple[Buffer, int]]

_placeholders: WeakValueDictionary[Storage, Unallocated] = WeakValueDictionary()


def unallocated(storage: Storage) -> tuple[Buffer, int]:
    """The same placeholder for all views of a storage, so that a device can tell that they meet."""
    if (buffer := _placeholders.get(storage)) is None:
        buffer = _placeholders[storage] = Unallocated(storage)
    return buffer, 0


def to_view(tensor: Tensor, locate: Locate = unallocated) -> View:
    storage, dtype = tensor.storage, tensor.dtype
    buffer, start = locate(storage)
    packing = storage.packing if isinstance(storage, Piece) else None
    offset = start + dtype.nbytes(tensor.offset)
    return View(buffer, offset, dtype, tensor.shape, tensor.strides, packing=packing)


def to_step(
    node: Node,
    locate: Locate = unallocated,
    workspace: Tensor | None = None,
    group: int | None = None,
) -> Step:
    def views(tensors: tuple[Tensor, ...]) -> tuple[View, ...]:
        return tuple(to_view(tensor, locate) for tensor in tensors)

    tables = tuple(map(views, node.tables))
    scratch = None if workspace is None else to_view(workspace, locate)
    named = (t.storage for t in node.tensors() if isinstance(t.storage, Piece | State))
    label = ", ".join({storage.name: None for storage in named})
    operands = tables, views(node.inputs), views(node.outputs)
    return Step(node.op, *operands, node.attrs, workspace=scratch, group=group, label=label)
