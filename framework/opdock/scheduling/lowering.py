"""Lowering: give each call to a device, whole, with converted weights, or decomposed."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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

NoteKind: TypeAlias = Literal["decomposed", "converted", "split", "fallback", "moved"]
_FOR_LACK_OF_A_KERNEL: tuple[NoteKind, ...] = ("fallback", "decomposed", "converted")
"""If a call has several of these notes, the first here tells the most."""


@dataclass(frozen=True, eq=False)
class Placed:
    """A call that a device has accepted."""

    node: Node
    device: int
    support: Supported
    workspace: Tensor | None
    written: Node
    """The call as it was written, with its weights whole."""
    group: int | None = None
    origin: Origin | None = None
    """The graph's call that it stands for, if the preferred device lacks a kernel for that."""

    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.node.tensors(), *([] if self.workspace is None else [self.workspace]))


@dataclass(frozen=True)
class Note:
    """A way in which an op does not run as written on its preferred device."""

    kind: NoteKind
    op: str
    text: str
    parts: frozenset[str] = field(default=frozenset(), compare=False)
    """If it is decomposed, the names of the ops that run in its place."""

    def __str__(self) -> str:
        return f"{self.op} {self.text}"


@dataclass(frozen=True, eq=False)
class Origin:
    """A graph's call for which the device `home` lacks a kernel, and what was done instead."""

    node: Node
    home: int
    note: Note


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


class _NoDeviceError(GraphError):
    """Every device that was asked declines a call."""


