"""Placement: give each call to a device, whole, with converted weights, or decomposed."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeVar

from opdock import ops
from opdock.backend import Declined, Device, DeviceInfo, Supported
from opdock.dtypes import DType, f32, i32
from opdock.errors import GraphError, OutOfMemoryError
from opdock.graph import Graph, Node
from opdock.scheduling.pieces import Piece, to_step, to_view
from opdock.splitting.base import AllReduce
from opdock.splitting.shards import narrow, put
from opdock.splitting.slicing import slicing_by_weight
from opdock.steps import Packing
from opdock.storage import State, Storage, Weight
from opdock.tensor import Tensor, dense_strides, span

TILE_BYTES = 32 << 20
"""The most that a decomposition may put in one temporary, unless an operand is larger."""
MAX_DEPTH = 16

NoteKind: TypeAlias = Literal["decomposed", "converted", "split", "fallback"]


@dataclass(frozen=True)
class Placed:
    """A call that a device has accepted."""

    node: Node
    device: int
    support: Supported
    workspace: Tensor | None
    group: int | None = None

    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.node.tensors(), *([self.workspace] if self.workspace else []))


@dataclass(frozen=True)
class Note:
    """A way in which an op does not run as written on its preferred device."""

    kind: NoteKind
    op: str
    text: str

    def __str__(self) -> str:
        return f"{self.op} {self.text}"


Call = TypeVar("Call", bound=Node | AllReduce)


def needed(nodes: Sequence[Call], results: Iterable[Storage]) -> list[Call]:
    """The calls on which `results` or any state depend, less those with nothing to write."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        targets = [tensor.storage for tensor in node.writes() if tensor.size]
        if any(isinstance(storage, State) or storage in wanted for storage in targets):
            wanted.update(tensor.storage for tensor in node.reads())
            kept.append(node)
    return kept[::-1]


def check_size(storage: Storage, info: DeviceInfo) -> None:
    if storage.nbytes > info.max_buffer:
        raise OutOfMemoryError(
            f"{storage.name}, {storage.dtype}{list(storage.shape)}, takes {storage.nbytes:,} "
            f"bytes, but the largest buffer on {info.name} is {info.max_buffer:,}"
        )


