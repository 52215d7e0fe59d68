"""Builds a ggml graph, node by node, on the memory that the core has laid out.

ggml's own allocator is not used. Each operand is a tensor at its view's address, and nodes run in
the order in which they were made. Temporaries lie in the step's workspace.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from opdock import DeviceError, DType
from opdock.backend import Buffer, Step, View
from opdock.dtypes import f32
from opdock_ggml.adapters import Adapter
from opdock_ggml.arrays import Array
from opdock_ggml.buffers import GgmlBuffer
from opdock_ggml.library import Context, text
from opdock_ggml.prototypes import SUCCESS, TensorHead

SHARED_BYTES = 4 << 20
"""The size of a device's buffer for the values that steps share."""

MOST_WORKGROUPS = (1 << 16) - 64
"""A GPU may have no more along one axis of its grid. ggml's Vulkan backend then aborts."""


class UnsupportedError(Exception):
    """ggml cannot run a step. The message is the reason that the user sees."""


class Stack:
    """Hands out consecutive parts of some memory."""

    def __init__(self, buffer: Buffer | None, start: int, alignment: int) -> None:
        self.buffer, self.top, self.peak, self._alignment = buffer, start, start, alignment

    def take(self, dtype: DType, shape: Sequence[int], size: int = 0) -> Array:
        offset = self.top + -self.top % self._alignment
        self.top = offset + max(size, dtype.nbytes(math.prod(shape)))
        self.peak = max(self.peak, self.top)
        return Array.dense(self.buffer, offset, dtype, shape)


