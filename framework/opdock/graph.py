"""The graph builder. A graph is a list of op calls, which take effect in the order made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock import dtypes
from opdock.dtypes import DType
from opdock.errors import GraphError
from opdock.storage import Constant, Input, Storage, Values, Weight
from opdock.tensor import Tensor, dense_strides

if TYPE_CHECKING:
    from opdock.ops import Op


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an op. Each table is a tuple of segments."""

    op: Op
    tables: tuple[tuple[Tensor, ...], ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    device: int | None = None
    """The index of the device that a split chose for it, if any."""
    scope: str = ""
    """The name of the `Graph.scope` in which it was made."""

    def __str__(self) -> str:
        operands = [*(table[0] for table in self.tables), *self.inputs]
        return f"{self.op.name}({', '.join(map(str, operands))})"

    def _segments(self) -> tuple[Tensor, ...]:
        return sum(self.tables, ())

    def reads(self) -> tuple[Tensor, ...]:
        return self._segments() + self.inputs if self.op.reads_tables else self.inputs

    def writes(self) -> tuple[Tensor, ...]:
        return self._segments() + self.outputs if self.op.writes_tables else self.outputs

    def tensors(self) -> tuple[Tensor, ...]:
        return self._segments() + self.inputs + self.outputs

    def _map(self, change: Callable[[Tensor], Tensor]) -> Node:
        tables = tuple(tuple(map(change, table)) for table in self.tables)
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        return Node(self.op, tables, inputs, outputs, self.attrs, self.device, self.scope)


class Graph:
    """Declare inputs, weights and state here, call `opdock.ops` on them, and name the outputs."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        """The calls so far. Like `inputs` and `outputs`, it is only for reading."""
        self.inputs: dict[str, Storage] = {}
        self.outputs: dict[str, Tensor] = {}
        self._lazy_outputs: set[str] = set()
        self._constants: dict[tuple[DType, tuple[int, ...], bytes], Weight] = {}
        self._unwritten: set[Storage] = set()
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the calls made in this block, as `layer 3`, for profiles. The innermost counts."""
        outer, self._scope = self._scope, name
        try:
            yield
        finally:
            self._scope = outer

    def input(self, name: str, dtype: DType, shape: Sequence[int]) -> Tensor:
        """An array of f32, f16 or i32 that each run is given under `name`."""
        if name in self.inputs:
            raise GraphError(f"the graph already has an input named {name!r}")
        storage = Input(name, dtype, _as_tuple(shape))
        if dtype.numpy is None:
            raise GraphError(f"input {name!r}: {dtype} is for weights and state only")
        self.inputs[name] = storage
        return self.tensor(storage)

    def tensor(self, storage: Storage) -> Tensor:
        """A view of all of a `Weight` or a `State`."""
        if not isinstance(storage, Storage):
            raise GraphError(f"expected a Weight or a State, not {type(storage).__name__}")
        return Tensor(self, storage, storage.shape, dense_strides(storage.shape))

    def constant(self, values: Values, dtype: DType = dtypes.f32) -> Tensor:
        """A small weight. Equal constants are stored once."""
        weight = Constant.from_array("constant", values, dtype)
        key = (dtype, weight.shape, weight.read().tobytes())
        return self.tensor(self._constants.setdefault(key, weight))

    def arange(self, stop: int) -> Tensor:
        """The i32 constant `[0, 1, ..., stop - 1]`."""
        return self.constant(np.arange(stop), dtypes.i32)

    def empty(self, dtype: DType, shape: Sequence[int], name: str = "temporary") -> Tensor:
        """A temporary for ops to fill through `out=`."""
        storage = Storage(name, dtype, _as_tuple(shape))
        if storage.nbytes:
            self._unwritten.add(storage)
        return self.tensor(storage)

    def output(self, name: str, tensor: Tensor, *, lazy: bool = False) -> None:
        """Return `tensor` from each run, as it stands when the run ends.

        A `lazy` one is left out of `Run.result`, and stays on its device until `Run.read` wants it.
        """
        if name in self.outputs:
            raise GraphError(f"the graph already has an output named {name!r}")
        self._check_readable(f"output {name!r}", tensor)
        if tensor.dtype.numpy is None:
            raise GraphError(f"output {name!r}: copy {tensor} to f32 first")
        self.outputs[name] = tensor
        if lazy:
            self._lazy_outputs.add(name)

    def _add(self, node: Node) -> None:
        """Append a call, if it reads and writes what it may. Its op has checked the rest."""
        name, reads, writes = node.op.name, node.reads(), node.writes()
        for tensor in reads:
            self._check_readable(name, tensor)
        for tensor in (*reads, *writes):
            if tensor._transposes_blocks:
                raise GraphError(f"{name}: {tensor} is blocks transposed, which only `@` can read")
        in_place = {node.inputs[index] for index in node.op.in_place}
        for at, target in enumerate(writes):
            if target.graph is not self:
                raise GraphError(f"{name}: {target} belongs to another graph")
            if isinstance(target.storage, Input | Weight):
                raise GraphError(
                    f"{name}: cannot write to {target.storage.name}, which is read-only"
                )
            if target._repeats:
                raise GraphError(f"{name}: cannot write to {target}, whose elements repeat")
            for other in (*(node.inputs if node.op.writes_tables else reads), *writes[:at]):
                if other.storage is target.storage and target._overlaps(other):
                    if other not in in_place:
                        raise GraphError(f"{name}: its output may not overlap operand {other}")
                    if not target._same_view(other):
                        raise GraphError(f"{name}: its output partly overlaps operand {other}")
        self._unwritten.difference_update(target.storage for target in writes)
        self.nodes.append(node)

    def _check_readable(self, reader: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise GraphError(f"{reader}: expected a tensor, not {type(tensor).__name__}")
        if tensor.graph is not self:
            raise GraphError(f"{reader}: {tensor} belongs to another graph")
        if tensor.storage in self._unwritten and tensor.size:
            raise GraphError(f"{reader}: {tensor} is read before anything writes it")


def _as_tuple(shape: Sequence[int]) -> tuple[int, ...]:
    """A sequence as a tuple. Anything else is left for the storage to refuse."""
    return tuple(shape) if isinstance(shape, Sequence) else shape
