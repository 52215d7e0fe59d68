"""The `limits` layer: long axes, far offsets, the largest buffer, and running out of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from opdock import OutOfMemoryError, format_bytes, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    Fence,
    Finished,
    Program,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock.dtypes import i32
from opdock.simulated import Wrapper
from opdock_conformance.accelerators.assisted import assisted
from opdock_conformance.accelerators.menus import plain_call
from opdock_conformance.audit import with_workspace
from opdock_conformance.calls import Call, CallRunner, counting
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError, blame
from opdock_conformance.combinations import sizes
from opdock_conformance.combinations.dimensions import OTHER_AXES, SIZE, name_of
from opdock_conformance.combinations.filling import SEGMENTS
from opdock_conformance.combinations.rows import Rows
from opdock_conformance.drawing import Drawer
from opdock_conformance.layers.single import for_each_op, share_of
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy

_GRID = 1 << 16
"""One more than a launch grid's axis holds on most GPUs."""
_DISTANCES = (1 << 33, 1 << 32, 1 << 31)
"""The byte offsets at which an i32 count of f32 elements wraps, and a u32 and an i32 of bytes."""
_SPARE = 1 << 22
_MOST_PARTS = 64
"""The longest axis that is spread. Each of its slices takes a transfer, and touches new pages."""
_MARGIN = 4096
_SMALL_DEVICE = 1 << 30


def _long(strategy: Strategy) -> Subject:
    """The rows with an axis, or a product of two, at the limit of a 16-bit integer or a grid."""
    rows = Rows(strategy, [name_of(variant) for variant in strategy.common], long=True)
    name, share = f"long {strategy.op}", 0.08 * share_of(strategy)
    return Subject("limits", name, rows, share, strategy.op.name, large=True, cost=2.5)


def _far(d: Drawer, strategy: Strategy) -> Far:
    """A small call. Each segment of a table would be moved in turn, so it has at most two."""
    given = {
        SIZE: sizes.NO_LIMIT.name,
        OTHER_AXES.name: d.pick([sizes.TINY, *sizes.IN_MODELS, sizes.TINY]),
    }
    if SEGMENTS in strategy.signature.choices:
        given[SEGMENTS] = d.pick(["one", "two"])
    return Far(strategy.any_call(d, given, d.pick(strategy.common)))