class Builder:
    """With no `shared` buffer it is a dry run, which asks ggml about each node and places none."""

    def __init__(self, adapter: Adapter, context: Context, shared: Buffer | None = None) -> None:
        self.adapter, self._library, self._context = adapter, adapter.library, context
        self.nodes: list[int] = []
        self.workspace = Stack(None, 0, adapter.alignment)
        self._dry, self._kept = shared is None, Stack(shared, 0, adapter.alignment)
        self._shared: dict[Hashable, tuple[Sequence[View], list[Array]]] = {}
        self._latest: Array | None = None
        """The result of the last node."""
        self._fusing = False

    @contextmanager
    def step(self, step: Step) -> Iterator[None]:
        """Lower one step within this."""
        buffer, start = (x.buffer, x.offset) if (x := step.workspace) else (None, 0)
        self.workspace = Stack(buffer, start, self.adapter.alignment)
        yield
        if not self._dry and self.workspace.peak > (step.workspace.end if step.workspace else 0):
            raise DeviceError(f"{step.op} needs more workspace than it was given")
        writes = step.writes
        for key, (sources, _) in list(self._shared.items()):
            if any(source.meets(written) for source in sources for written in writes):
                del self._shared[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The temporaries that are made within this are dead at its end."""
        top = self.workspace.top
        yield
        self.workspace.top = top

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Within this, a result that the next node reads has no other use, and may be fused."""
        self._latest, self._fusing = None, True
        yield
        self._fusing = False

    def empty(self, dtype: DType, *shape: int) -> Array:
        return self.workspace.take(dtype, shape)

    def shared(
        self, what: Hashable, sources: Sequence[View], compute: Callable[[], Sequence[Array]]
    ) -> Sequence[Array]:
        """Dense arrays that follow from `what` and from the values of `sources` alone.

        Every layer of a model derives the same masks and indices from the same inputs. While
        there is room, they are computed once for all the steps of a program.
        """
        key = what, *((id(x.buffer), x.offset, x.dtype, x.shape, x.strides) for x in sources)
        if key in self._shared:
            return self._shared[key][1]
        arrays = compute()
        size = sum(x.dtype.nbytes(x.size) + self.adapter.alignment for x in arrays)
        if not self._dry and self._kept.top + size <= SHARED_BYTES:
            arrays = [self.copy(x, self._kept.take(x.dtype, x.shape)) for x in arrays]
            self._shared[key] = sources, arrays
        return arrays

    def check_grid(self, *workgroups: int) -> None:
        if not self.adapter.on_host and max(workgroups) > MOST_WORKGROUPS:
            raise UnsupportedError("ggml aborts on a grid of more than 65,535 workgroups")

    def is_aligned(self, x: Array) -> bool:
        """Whether any kernel can take it. On a GPU only a copy may start at any element."""
        return self.adapter.on_host or x.offset % self.adapter.alignment == 0

    def dense(self, x: Array) -> Array:
        """`x` as every kernel takes it, which is a copy unless it is dense and aligned."""
        if x.is_dense and self.is_aligned(x):
            return x
        if x.dtype.block > 1:
            raise UnsupportedError("ggml needs these blocks dense and aligned")
        if x.dtype is f32 and (compact := x.compact()).shape != x.shape:
            extents = [*x.shape[::-1], 1, 1, 1][:4]
            return self.op("repeat_4d", x.shape, self.dense(compact), *extents)
        return self.copy(x, self.empty(x.dtype, *x.shape))

    def cast(self, x: Array, dtype: DType) -> Array:
        return self.copy(x, self.empty(dtype, *x.shape))

    def copy(self, x: Array, out: Array) -> Array:
        """Store `x`, in any layout, at `out`, of the same shape."""
        self.update("cpy", x, out)
        return out

    def update(self, name: str, *operands: Array) -> None:
        """Add a node of an op that writes to one of its operands."""
        node = self._node(name, operands)
        if not self._dry and self._library.ggml_backend_view_init(node) != SUCCESS:
            raise DeviceError("ggml could not place a tensor in a buffer")
        self.nodes.append(node)
        self._latest = None

    def op(
        self,
        name: str,
        shape: Sequence[int],
        *arguments: Array | float | None,
        out: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """Add a node of `ggml_NAME`, whose f32 result has this shape. `out` may have any layout."""
        node = self._node(name, arguments, sinks)
        size = self.adapter.size_of(node)
        if out and out.is_dense and self.is_aligned(out) and size <= f32.nbytes(out.size):
            result = out
        else:
            result = self.workspace.take(f32, out.shape if out else shape, size)
        self.nodes.append(self._place(node, result))
        self._latest = result
        return self.copy(result, out) if out and out is not result else result

    def _node(
        self, name: str, arguments: Sequence[Array | float | None], sinks: Array | None = None
    ) -> int:
        library, arrays = self._library, [x for x in arguments if isinstance(x, Array)]
        if name != "cpy" and not all(map(self.is_aligned, arrays)):
            raise UnsupportedError("ggml aborts on an operand that is not aligned")
        sources = [self._tensor(x) if isinstance(x, Array) else x for x in arguments]
        node: int = getattr(library, f"ggml_{name}")(self._context.with_room(), *sources)
        if sinks:
            library.ggml_soft_max_add_sinks(node, self._tensor(sinks))
        if name in ("mul_mat", "mul_mat_id"):
            library.accumulate_in_f32(node)
        if not self.adapter.supports(node):
            types = ", ".join(str(x.dtype) for x in arrays)
            call = f"{text(library.ggml_op_desc(node))}({types})"
            raise UnsupportedError(f"ggml's {self.adapter.backend} backend declines {call}")
        return node

    def _tensor(self, x: Array) -> int:
        if self._fusing and x is self._latest:
            return self.nodes[-1]
        if x.dtype not in self._library.types:
            raise UnsupportedError(f"this ggml has no {x.dtype}")
        if x.dtype.block > 1 and not self.adapter.plain_blocks:
            if not x.packed:
                raise UnsupportedError("this backend of ggml has blocks only in whole weights")
            if isinstance(x.buffer, GgmlBuffer) and not self._dry:
                return x.buffer.weights[x.offset]
        tensor = self._context.tensor(x.dtype.id, x.shape[::-1])
        if not x.is_dense:
            TensorHead.from_address(tensor).strides[:] = x.ggml_strides
        return self._place(tensor, x)

    def _place(self, tensor: int, x: Array) -> int:
        if not self._dry:
            assert isinstance(x.buffer, GgmlBuffer)
            x.buffer.place(tensor, x.offset)
        return tensor
