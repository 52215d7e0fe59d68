"""Mutants that say one thing and do another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from opdock import DeviceError, OutOfMemoryError, dtypes, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    DeviceInfo,
    NumpyBuffer,
    Packing,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock_conformance.interpreter import Interpreter, bytes_of, load, store
from opdock_conformance.mutants.base import kernel, mutant


@mutant("supports: nothing", "ops/*")
class Nothing(Interpreter):
    def supports(self, step: Step) -> Declined:
        return Declined("not written yet")


@kernel("supports: a type that it lacks", ops.matmul, "claims/matmul iq4_xs")
def lacking_type(step: Step) -> None:
    if step.types[1] is dtypes.named("iq4_xs"):
        raise DeviceError("no kernel for this type")


@mutant("supports: no gather from a weight", "ops/gather_rows *")
class NoWeights(Interpreter):
    def supports(self, step: Step) -> Supported | Declined:
        lacking = step.op is ops.gather_rows and "weight " in step.label
        return Declined("it is a weight") if lacking else Supported()


@mutant("supports: an unknown op, by its kind", "claims/unknown op")
class ByKind(Interpreter):
    def execute(self, step: Step) -> None:
        super().execute(step if step.op in ops.ALL else replace(step, op=ops.binary))


@mutant("share: a copy", "claims/shared memory")
class SharedCopy(Interpreter):
    class _Memory(NumpyBuffer):
        def share(self) -> Bytes:
            return self.bytes.copy()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self._Memory(size)


@mutant("workspace: it uses more than it asked for", "ops/reduce *")
class SmallWorkspace(Interpreter):
    def supports(self, step: Step) -> Supported:
        return Supported(workspace=256 * (step.op is ops.reduce))

    def execute(self, step: Step) -> None:
        if space := step.workspace:
            partial_sums = 4 * (step.inputs[0].shape[-1] // 4)
            bytes_of(space.buffer)[space.offset :][:partial_sums] = 0
        super().execute(step)


class Packer(Interpreter):
    """Packs a matmul's weight with its rows reversed. Correct, unless something is overridden."""

    def packing(self, step: Step, weight: View) -> Packing | None:
        wanted = step.op is ops.matmul and weight == step.inputs[1] and len(weight.shape) == 2
        return Packing("reversed", weight.end - weight.offset) if wanted else None

    def pack(self, data: Bytes, target: View) -> None:
        target.buffer.write(target.offset, data.reshape(target.shape[0], -1)[::-1].reshape(-1))

    def execute(self, step: Step) -> None:
        super().execute(step)
        if step.op is ops.matmul and step.inputs[1].packing:
            store(step.outputs[0], load(step.outputs[0])[..., ::-1])


@mutant("packing: the last rows of a large weight are in the wrong place", "claims/packing matmul")
class WrongPacking(Packer):
    def pack(self, data: Bytes, target: View) -> None:
        rows = data.reshape(target.shape[0], -1).copy()
        if len(rows) > 16:
            rows[len(rows) // 16 * 16 :] = rows[len(rows) // 16 * 16 :][::-1]
        super().pack(rows, target)


@mutant("packing: it writes more than it stated", "claims/packing matmul")
class OverrunPacking(Packer):
    def pack(self, data: Bytes, target: View) -> None:
        super().pack(data, target)
        bytes_of(target.buffer)[target.end :][: -data.size % 256] = 0


@mutant("fusion: its groups overlap", "graphs/*")
class OverlappingGroups(Interpreter):
    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return (range(at, at + 2) for at, x in enumerate(steps[:-1]) if x.op is ops.matmul)


@mutant("limits: its largest buffer is overstated", "limits/largest buffer")
class Overstated(Interpreter):
    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        if size > self.info.free_memory // 4:
            raise OutOfMemoryError("no room")
        return super().allocate(size, purpose)


@mutant("limits: running out of memory is not a typed error", "limits/out of memory")
class UntypedExhaustion(Interpreter):
    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        if size > self.info.total_memory:
            raise DeviceError("allocation failed")
        return super().allocate(size, purpose)


class _TwoKernels(Interpreter):
    """Has a second way to sum a matmul, in f32 and so within the bound, but with other bits."""

    def other_way(self, step: Step) -> bool:
        raise NotImplementedError

    def execute(self, step: Step) -> None:
        if step.op is ops.matmul and self.other_way(step):
            a, b = (load(x).astype(np.float32) for x in step.inputs)
            step.store(bytes_of, [a @ b.mT])
        else:
            super().execute(step)


@mutant("invariance: a single row takes another kernel", "claims/batch invariance matmul")
class FalseInvariance(_TwoKernels):
    @property
    def info(self) -> DeviceInfo:
        return replace(super().info, deterministic=True, batch_invariant=True)

    def other_way(self, step: Step) -> bool:
        return step.inputs[0].shape[-2] == 1


@mutant("determinism: atomics change the order of a sum", "claims/repeats matmul")
class FalseDeterminism(_TwoKernels):
    _scheduling = np.random.default_rng(0)

    @property
    def info(self) -> DeviceInfo:
        return replace(super().info, deterministic=True)

    def other_way(self, step: Step) -> bool:
        return step.inputs[0].shape[-1] > 64 and self._scheduling.random() < 0.5