class Lowering:
    """Places calls one by one, and keeps them in `placed`."""

    def __init__(self, devices: Sequence[Device], infos: Sequence[DeviceInfo]) -> None:
        self.placed: list[Placed | AllReduce] = []
        self.notes: list[Note] = []
        self._devices, self._infos = devices, infos
        self._pieces: dict[tuple[Weight, Hashable], Piece] = {}
        self._graph = Graph()  # Decompositions are written here, and so share their constants.
        self._cannot_decompose: set[tuple[int, str]] = set()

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
        placed, notes = len(self.placed), len(self.notes)
        order = sorted(range(len(self._devices)), key=lambda device: device != home)
        try:
            self._place(node, order, 0)
        except _NoDeviceError as error:
            alone = all(info.accelerator for info in self._infos)
            hint = '; an accelerator needs another device beside it, such as "cpu"' * alone
            raise GraphError(f"{error}{hint}") from None
        if len(self.notes) > notes:
            self._attribute(placed, node, home, self.notes[notes:])

    def elsewhere(self, call: Placed, devices: Iterable[int]) -> dict[int, Placed]:
        """The same call on each other of `devices` that runs it as it is, and is not slow."""
        found = {}
        for device in devices:
            if device != call.device and self._infos[device].kind != "reference":
                with suppress(OutOfMemoryError):
                    parts = self._offer(call.written, device)
                    if isinstance(parts, list) and len(parts) == 1:
                        found[device] = replace(parts[0], origin=call.origin)
        return found

    def lack(self, call: Placed, device: int) -> Origin | None:
        """An origin for a call that lies elsewhere, if `device` could run it in no way at all.

        This places what it tries, so it is for a lowering that is then thrown away.
        """
        node, (name, there) = call.written, (self._infos[x].name for x in (device, call.device))
        with suppress(OutOfMemoryError):
            reason = self._native(node, device)
            if reason is not None and not (
                self._decomposes(node, device) and self._try_decomposed(node, device, reason, 0)
            ):
                note = Note("fallback", node.op.name, f"runs on {there} ({name}: {reason})")
                return Origin(node, device, note)
        return None

    def note_move(self, before: Placed, after: Placed) -> None:
        first, chosen = (self._infos[call.device].name for call in (before, after))
        why = f"the copies to and from {first} would cost more than they save"
        self._note("moved", before.node, f"runs on {chosen} with its neighbours: {why}")

    def _attribute(self, first: int, node: Node, home: int, notes: Sequence[Note]) -> None:
        """Give the calls from `first` on their origin. Some `notes` may be about their parts."""
        own = {note.kind: note for note in reversed(notes) if note.op == node.op.name}
        if note := next((own[kind] for kind in _FOR_LACK_OF_A_KERNEL if kind in own), None):
            origin = Origin(node, home, note)
            self.placed[first:] = (replace(x, origin=origin) for x in self._placed_since(first))

    def _place(self, node: Node, order: Sequence[int], depth: int) -> None:
        refusals: list[str] = []
        for at, device in enumerate(order):
            reason, later = self._native(node, device), order[at + 1 :]
            if reason is not None:
                refusal = f"{self._infos[device].name}: {reason}"
                if not self._decomposes(node, device):
                    refusals.append(refusal)
                    continue
                if not (later and self._try_decomposed(node, device, reason, depth)):
                    # Its parts would pass back and forth, with their temporaries.
                    if (whole := self._whole_on_any(node, later)) is not None:
                        device = whole
                        refusals.append(f"{refusal}, and cannot run it as parts")
                    else:
                        self._place_parts(node, order[at:], reason, depth)
            if refusals:
                name = self._infos[device].name
                self._note("fallback", node, f"falls back to {name} ({'; '.join(refusals)})")
            return
        lack = "" if node.op.primitive else ", and it has no decomposition"
        raise _NoDeviceError(f"no device runs {node} ({'; '.join(refusals)}){lack}")

    def _decomposes(self, node: Node, device: int) -> bool:
        """Whether a call that `device` declines has parts to offer it."""
        if node.op.primitive:
            return _version(node) > self._devices[device].interface
        return type(node.op).decompose is not ops.Op.decompose

    def _place_parts(self, node: Node, order: Sequence[int], reason: str, depth: int) -> None:
        self._note("decomposed", node, f"is decomposed on {self._infos[order[0]].name}: {reason}")
        first, note = len(self.placed), len(self.notes) - 1
        for part in self._decompose(node, order[0], depth):
            self._place(part, order, depth + 1)
        parts = frozenset(call.node.op.name for call in self._placed_since(first))
        self.notes[note] = replace(self.notes[note], parts=parts)

    def _placed_since(self, first: int) -> list[Placed]:
        return [call for call in self.placed[first:] if isinstance(call, Placed)]

    def _try_decomposed(self, node: Node, device: int, reason: str, depth: int) -> bool:
        """Place the parts of `node`, if `device` takes every one and can hold their values."""
        # A long decomposition is slow to make, and each layer of a model would make it again.
        key = device, repr((node.op, node.attrs, [(x, x.strides) for x in node.tensors()]))
        if key in self._cannot_decompose:
            return False
        placed, notes = len(self.placed), len(self.notes)
        with suppress(_NoDeviceError):
            self._place_parts(node, [device], reason, depth)
            declared = (call.support.precision for call in self._placed_since(placed))
            if not (
                node.op.parts_overflow_f16 and any("f16" in (x.kind, x.result) for x in declared)
            ):
                return True
        del self.placed[placed:], self.notes[notes:]
        self._cannot_decompose.add(key)
        return False

    def _whole_on_any(self, node: Node, devices: Sequence[int]) -> int | None:
        """Place `node` on the first of `devices` that has it whole.

        The reference has every op, but is slower than the parts on any other device.
        """
        fast = [device for device in devices if self._infos[device].kind != "reference"]
        return next((at for at in fast or devices if self._native(node, at) is None), None)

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
        if isinstance(answer := self._offer(node, device, widen=widen), str):
            return answer
        if len(answer) > 1 or len(answer[0].node.tensors()) > len(node.tensors()):
            name = self._infos[device].name
            self._note("split", node, f"reads a weight in pieces, to fit the buffers of {name}")
        self.placed += answer
        return None

    def _offer(self, node: Node, device: int, *, widen: bool = False) -> list[Placed] | str:
        """The calls by which `device` would run `node`, or its reason for declining."""
        target, info, placed = self._devices[device], self._infos[device], []
        types = [t.dtype for t in node.tensors() if not (widen and isinstance(t.storage, Weight))]
        version = max(_version(node), *(dtype.since for dtype in (f32, *types)))
        if version > target.interface:
            return "its plugin predates interface {}.{}".format(*version)
        for part in self._with_pieces(node, device, widen):
            answer = target.supports(to_step(part))
            if isinstance(answer, Declined):
                return answer.reason
            if answer.workspace > info.max_buffer and not node.op.primitive:
                return f"its workspace of {answer.workspace} bytes exceeds the largest buffer"
            space = None
            if words := -(-answer.workspace // i32.block_bytes):
                space = self._graph.tensor(Storage(f"the workspace of {node}", i32, (words,)))
            placed.append(Placed(part, device, answer, space, node))
        # Check sizes now, since a long decomposition may come before memory is planned.
        for tensor in (tensor for call in placed for tensor in call.tensors()):
            check_size(tensor.storage, info)
        return placed

    def _with_pieces(self, node: Node, device: int, widen: bool) -> list[Node]:
        """`node` reading pieces instead of weights. It is several calls if an input is split."""

        def pieces(tensor: Tensor, *, divisible: bool = False) -> tuple[Tensor, ...]:
            if not isinstance(tensor.storage, Weight):
                return (tensor,)
            dtype = f32 if widen and tensor.dtype is not i32 else tensor.dtype
            return tuple(self._weight_pieces(node, device, tensor, dtype, divisible))

        if not any(isinstance(tensor.storage, Weight) for tensor in node.reads()):
            return [node]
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
            return [call]
        calls, done = [], 0
        for piece in inputs[at]:
            rows = range(done, done := done + piece.shape[0])
            outputs = tuple(narrow(out, axis, rows) for out in node.outputs)
            calls.append(replace(call, inputs=put(call.inputs, at, piece), outputs=outputs))
        return calls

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
        with self._graph.scope(node.scope):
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


def _version(node: Node) -> tuple[int, int]:
    return node.op._version(node.attrs, len(node.inputs))
