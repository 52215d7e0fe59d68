"""An open device: which steps it takes, and how a program of them becomes one ggml graph."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing

from opdock import DeviceError, OutOfMemoryError, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock_ggml import buffers
from opdock_ggml.adapters import Adapter
from opdock_ggml.builder import SHARED_BYTES, Builder, UnsupportedError
from opdock_ggml.library import Context
from opdock_ggml.lowering import lower
from opdock_ggml.numerics import precision
from opdock_ggml.runner import GraphProgram, Runner

_MOST_ANSWERS = 4096


class GgmlDevice(Device):
    def __init__(self, adapter: Adapter, threads: int | None) -> None:
        self._adapter, self._library = adapter, adapter.library
        self._answers: dict[Hashable, Supported | Declined] = {}
        with ExitStack() as stack:
            self._runner = stack.enter_context(closing(Runner(adapter, threads)))
            self._shared = stack.enter_context(closing(self.allocate(SHARED_BYTES, "scratch")))
            self._resources = stack.pop_all()

    @property
    def info(self) -> DeviceInfo:
        return self._adapter.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return buffers.allocate(self._adapter, size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        if (key := self._signature(step)) not in self._answers:
            if len(self._answers) == _MOST_ANSWERS:
                self._answers.clear()
            self._answers[key] = self._try(step)
        return self._answers[key]

    def packing(self, step: Step, weight: View) -> Packing | None:
        """A backend may pad or reorder a block weight, if it is stored through its own tensor."""
        if self._adapter.plain_blocks or weight.dtype.block == 1:
            return None
        if weight.dtype not in self._library.types or step.op is ops.copy:
            return None
        with closing(Context(self._library)) as context:
            tensor = context.tensor(weight.dtype.id, weight.shape[::-1])
            return Packing("ggml's own", self._adapter.size_of(tensor))

    def pack(self, data: Bytes, target: View) -> None:
        assert isinstance(target.buffer, buffers.GgmlBuffer)
        target.buffer.store_weight(data, target)

    def compile(self, steps: Sequence[Step]) -> Program:
        with ExitStack() as stack:
            context = stack.enter_context(closing(Context(self._library)))
            builder = Builder(self._adapter, context, self._shared)
            try:
                for step in steps:
                    lower(builder, step)
                # A weight's tensor is in another context, and a node has at most two of those.
                graph = context.graph(context.count + 2 * len(builder.nodes) + 1)
            except UnsupportedError as error:
                raise DeviceError(f"{step.op} cannot be compiled: {error}") from None
            except MemoryError:
                raise OutOfMemoryError("the host has no memory for ggml's graph") from None
            for node in builder.nodes:
                self._library.ggml_build_forward_expand(graph, node)
            stack.pop_all()
        return GraphProgram(self._runner, context, graph)

    def close(self) -> None:
        self._resources.close()

    def _try(self, step: Step) -> Supported | Declined:
        with closing(Context(self._library)) as context:
            builder = Builder(self._adapter, context)
            try:
                lower(builder, step)
            except UnsupportedError as error:
                return Declined(str(error))
        return Supported(precision=precision(self._adapter, step), workspace=builder.workspace.peak)

    def _signature(self, step: Step) -> Hashable:
        """All that the answer to `supports` depends on. A model's layers mostly have the same."""
        unit, views = self._adapter.alignment, step.views
        layouts = ((x.offset % unit, x.dtype, x.shape, x.strides, x.packing) for x in views)
        return step.op, repr(step.attrs), *map(len, step.tables), *layouts
