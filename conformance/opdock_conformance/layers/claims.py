"""The `claims` layer: whatever a device says of itself, or accepts, must be so."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, get_args, get_type_hints

import numpy as np

from opdock import Tensor, ops
from opdock.backend import Array, Device, DeviceInfo
from opdock.dtypes import f32
from opdock_conformance.accelerators.menus import menus_of
from opdock_conformance.calls import Call, CallRunner
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError
from opdock_conformance.combinations.dimensions import buffer_of, layout_of, offset_of
from opdock_conformance.drawing import DENSE, OFFSETS, Drawer
from opdock_conformance.judge import demand_same
from opdock_conformance.layers.programs import STORED
from opdock_conformance.layers.single import for_each_op, of_variant
from opdock_conformance.operands import WEIGHT, Operand
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy

_REPEATS = 3
_SMALLEST_MAX_BUFFER = 1 << 16


class UnknownOp(ops.Op):
    """An op that no device knows, with a kind that they all do: `out = a - 2 b`."""

    name = "opdock_conformance.stranger"

    def __call__(self, a: Tensor, b: Tensor, *, kind: str, out: Tensor | None = None) -> Tensor:
        return self.emit([a, b], a.dtype, a.shape, out, kind=kind)

    def reference(self, a: Array, b: Array, *, kind: str) -> Array:
        return np.asarray(a - 2 * b)

    def decompose(self, a: Tensor, b: Tensor, *, out: Tensor, **_: Any) -> None:
        ops.binary("sub", a, b + b, out=out)


unknown_op = UnknownOp()


def _unknown(d: Drawer) -> Call:
    layout = d.layout((d.extent(9), d.extent(300)))
    a, b = (d.place(f32, layout, f32.encode(d.values(layout.shape, f32, "integers"))) for _ in "ab")
    return Call(unknown_op, {"a": a, "b": b}, (d.place(f32, layout),), {"kind": "add"}, exact=True)


@dataclass(frozen=True)
class Description(Case):
    def check(self, device: Device) -> Outcome:
        info = device.info
        rules = {
            "its kind is unknown": info.kind in get_args(get_type_hints(DeviceInfo)["kind"]),
            "its free memory is not within its total": 0 <= info.free_memory <= info.total_memory,
            "its largest buffer is under 64 KiB": info.max_buffer >= _SMALLEST_MAX_BUFFER,
            "its alignment is no multiple of 4": info.alignment > 0 and info.alignment % 4 == 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ViolationError(f"{'; '.join(broken)}: {info}")
        if (menus := menus_of(device)) and not any(menus):
            raise ViolationError("it is an accelerator that accepts no call which the suite tries")
        return Outcome()

    def __str__(self) -> str:
        return "the device's `info`"


@dataclass(frozen=True)
class SharedMemory(Case):
    """A buffer's `share` must give its own memory, which outlives it."""

    def check(self, device: Device) -> Outcome:
        if device.interface < (1, 1):
            raise NotRunError("declined")
        first, second = np.random.default_rng(0).integers(256, size=(2, 4099), dtype=np.uint8)
        with closing(device.allocate(first.size, "state")) as buffer:
            if (memory := buffer.share()) is None:
                raise NotRunError("declined")
            buffer.write(0, first)
            if not np.array_equal(memory[: first.size], first):
                raise ViolationError("the array from `share` does not show a later `write`")
            memory[: second.size] = second
            if not np.array_equal(buffer.read(0, second.size), second):
                raise ViolationError("`read` does not show a store to the array from `share`")
        with closing(device.allocate(first.size, "state")) as other:
            other.write(0, first)
            if not np.array_equal(memory[: second.size], second):
                raise ViolationError("the array from `share` changed after its buffer was closed")
        return Outcome()

    def __str__(self) -> str:
        return "writes and reads of a buffer, and of the array from its `share`"


@dataclass(frozen=True)
class Repeated(Case):
    """Every run of one program must be right, and the same if the device says so."""

    call: Call

    def check(self, device: Device) -> Outcome:
        info = device.info
        with CallRunner(device) as runner:
            first = runner.run(self.call)
            outcome = runner.judge(self.call, first)
            for _ in range(_REPEATS):
                again = runner.run(self.call)
                if any(again[name].tobytes() != first[name].tobytes() for name in first):
                    runner.judge(self.call, again)
                for name in first if info.deterministic or info.batch_invariant else ():
                    claim = "it declares determinism, but a second run differs from the first"
                    demand_same(name, again[name], first[name], claim)
        return outcome

    def __str__(self) -> str:
        return f"{_REPEATS + 1} runs of {self.call}"


