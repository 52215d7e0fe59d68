"""Steps as the C kernels take them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opdock import ops
from opdock.backend import Step, View, barriers
from opdock_cpu import host, native

INT8_BLOCK = 32

_NUMBERS = ("page_size", "eps", "scale", "softcap")


def uses_int8(step: Step) -> bool:
    return step.op is ops.matmul and step.inputs[1].dtype.block > 1


def shared_activations(steps: Sequence[Step]) -> Iterator[range]:
    """Runs of int8 products of one operand, which can be quantized once for them all."""

    def operand(index: int) -> View | int:
        step = steps[index]
        alone = not uses_int8(step) or step.outputs[0].buffer == step.inputs[0].buffer
        return index if alone else step.inputs[0]

    for _, run in itertools.groupby(range(len(steps)), key=operand):
        first, *rest = run
        if rest:
            yield range(first, rest[-1] + 1)


@dataclass(frozen=True)
class Encoder:
    """A workspace holds a product's quantized activations, or each thread's scratch."""

    library: native.Library
    threads: int

    def workspace(self, step: Step) -> int:
        size = 0
        if uses_int8(step):
            size = self.library.quantized_bytes(math.prod(step.inputs[0].shape))
        elif step.op is ops.attention:
            size = self.threads * self.task(step.op.name, step).scratch_bytes
        return size

    def program(self, steps: Sequence[Step]) -> list[native.Task]:
        # A group's later products read its first one's workspace, which barriers must know.
        firsts = {step.group: step for step in reversed(steps) if step.group is not None}
        sources = [step if step.group is None else firsts[step.group] for step in steps]
        accesses = [
            replace(step, inputs=(*step.inputs, source.workspace))
            if source is not step and source.workspace
            else step
            for step, source in zip(steps, sources, strict=True)
        ]
        tasks = []
        for step, source, barrier in zip(steps, sources, barriers(accesses), strict=True):
            task = self.task(step.op.name, step)
            if step.workspace:
                task.scratch = _address(step.workspace)
            if uses_int8(step) and source.workspace:
                task.inputs[2].data = _address(source.workspace)
                if source is step:
                    quantize = self.task("quantize", step)
                    quantize.inputs[2], quantize.barrier, barrier = task.inputs[2], barrier, True
                    tasks.append(quantize)
            task.barrier = barrier
            tasks.append(task)
        return tasks

    def task(self, kernel: str, step: Step) -> native.Task:
        task = native.Task(self.library.kernel(kernel), threads=self.threads)
        # To the row kernels, a table without heads has one.
        by_rows = step.op in (ops.gather_rows, ops.scatter_rows)
        for index, table in enumerate(step.tables):
            segments = (self.view(segment, heads=by_rows) for segment in table)
            task.tables[index] = native.Table((native.View * len(table))(*segments), len(table))
        for index, view in enumerate(step.inputs):
            task.inputs[index] = self.view(view, heads=by_rows)
        for index, view in enumerate(step.outputs):
            task.outputs[index] = self.view(view, heads=by_rows)
        for name, value in step.attrs.items():
            if isinstance(value, str):
                task.kind = self.library.constant(value)
            elif name in _NUMBERS:
                setattr(task, name, value)
        self.library.prepare(task)
        return task

    def view(self, view: View, *, heads: bool = False) -> native.View:
        shape, strides = view.shape, view.byte_strides
        if heads and len(shape) == 2:
            shape, strides = (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
        pad = 4 - len(shape)
        return native.View(
            _address(view),
            (1,) * pad + shape,
            (0,) * pad + strides,
            self.library.constant(view.dtype.name),
            view.packing is not None,
        )


def _address(view: View) -> int:
    """Where `view` starts. Before memory is planned that is nowhere, and only sizes matter."""
    return view.buffer.address + view.offset if isinstance(view.buffer, host.HostBuffer) else 0
