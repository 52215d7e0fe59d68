"""Encodes steps as the tasks that the C kernels take."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from opdock import ops
from opdock.backend import Step, View, barriers
from opdock_cpu import host, native

INT8_BLOCK = 32

_NUMBERS = ("page_size", "eps", "scale", "softcap")
_WITH_SCRATCH = (ops.attention, ops.causal_conv1d, ops.gated_delta)


def weights_of(step: Step) -> tuple[View, ...]:
    """The weights of a matmul, as segments. Other ops have none."""
    if step.op is ops.matmul_experts:
        return step.tables[0]
    return step.inputs[1:] if step.op is ops.matmul else ()


def uses_int8(step: Step) -> bool:
    return any(view.dtype.block > 1 for view in weights_of(step))


def shared_activations(steps: Sequence[Step]) -> Iterator[range]:
    """Runs of int8 matmuls of one operand, which can be quantized and routed once for them all."""

    def operands(index: int) -> Hashable:
        step = steps[index]
        shared = step.inputs if step.op is ops.matmul_experts else step.inputs[:1]
        if not uses_int8(step) or any(step.outputs[0].buffer == view.buffer for view in shared):
            return index
        return shared, sum(segment.shape[0] for table in step.tables for segment in table)

    for _, run in itertools.groupby(range(len(steps)), key=operands):
        first, *rest = run
        if rest:
            yield range(first, rest[-1] + 1)


def _preludes(step: Step) -> list[str]:
    """The kernels that fill a step's workspace before it starts. None waits for another."""
    if step.op is ops.attention:
        return ["attend_tiles"]
    return ["quantize"] * uses_int8(step) + ["route"] * (step.op is ops.matmul_experts)


@dataclass(frozen=True)
class Encoder:
    """Turns steps into tasks, for one build of the kernels and one number of threads.

    A step's workspace holds what its preludes write, and then each thread's scratch.
    """

    library: native.Library
    threads: int

    def workspace(self, step: Step) -> int:
        if step.op not in _WITH_SCRATCH and not _preludes(step):
            return 0  # Most steps need none, and encoding one takes time.
        task = self.task(step.op.name, step)
        return int(task.prepared_bytes + self.threads * task.scratch_bytes)

    def program(self, steps: Sequence[Step]) -> Iterator[list[native.Task]]:
        """The tasks of each step."""
        # A group's later matmuls read its first one's workspace, which barriers must know.
        firsts = {step.group: step for step in reversed(steps) if step.group is not None}
        sources = [step if step.group is None else firsts[step.group] for step in steps]
        accesses = [
            replace(step, inputs=(*step.inputs, source.workspace))
            if source is not step and source.workspace
            else step
            for step, source in zip(steps, sources, strict=True)
        ]
        for step, source, barrier in zip(steps, sources, barriers(accesses), strict=True):
            main = self.task(step.op.name, step)
            kernels = _preludes(step) if source is step and main.prepared_bytes else []
            preludes = [self.task(kernel, step) for kernel in kernels]
            main.barrier = bool(preludes)
            (preludes or [main])[0].barrier = barrier
            tasks = [*preludes, main]
            for task in tasks:
                if source.workspace:
                    task.prepared = _address(source.workspace)
                    task.scratch = task.prepared + main.prepared_bytes
            for at in range(1, main.rounds):
                for task in *preludes, main:
                    tasks.append(again := native.Task.from_buffer_copy(task))
                    again.round, again.barrier = at, True
            yield tasks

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
        if step.op is ops.matmul_experts and step.inputs[0].strides[1] == 0:
            task.inputs[0].shape[2] = 1  # A row that all of a token's experts read is one row.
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
