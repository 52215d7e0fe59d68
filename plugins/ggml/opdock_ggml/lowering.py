"""Which ops ggml has, and the function that turns each into nodes."""

from collections.abc import Callable

from opdock import ops
from opdock.backend import Step
from opdock_ggml import indexing, rowwise
from opdock_ggml.attention import attention
from opdock_ggml.builder import Builder, UnsupportedError

_LOWERINGS: dict[ops.Op, Callable[[Builder, Step], None]] = {
    ops.copy: rowwise.copy,
    ops.unary: rowwise.function,
    ops.binary: rowwise.arithmetic,
    ops.reduce: rowwise.reduce,
    ops.matmul: rowwise.matmul,
    ops.rms_norm: rowwise.rms_norm,
    ops.layer_norm: rowwise.layer_norm,
    ops.softmax: rowwise.softmax,
    ops.glu: rowwise.glu,
    ops.rope: rowwise.rope,
    ops.gather_rows: indexing.gather_rows,
    ops.scatter_rows: indexing.scatter_rows,
    ops.matmul_experts: indexing.matmul_experts,
    ops.attention: attention,
}
_LACKING: dict[ops.Op, str] = {
    ops.top_k: "ggml's sorts leave the order of ties and of NaN open",
    ops.causal_conv1d: "ggml's recurrences take no slot for each token",
    ops.gated_delta: "ggml's recurrences take no slot for each token",
}


def lower(g: Builder, step: Step) -> None:
    """Add a step's nodes, or raise an `UnsupportedError`."""
    if step.op not in _LOWERINGS:
        raise UnsupportedError(_LACKING.get(step.op, "ggml has no such op"))
    if any(0 in segments[0].shape for segments in step.operands):
        raise UnsupportedError("ggml skips or aborts on an op with an empty operand")
    with g.step(step):
        _LOWERINGS[step.op](g, step)
