"""The format `opdock-export`: one call as a zip of plain arrays. `docs/export.md` describes it."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from opdock import Tensor
from opdock.backend import Array, Precision
from opdock_conformance.calls import Call
from opdock_conformance.export.sources import Source
from opdock_conformance.judge import accepted
from opdock_conformance.operands import Operand

FORMAT, VERSION = "opdock-export", 1

ALSO_ZERO, ALSO_NAN = 1, 2
"""The bits of a result's `also`, which accept a value outside the interval."""

Entries = dict[str, Any]


def encode(source: Source, declared: Precision, *, every_op: bool = False) -> bytes:
    """The file for a call.

    `declared` is for the matmuls and attention, or else for `every_op`, where they admit it.
    """
    call = source.call
    types = call.types
    applies = (every_op or call.op.compute_bound) and call.op.admits(declared, types)
    precision = declared if applies else Precision()
    entries: Entries = {
        "format": FORMAT,
        "version": VERSION,
        "opdock": version("opdock"),
        "subject": source.subject,
        "origin": source.origin,
        "precision": str(precision),
        **_step(call),
        "results": _names(call.targets()),
    }
    with np.errstate(all="ignore"):
        for name, (expected, bound) in call.expectations(precision).items():
            entries |= _under(f"results/{name}", _result(call, name, expected, bound))
    return _zipped(entries)


def _step(call: Call) -> Entries:
    """The op with its attributes, each operand's view, and the memory that the views lie in."""
    node = call.graph().nodes[0]
    parents = {id(x.parent): x.parent for x in (*call.flat().values(), *call.outputs)}
    names, segments = list(call.operands), dict(zip(call.operands, call.segments(), strict=True))
    tables, inputs = names[: len(node.tables)], names[len(node.tables) :]
    outputs = [name for name in call.targets() if name not in tables]

    def view(operand: Operand, tensor: Tensor) -> Entries:
        dtype = operand.dtype
        return {
            "type": dtype.name,
            "type_id": dtype.id,
            "block": dtype.block,
            "block_bytes": dtype.block_bytes,
            "memory": list(parents).index(id(operand.parent)),
            "byte_offset": dtype.nbytes(tensor.offset),
            "shape": tensor.shape,
            "strides": tensor.strides,
            "is_weight": operand.is_weight,
        }

    entries: Entries = {
        "op": call.op.name,
        "attrs": _names(node.attrs),
        **_under("attrs", node.attrs),
        "tables": _names(tables),
        "inputs": _names(inputs),
        "outputs": _names(outputs),
    }
    for name, table in zip(tables, node.tables, strict=True):
        entries[f"tables/{name}/segments"] = len(table)
        for at, pair in enumerate(zip(segments[name], table, strict=True)):
            entries |= _under(f"tables/{name}/{at}", view(*pair))
    for name, tensor in zip(inputs, node.inputs, strict=True):
        (operand,) = segments[name]
        entries |= _under(f"inputs/{name}", view(operand, tensor))
    for name, out, tensor in zip(outputs, call.outputs, node.outputs, strict=True):
        replaced = _names(each for each in inputs if call.operands[each] is out)
        entries |= _under(f"outputs/{name}", view(out, tensor) | {"in_place_of": replaced})
    memories = {str(at): parent for at, parent in enumerate(parents.values())}
    return entries | {"memories": len(memories)} | _under("memories", memories)


def _result(call: Call, name: str, expected: Array, bound: Array) -> Entries:
    count = len(call.targets()[name])
    passing = accepted(expected, bound, call.rounded_to(name), free_nans=call.free_nans)
    segment_views = (f"tables/{name}/{at}" for at in range(count))
    return {
        "views": _names(segment_views) if name in call.operands else f"outputs/{name}",
        "expected": expected.astype(np.float64),
        "low": passing.low,
        "high": passing.high,
        "also": (passing.zero * ALSO_ZERO | passing.nan * ALSO_NAN).astype(np.uint8),
    }


def _names(names: Iterable[str]) -> str:
    return " ".join(names)


def _under(folder: str, entries: Mapping[str, Any]) -> Entries:
    return {f"{folder}/{name}": value for name, value in entries.items()}


def _array(value: Any) -> Array:
    """A value in one of the format's four types. Text ends with a NUL, so it is a C string."""
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return np.array(text, f"S{len(text) + 1}")
    array = np.asarray(value)
    stored = "u1" if array.dtype == np.uint8 else "<f8" if array.dtype.kind == "f" else "<i8"
    return array.astype(stored, order="C", copy=False)


def _zipped(entries: Entries) -> bytes:
    """Like `np.savez`, but without the Zip64 headers that small zip readers lack."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in entries.items():
            member = io.BytesIO()
            np.lib.format.write_array(member, _array(value), version=(1, 0), allow_pickle=False)
            info = zipfile.ZipInfo(f"{name}.npy")  # Its date is fixed, so a case has one file.
            info.external_attr = 0o644 << 16
            archive.writestr(info, member.getvalue())
    return file.getvalue()
