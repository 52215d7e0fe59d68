"""`unary`, `binary`, `where` and `glu`."""

import math
from collections.abc import Iterator

from opdock import dtypes, ops
from opdock.backend import Step
from opdock_simt.planning.arguments import ceil_div, merged, threads
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel

ELEMENTWISE = Kernel("elementwise")
KERNELS = (ELEMENTWISE,)

# In the order of their codes in the kernel.
_UNARY, _GLU, _BINARY_FLOAT, _BINARY_INTEGER, _WHERE = range(5)
_FUNCTIONS = (
    *("neg", "abs", "relu", "sqrt", "rsqrt", "exp"),
    *("log", "tanh", "sigmoid", "silu", "gelu", "softplus", "erf"),
)
_OPERATORS = ("add", "sub", "mul", "div", "max", "min", "eq", "lt", "le")


def elementwise(step: Step, limits: Limits) -> Iterator[Launch]:
    out, *inputs = merged(*step.outputs, *step.inputs)
    unread = [inputs[0]] * (3 - len(inputs))  # The kernel takes three, whatever the op has.
    count = math.prod(out.shape[:-1]) * ceil_div(out.shape[-1], 4)
    yield threads(ELEMENTWISE, count, *inputs, *unread, out, out.shape, *_codes(step))


def function_code(step: Step) -> int:
    """The kind of a `unary` or a `glu`, as `kernels/functions.h` numbers it."""
    return _FUNCTIONS.index(step.attrs["kind"])


def _codes(step: Step) -> tuple[int, int]:
    if step.op is ops.where:
        return _WHERE, 0
    if step.op is ops.binary:
        op = _BINARY_INTEGER if step.types[0] is dtypes.i32 else _BINARY_FLOAT
        return op, _OPERATORS.index(step.attrs["kind"])
    return _GLU if step.op is ops.glu else _UNARY, function_code(step)
