"""Mutants whose one kernel for a run of steps is wrong, though each of their others is right."""

from collections.abc import Iterable, Sequence

import numpy as np

from opdock import ops
from opdock.backend import Fence, Finished, Projections, Step, fusions
from opdock_conformance.interpreter import Interpreter, bytes_of, execute, load, store
from opdock_conformance.mutants.base import mutant
from opdock_conformance.stepwise import units

_SUSPECTS = "graphs/fused *"
_SUPER_BLOCK = 256


class Fusing(Interpreter):
    """Fuses the runs whose matmuls all have K-quants. Correct, so long as nothing is overridden."""

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        for run, fusion in fusions(steps):
            members = fusion.members if isinstance(fusion, Projections) else ()
            if members and all(_has_super_blocks(x.matmul) for x in members):
                yield run

    def launch(self, steps: Sequence[Step]) -> Fence:
        for unit in units(steps):
            if len(unit) == 1:
                execute(steps[unit.start])
            else:
                ((_, fusion),) = fusions(steps[unit.start : unit.stop])
                assert isinstance(fusion, Projections)
                self.execute_fused(fusion)
        return Finished()

    def execute_fused(self, fusion: Projections) -> None:
        for step in fusion.steps:
            execute(step)


def _has_super_blocks(step: Step) -> bool:
    return step.op is ops.matmul and step.inputs[1].dtype.block == _SUPER_BLOCK


@mutant("fusion: a norm that feeds K-quants does not store the residual sum", _SUSPECTS)
class UnstoredSum(Fusing):
    def execute_fused(self, fusion: Projections) -> None:
        before = [(x, load(x).copy()) for x in fusion.residual.outputs] if fusion.residual else []
        super().execute_fused(fusion)
        for view, values in before:
            store(view, values)


@mutant("fusion: sibling K-quants are all read as the first one's type", _SUSPECTS)
class FirstType(Fusing):
    def execute_fused(self, fusion: Projections) -> None:
        dtype = fusion.members[0].matmul.inputs[1].dtype
        for step in fusion.steps:
            if step.op is not ops.matmul or step.inputs[1].dtype is dtype:
                execute(step)
                continue
            a, b = step.inputs
            *rows, width = b.shape
            data = np.resize(bytes_of(b.buffer)[b.offset : b.end], (*rows, dtype.nbytes(width)))
            store(step.outputs[0], *step.op.evaluate([load(a), dtype.decode(data)], step.attrs))