def _largest_fair_size(device: Device) -> int:
    """The largest buffer that the device can fairly be asked for."""
    info = device.info
    return min(info.max_buffer, info.free_memory // 2)


@dataclass(frozen=True)
class Far(Case):
    """Each operand in turn lies gigabytes into a buffer, and then has an axis spread over it."""

    call: Call
    patience = 4

    def check(self, device: Device) -> Outcome:
        with CallRunner(device) as runner:
            outcome = runner.judge(self.call, runner.run(self.call))
        distance = next(
            (each for each in _DISTANCES if each + _SPARE <= _largest_fair_size(device)), None
        )
        if distance is None:
            raise NotRunError("declined")
        if outcome.route == "decomposed":
            return outcome  # The primitives have subjects of their own.
        with blame("`allocate`"):
            buffer = device.allocate(distance + _SPARE, "state")
        with closing(buffer):
            for index in range(len(self.call.flat()) + len(self.call.outputs)):
                for spread in None, max, min:
                    far = _Relocated(device, self.call.op, index, buffer, distance, spread)
                    try:
                        self.call.check(far)
                    except NotRunError:
                        continue
                    except ViolationError as violation:
                        violation.add(f"with {far.moved}")
                        raise
        return outcome

    def __str__(self) -> str:
        return f"{self.call}\nfirst as it is, and then with each operand moved gigabytes away"


class _Relocated(Wrapper):
    """Shows the device one operand of `op` in a huge buffer, and copies it there and back."""

    def __init__(
        self,
        inner: Device,
        op: ops.Op,
        index: int,
        huge: Buffer,
        distance: int,
        spread: Callable[..., int] | None,
    ) -> None:
        """`spread` picks the axis to spread, by its stride. With None the operand moves whole."""
        super().__init__(inner)
        self._op, self._index = op, index
        self._huge, self._distance, self._spread = huge, distance, spread
        self._packed: dict[View, Bytes] = {}
        self.moved = "no operand moved"

    def supports(self, step: Step) -> Supported | Declined:
        answer = super().supports(self._step(step))
        if isinstance(answer, Declined) and not step.mandatory:
            raise NotRunError("declined")
        return answer

    def pack(self, data: Bytes, target: View) -> None:
        self._packed[target] = data.copy()
        super().pack(data, target)

    def compile(self, steps: Sequence[Step]) -> Program:
        return self.relay(self.inner.compile([self._step(step) for step in steps]), steps)

    def program_memory(self, steps: Sequence[Step]) -> int:
        return self.inner.program_memory([self._step(step) for step in steps])

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        (step,) = steps
        near = self._operand(step)
        far, parts = self._view(near)
        if near.packing:
            data = next(x for view, x in self._packed.items() if _same_place(view, near))
            self.inner.pack(data, far)
        for part, there in parts:
            self._huge.write(there, near.buffer.read(part.offset, part.end - part.offset))
        program.run().wait()
        for part, there in parts:  # Parts may interleave, so only its own elements come back.
            own, size = replace(part, offset=0), part.end - part.offset
            memory = near.buffer.read(part.offset, size)
            own.raw(memory)[...] = own.raw(self._huge.read(there, size))
            near.buffer.write(part.offset, memory)
        return Finished()

    def _operand(self, step: Step) -> View:
        views = [*(x for table in step.tables for x in table), *step.inputs, *step.outputs]
        view = views[self._index % len(views)]
        if step.op is not self._op or not 0 < view.end - view.offset < _SPARE // 2:
            raise NotRunError("empty")
        return view

    def _step(self, step: Step) -> Step:
        near = self._operand(step)
        far, _ = self._view(near)
        self.moved = f"operand {self._index} at byte {far.offset:,}, strides {list(far.strides)}"
        return step.map(lambda view: far if view == near else view)

    def _view(self, near: View) -> tuple[View, list[tuple[View, int]]]:
        """The view in the huge buffer, and each part of `near` with its offset there."""
        far, alignment = replace(near, buffer=self._huge), self.info.alignment
        if not self._spread:
            offset = -(-self._distance // alignment) * alignment + near.offset % alignment
            parts = [] if near.packing else [(near, offset)]
            return replace(far, offset=offset), parts
        movable = range(len(near.shape) - (near.dtype.block > 1))
        axes = [axis for axis in movable if near.shape[axis] > 1 and near.strides[axis]]
        if near.packing or len(axes) < (2 if self._spread is min else 1):
            raise NotRunError("empty")
        axis = self._spread(axes, key=near.strides.__getitem__)
        if near.shape[axis] > _MOST_PARTS:
            raise NotRunError("empty")
        count, step = near.shape[axis], near.byte_strides[axis]
        blocks = -(-self._distance // (count - 1) // near.dtype.block_bytes)
        strides = (*near.strides[:axis], blocks * near.dtype.block, *near.strides[axis + 1 :])
        far = replace(far, offset=0, strides=strides)
        part = replace(near, shape=(*near.shape[:axis], 1, *near.shape[axis + 1 :]))
        return far, [
            (replace(part, offset=near.offset + at * step), at * far.byte_strides[axis])
            for at in range(count)
        ]


def _same_place(a: View, b: View) -> bool:
    return (a.buffer, a.offset) == (b.buffer, b.offset)


@dataclass(frozen=True)
class Broad(Case):
    """A call too large for one grid axis of 256-wide workgroups, or for a staging buffer."""

    patience = 4

    def check(self, device: Device) -> Outcome:
        size = _GRID * 256 + 3
        info = device.info
        if i32.nbytes(size) > min(info.max_buffer, info.free_memory // 8):
            raise NotRunError("declined")
        return counting(size).check(device)

    def __str__(self) -> str:
        return "the sum of two i32 vectors of 16,777,219 elements"


@dataclass(frozen=True)
class Largest(Case):
    patience = 4

    def check(self, device: Device) -> Outcome:
        size = _largest_fair_size(device)
        data = np.random.default_rng(0).integers(256, size=1024, dtype=np.uint8)
        last = (size - data.size) // 4 * 4
        with blame(f"`allocate` of {format_bytes(size)}, within its stated limits,"):
            buffer = device.allocate(size, "state")
        with closing(buffer):
            for source, target in (0, last), (last, data.size):
                data += 1
                buffer.write(source, data)
                x, out = (View(buffer, at, i32, (data.size // 4,), (1,)) for at in (source, target))
                step = Step(ops.copy, (), (x,), (out,), {})
                with ExitStack() as stack:
                    able = assisted(device, [step])
                    program = able.compile([with_workspace(able, step, stack)])
                    stack.enter_context(closing(program)).run().wait()
                if not np.array_equal(buffer.read(target, data.size), data):
                    raise ViolationError(f"a copy from byte {source:,} to byte {target:,} is wrong")
        return Outcome()

    def __str__(self) -> str:
        return "copies between the ends of the largest buffer, or of half the free memory"


@dataclass(frozen=True)
class Transfer(Case):
    """A write and a read that are too long for a staging buffer, in a buffer of each purpose."""

    size: int
    offset: int
    patience = 4

    def check(self, device: Device) -> Outcome:
        total = self.offset + self.size + _MARGIN
        if total > _largest_fair_size(device):
            raise NotRunError("declined")
        rng = np.random.default_rng(0)
        before, data = (np.frombuffer(rng.bytes(size), np.uint8) for size in (total, self.size))
        after = np.concatenate([before[: self.offset], data, before[-_MARGIN:]])
        for purpose in get_args(Purpose):
            with closing(device.allocate(total, purpose)) as buffer:
                buffer.write(0, before)
                buffer.write(self.offset, data)
                for start, expected in (0, after), (self.offset, data):
                    if (wrong := buffer.read(start, expected.size) != expected).any():
                        raise ViolationError(
                            f"a read from byte {start:,} of a buffer for {purpose} is wrong, "
                            f"first at byte {start + wrong.argmax():,}"
                        )
        return Outcome()

    def __str__(self) -> str:
        return f"a write of {self.size:,} bytes at byte {self.offset:,}, and then reads"


def _transfer(d: Drawer) -> Transfer:
    size = (d.pick([4, 1, 4, 16, 16, 16, 64]) << 20) + d.pick([4, 1, 4096, 70_001])
    return Transfer(size, d.pick([256, 0, 1, 4, 1 << 20]))


@dataclass(frozen=True)
class Exhaustion(Case):
    patience = 4

    def check(self, device: Device) -> Outcome:
        info = device.info
        with ExitStack() as stack:

            def granted(size: int) -> bool:
                with blame(
                    f"`allocate` of {format_bytes(size)}, which may only run out of memory,"
                ):
                    try:
                        stack.enter_context(closing(device.allocate(size, "state")))
                    except OutOfMemoryError:
                        return False
                return True

            if granted(1 << 60):
                raise ViolationError("it granted an exbibyte, and raised no OutOfMemoryError")
            # Filling the host's memory would harm more than the device under test.
            if not info.shares_host_memory or info.total_memory <= _SMALL_DEVICE:
                piece = min(info.max_buffer, info.total_memory // 8)
                all(granted(piece) for _ in range(min(info.total_memory // piece + 1, 256)))
        return plain_call(device, 100).check(device)

    def __str__(self) -> str:
        return "allocations until one fails, and then a plain call"


def of_ops(strategies: Sequence[Strategy]) -> list[Subject]:
    far = for_each_op("limits", "far", _far, 0.03, strategies)
    return [*map(_long, strategies), *(replace(x, exclusive=True, cost=6) for x in far)]


SUBJECTS = [
    *of_ops(STRATEGIES),
    Subject("limits", "transfers", _transfer, 0.04, exclusive=True, cost=20),
    Subject("limits", "many elements", lambda d: Broad(), 0),
    Subject("limits", "largest buffer", lambda d: Largest(), 0),
    Subject("limits", "out of memory", lambda d: Exhaustion(), 0),
]