@dataclass(frozen=True)
class Sliced(Case):
    """Rows of a batch must give the same bits when they run alone."""

    call: Call
    batched: tuple[str, ...]
    axis: int
    cuts: tuple[tuple[int, int], ...]

    def check(self, device: Device) -> Outcome:
        if not device.info.batch_invariant:
            raise NotRunError("declined")
        if not self.cuts:
            raise NotRunError("empty")
        with CallRunner(device) as runner:
            whole = runner.run(self.call)["out"]
            for start, stop in self.cuts:
                part = self._rows(start, stop)
                alone = runner.run(part)["out"]
                # A decomposition's tiles are the core's choice, and they depend on the batch.
                if runner.route(self.call) != "decomposed":
                    claim = (
                        f"it declares batch invariance, but rows {start}:{stop} of "
                        f"{whole.shape[self.axis]} differ when they run alone"
                    )
                    demand_same("out", alone, whole.take(range(start, stop), self.axis), claim)
            return Outcome(runner.route(self.call))

    def _rows(self, start: int, stop: int) -> Call:
        def cut(x: Operand | tuple[Operand, ...]) -> Operand:
            assert isinstance(x, Operand)
            return x.cut(self.axis, start, stop)

        operands = {**self.call.operands, **{x: cut(self.call.operands[x]) for x in self.batched}}
        return replace(self.call, operands=operands, outputs=(cut(self.call.outputs[0]),))

    def __str__(self) -> str:
        return f"rows {', '.join(f'{a}:{b}' for a, b in self.cuts)} of {self.call}"


def _sliced(d: Drawer, strategy: Strategy) -> Sliced:
    call = strategy.any_call(d)
    shape = call.outputs[0].layout.shape
    axis = len(shape) - 2 if call.op is ops.matmul else 0
    rows, cuts = shape[axis], []
    if rows > 1 and (len(shape) > 1 or call.op in (ops.unary, ops.glu)):
        for count in sorted({1, d.integer(1, min(rows - 1, 9)), d.integer(1, rows - 1)}):
            # A recurrence's later rows depend on its earlier ones.
            start = 0 if call.op.writes_tables else d.integer(0, rows - count)
            cuts.append((start, start + count))
    return Sliced(call, strategy.batched, axis, tuple(cuts))


def _packable(d: Drawer, strategy: Strategy) -> Call:
    """A call whose weight is a whole one, which a device may pack."""
    name = next(x for x, slot in strategy.signature.slots.items() if slot.role != "input")
    given = {layout_of(name): DENSE, offset_of(name): OFFSETS[0], buffer_of(name): WEIGHT}
    return strategy.any_call(d, given)


def _may_be_packed(strategy: Strategy) -> bool:
    """Of the built-in ops, devices pack only the weights of these. Another's may pack any."""
    if strategy.op in ops.ALL:
        return strategy.op in (ops.gather_rows, ops.matmul, ops.matmul_experts)
    roles = (slot.role for slot in strategy.signature.slots.values())
    return next(role for role in roles if role != "input") in ("weight", "table")


def of_ops(strategies: Sequence[Strategy]) -> list[Subject]:
    batched = [each for each in strategies if each.batched]
    return [
        *(
            of_variant("claims", each, variant, 0.5)
            for each in strategies
            for variant in each.variants
            if variant not in each.common
        ),
        *for_each_op("claims", "packing", _packable, 0.2, filter(_may_be_packed, strategies)),
        *for_each_op("claims", "repeats", lambda d, x: Repeated(x.any_call(d)), 0.08, strategies),
        *for_each_op("claims", "batch invariance", _sliced, 0.2, batched),
    ]


DESCRIPTION = Subject("claims", "description", lambda d: Description(), 0)

SUBJECTS = [
    DESCRIPTION,
    Subject("claims", "unknown op", _unknown, 0.1),
    STORED,
    Subject("claims", "shared memory", lambda d: SharedMemory(), 0, native_only=True),
    *of_ops(STRATEGIES),
]
