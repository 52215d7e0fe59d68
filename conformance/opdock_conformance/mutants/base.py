"""How a mutant is declared, and the raw access to memory that its faults need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opdock import ops
from opdock.backend import Array, Device, Precision, Step, Supported, View
from opdock_conformance.interpreter import Interpreter, bytes_of

Kernel = Callable[[Step], Array | None]
"""Gives the step's first result, or None to leave the step to the definition."""


@dataclass(frozen=True)
class Mutant:
    name: str
    make: Callable[[], Device]
    suspects: str
    """A glob of the subjects to try first. It saves time, and changes no verdict."""


def mutant(name: str, suspects: str) -> Callable[[Callable[[], Device]], Mutant]:
    """Declares a class of device."""
    return lambda make: Mutant(name, make, suspects)


def kernel(
    name: str, op: ops.Op, suspects: str = "", precision: Precision | None = None
) -> Callable[[Kernel], Mutant]:
    """Declares a device that differs from the definitions in its kernel for `op`."""
    return lambda function: Mutant(
        name, partial(_OneKernel, op, function, precision or Precision()), suspects or f"*[/ ]{op}*"
    )


class _OneKernel(Interpreter):
    def __init__(self, op: ops.Op, function: Kernel, precision: Precision) -> None:
        super().__init__()
        self._op, self._function, self._precision = op, function, precision

    def supports(self, step: Step) -> Supported:
        declares = step.op is self._op and step.op.admits(self._precision, step.types)
        return Supported(precision=self._precision) if declares else Supported()

    def execute(self, step: Step) -> None:
        result = self._function(step) if step.op is self._op else None
        if result is None:
            super().execute(step)
        elif result is not STORED:
            step.store(bytes_of, [result])


STORED = np.empty(0)
"""What a kernel gives if it has stored its results itself."""


def offsets(view: View) -> Array:
    """How many elements after the view's first each one lies."""
    axes = zip(np.indices(view.shape, sparse=True), view.strides, strict=True)
    return np.asarray(sum(index * stride for index, stride in axes))


def peek(view: View, elements: Array) -> Array:
    """The values at these offsets from a plain view's first. Memory wraps around at its end."""
    data = bytes_of(view.buffer)[_addresses(view, elements)]
    return view.dtype.decode(data)[..., 0]


def poke(view: View, elements: Array, values: Array) -> None:
    bytes_of(view.buffer)[_addresses(view, elements)] = view.dtype.encode(values[..., None])


def _addresses(view: View, elements: Array) -> Array:
    size = view.dtype.block_bytes
    addresses = view.offset + elements[..., None] * size + np.arange(size)
    return np.asarray(addresses % bytes_of(view.buffer).size)


def packed(view: View) -> Array:
    """The offsets that a kernel would use if it took the view for contiguous."""
    return np.arange(np.prod(view.shape)).reshape(view.shape)


def half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float64)
