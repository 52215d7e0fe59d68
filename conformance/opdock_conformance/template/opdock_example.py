"""The `example` backend: opdock's primitives, in NumPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from opdock import dtypes, hookimpl
from opdock.backend import (
    Array,
    Backend,
    Buffer,
    CallList,
    Declined,
    Device,
    DeviceInfo,
    NumpyBuffer,
    Options,
    Program,
    Purpose,
    SingleDeviceBackend,
    Step,
    Supported,
    host_memory,
)

TYPES = (dtypes.f32, dtypes.f16, dtypes.i32)
"""The mandatory ones. Weights of any other type arrive converted to f32."""

UNARY: dict[str, Callable[[Array], Array]] = {
    "neg": np.negative,
    "abs": np.abs,
    "relu": lambda x: np.maximum(x, 0),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
}
BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
}


# A kernel takes the op's tables (each a list of segments), inputs, outputs and attributes.


def gather_rows(table: list[Array], ids: Array, out: Array) -> None:
    out[...] = 0
    for segment, chosen, rows in locate(table, ids):
        out[chosen] = segment[rows]


def scatter_rows(table: list[Array], ids: Array, values: Array) -> None:
    for segment, chosen, rows in locate(table, ids):
        segment[rows] = values[chosen]


def locate(table: list[Array], ids: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Each segment, which of the ids fall in it, and its rows that they name."""
    for index, segment in enumerate(table):
        start = index * len(table[0])
        chosen = (start <= ids) & (ids < start + len(segment))
        yield segment, chosen, ids[chosen] - start


def reduce(x: Array, out: Array, kind: str) -> None:
    combine, start = (np.add, 0) if kind == "sum" else (np.maximum, -np.inf)
    out[...] = combine.reduce(x, axis=-1, keepdims=True, initial=start)


def top_k(x: Array, values: Array, indices: Array, k: int) -> None:
    x = np.where(np.isnan(x), -np.inf, x)
    indices[...] = np.argsort(-x, axis=-1, kind="stable")[..., :k]
    values[...] = np.take_along_axis(x, indices, axis=-1)


KERNELS: dict[str, Callable[..., object]] = {
    "copy": lambda x, out: np.copyto(out, x),
    "gather_rows": gather_rows,
    "scatter_rows": scatter_rows,
    "unary": lambda x, out, kind: np.copyto(out, UNARY[kind](x)),
    "binary": lambda a, b, out, kind: np.copyto(out, BINARY[kind](a, b)),
    "where": lambda condition, a, b, out: np.copyto(out, np.where(condition, a, b)),
    "reduce": reduce,
    "matmul": lambda a, b, out: np.copyto(out, a @ b.astype(np.float32, copy=False).mT),
    "top_k": top_k,
}


class NumpyDevice(Device):
    @property
    def info(self) -> DeviceInfo:
        total, free = host_memory()
        return DeviceInfo(
            name="example",
            description="the primitives in NumPy",
            driver=f"NumPy {np.__version__}",
            kind="software",  # Never picked unasked. A real GPU is a "gpu" or "integrated".
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return NumpyBuffer(size)

    def supports(self, step: Step) -> Supported | Declined:
        if step.op.name not in KERNELS:
            return Declined("it has no such kernel")
        for view in step.views:
            if view.dtype not in TYPES:
                return Declined(f"it has no {view.dtype}")
        return Supported()

    def compile(self, steps: Sequence[Step]) -> Program:
        """A program runs many times, so this binds each kernel's arguments once."""
        calls = [
            partial(KERNELS[step.op.name], *step.arguments(NumpyBuffer.array), **step.attrs)
            for step in steps
        ]
        return CallList(calls, within=partial(np.errstate, all="ignore"))


class NumpyBackend(SingleDeviceBackend):
    """Every command imports this module, so import a slow library or driver in `device`."""

    name = "example"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        return NumpyDevice()


@hookimpl
def opdock_backends() -> list[Backend]:
    return [NumpyBackend()]