class Lowering:
    """Places calls one by one, and keeps them in `placed`."""

    def __init__(self, devices: Sequence[Device], infos: Sequence[DeviceInfo]) -> None:
        self.placed: list[Placed | AllReduce] = []
        self.notes: list[Note] = []
        self._devices, self._infos = devices, infos
        self._pieces: dict[tuple[Weight, Hashable], Piece] = {}
        self._graph = Graph()  # Decompositions are written here, and so share their constants.

    def place(self, node: Node | AllReduce) -> None:
        """Place a call, preferably where a split put it, or with its state, or on device 0."""
        if isinstance(node, AllReduce):
            self.placed.append(node)
            return
        states = [t.storage for t in node.tensors() if isinstance(t.storage, State)]
        for state in states:
            if not 0 <= state.device < len(self._devices):
                raise GraphError(f"state {state.name}: there is no device number {state.device}")
        home = node.device
        if home is None:
            home = states[0].device if states else 0
        elif not 0 <= home < len(self._devices):
            raise GraphError(f"the split names device number {home}, which the scheduler lacks")
        self._place(node, sorted(range(len(self._devices)), key=lambda device: device != home), 0)

    def _place(self, node: Node, order: Sequence[int], depth: int) -> None:
        refusals: list[str] = []
        for at, device in enumerate(order):
            name = self._infos[device].name
            reason = self._native(node, device)
            known = node.op._version(node.attrs) <= self._devices[device].interface
            if reason is not None and not (node.op.primitive and known):
                self._note("decomposed", node, f"is decomposed on {name}: {reason}")
                for part in self._decompose(node, device, depth):
                    self._place(part, order[at:], depth + 1)
            elif reason is not None:
                refusals.append(f"{name}: {reason}")
                continue
            if refusals:
                self._note("fallback", node, f"falls back to {name} ({'; '.join(refusals)})")
            return
        raise GraphError(f"no device runs {node} ({'; '.join(refusals)})")

    def _native(self, node: Node, device: int) -> str | None:
        """Place `node` on `device`, widening its weights if that helps. Otherwise say why not."""
        reason = self._attempt(node, device, widen=False)
        narrower = {t.dtype for t in node.reads() if isinstance(t.storage, Weight)} - {f32, i32}
        if reason is None or not narrower or self._attempt(node, device, widen=True) is not None:
            return reason
        types, name = " and ".join(sorted(map(str, narrower))), self._infos[device].name
        self._note("converted", node, f"reads {types} weights converted to f32 on {name}: {reason}")
        return None

    def _attempt(self, node: Node, device: int, *, widen: bool) -> str | None:
        target, info, placed = self._devices[device], self._infos[device], []
        types = [t.dtype for t in node.tensors() if not (widen and isinstance(t.storage, Weight))]
        version = max(node.op._version(node.attrs), *(dtype.since for dtype in (f32, *types)))
        if version > target.interface:
            return "its plugin predates interface {}.{}".format(*version)
        parts, split = self._with_pieces(node, device, widen)
        for part in parts:
            answer = target.supports(to_step(part))
            if isinstance(answer, Declined):
                return answer.reason
            if answer.workspace > info.max_buffer and not node.op.primitive:
                return f"its workspace of {answer.workspace} bytes exceeds the largest buffer"
            space = None
            if words := -(-answer.workspace // i32.block_bytes):
                space = self._graph.tensor(Storage(f"the workspace of {node}", i32, (words,)))
            placed.append(Placed(part, device, answer, space))
        # Check sizes now, since a long decomposition may come before memory is planned.
        for tensor in (tensor for call in placed for tensor in call.tensors()):
            check_size(tensor.storage, info)
        if split:
            self._note(
                "split", node, f"reads a weight in pieces, to fit the buffers of {info.name}"
            )
        self.placed += placed
        return None

    def _with_pieces(self, node: Node, device: int, widen: bool) -> tuple[list[Node], bool]:
        """`node` reading pieces instead of weights, and whether a weight had to be split."""

        def pieces(tensor: Tensor, *, divisible: bool = False) -> tuple[Tensor, ...]:
            if not isinstance(tensor.storage, Weight):
                return (tensor,)
            dtype = f32 if widen and tensor.dtype is not i32 else tensor.dtype
            return tuple(self._weight_pieces(node, device, tensor, dtype, divisible))

        if not any(isinstance(tensor.storage, Weight) for tensor in node.reads()):
            return [node], False
        node = node._map(copy.copy)  # One tensor may be two operands, each with its own packing.
        # A table takes the pieces as segments. A matmul fills its output with a call for each.
        one_table = [len(table) for table in node.tables] == [1]
        tables = tuple(
            tuple(piece for segment in table for piece in pieces(segment, divisible=one_table))
            for table in node.tables
        )
        at, axis = _divisible_input(node) or (None, 0)
        inputs = [pieces(x, divisible=index == at) for index, x in enumerate(node.inputs)]
        call = replace(node, tables=tables, inputs=tuple(first for first, *_ in inputs))
        if at is None:
            return [call], one_table and len(tables[0]) > 1
        calls, done = [], 0
        for piece in inputs[at]:
            rows = range(done, done := done + piece.shape[0])
            outputs = tuple(narrow(out, axis, rows) for out in node.outputs)
            calls.append(replace(call, inputs=put(call.inputs, at, piece), outputs=outputs))
        return calls, len(calls) > 1

    def _weight_pieces(
        self, node: Node, device: int, tensor: Tensor, dtype: DType, divisible: bool
    ) -> Iterator[Tensor]:
        """A view of a weight as views of pieces: one, or if `divisible` as many as must be."""
        weight = tensor.storage
        assert isinstance(weight, Weight)
        total, limit = weight.shape[0], self._infos[device].max_buffer
        whole = bool(tensor.size) and tensor._whole and tensor.shape == weight.shape
        # A view can be divided with its weight if it takes the same part of every row.
        row = dense_strides(weight.shape)[0]
        within_row = tensor.offset + span(tensor.shape[1:], tensor.strides[1:]) <= row
        by_rows = within_row and tensor.shape[0] == total and tensor.strides[0] == row
        if not (whole or (divisible and by_rows and tensor.size)):
            yield replace(tensor, storage=self._piece(weight, dtype, 0, total, None))
            return

        def view(piece: Piece) -> Tensor:
            if whole:
                return self._graph.tensor(piece)
            return replace(tensor, storage=piece, shape=(piece.shape[0], *tensor.shape[1:]))

        def piece(start: int, rows: int) -> Piece:
            plain = self._piece(weight, dtype, start, rows, None)
            if not whole:
                return plain
            operand = self._graph.tensor(plain)
            step = to_step(node._map(lambda other: operand if other is tensor else other))
            packing = self._devices[device].packing(step, to_view(operand))
            return self._piece(weight, dtype, start, rows, packing)

        first = piece(0, total)
        while divisible and first.nbytes > limit and first.shape[0] > 1:
            # A power of two, so that the pieces keep whatever row tiling a kernel likes.
            first = piece(0, 1 << (first.shape[0] - 1).bit_length() - 1)
        rows = first.shape[0]
        yield view(first)
        for start in range(rows, total, rows):
            yield view(piece(start, min(rows, total - start)))

    def _piece(
        self, weight: Weight, dtype: DType, start: int, rows: int, packing: Packing | None
    ) -> Piece:
        shape = (rows, *weight.shape[1:])
        piece = Piece(f"weight {weight.name}", dtype, shape, weight, start, packing)
        return self._pieces.setdefault((weight, piece.form), piece)

    def _decompose(self, node: Node, device: int, depth: int) -> list[Node]:
        if depth == MAX_DEPTH:
            raise GraphError(f"{node.op.name}: its decomposition never reaches the primitives")
        call = node._map(lambda tensor: replace(tensor, graph=self._graph))
        out = call.outputs[0] if len(call.outputs) == 1 else call.outputs
        tile = min(TILE_BYTES, self._infos[device].max_buffer)
        call.op.decompose(*call.tables, *call.inputs, out=out, tile_bytes=tile, **call.attrs)
        parts, self._graph.nodes = self._graph.nodes, []
        written = {tensor.storage for part in parts for tensor in part.writes()}
        if any(tensor.size and tensor.storage not in written for tensor in call.outputs):
            raise GraphError(f"{node.op.name}: its decomposition does not write to `out`")
        return needed(parts, (tensor.storage for tensor in call.writes()))

    def _note(self, kind: NoteKind, node: Node, text: str) -> None:
        self.notes.append(Note(kind, node.op.name, text))


def _divisible_input(node: Node) -> tuple[int, int] | None:
    """The input whose rows a call can take in pieces, and the output axis that they fill."""
    slicing = None if node.op.in_place else slicing_by_weight(node)
    if not slicing or slicing.output is None or len(slicing.sharded) > 1:
        return None
    at, axis = slicing.sharded[0]
    return (at - len(node.tables), slicing.output) if axis == ops.ShardAxis(0) else None
