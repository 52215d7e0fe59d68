"""How ggml's backends round, as they declare it to the suite."""

from opdock import DType, dtypes, ops
from opdock.backend import Approximation, Precision, Step
from opdock_ggml.adapters import Adapter

_GELU_TABLE = Precision(approximations=(Approximation("gelu", relative=2**-9, absolute=2**-12),))
"""The CPU rounds the argument to f16, and looks up an f16."""
_F16_SUMS = Precision("f16", accumulator="f16", saturates=True)
"""Before ggml 1.0, a GPU cannot be asked to take the sums of a mixture in f32."""
_SUPER_BLOCK = 256


def precision(adapter: Adapter, step: Step) -> Precision:
    if step.op is ops.matmul:
        return _of_matmul(adapter, step.inputs[1].dtype)
    if step.op is ops.matmul_experts:
        weights, can_ask = step.tables[0][0].dtype, adapter.library.version >= (1, 0)
        if adapter.on_host or can_ask or weights is dtypes.bf16:
            return _of_matmul(adapter, weights)
        return _F16_SUMS
    if step.op is ops.attention and not adapter.on_host:
        return Precision("f16")
    if step.attrs.get("kind") == "gelu" and adapter.on_host:
        return _GELU_TABLE
    return Precision()


def _of_matmul(adapter: Adapter, weights: DType) -> Precision:
    if adapter.backend == "BLAS":
        return Precision()
    if weights is dtypes.bf16:
        return Precision("bf16")
    if not adapter.on_host:
        # A GPU with an integer dot product uses it for some shapes, and f16 for the others.
        may_quantize = weights.block > 1 and not adapter.is_lavapipe
        return Precision("int8", 32, scale="f16") if may_quantize else Precision("f16")
    if weights.block == _SUPER_BLOCK:
        return Precision("int8", _SUPER_BLOCK)
    if weights.block > 1:
        return Precision("int8", 32, scale="f16", flushes=False)
    if weights is dtypes.f16 and adapter.library.version < (1, 0):
        return Precision("f16", flushes=False)
    return Precision()
