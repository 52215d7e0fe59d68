"""From a step to launches of the shared kernels."""

from collections.abc import Callable, Iterable

from opdock import ops
from opdock.backend import Declined, Step, Supported
from opdock_simt.planning import attention, elementwise, movement, products, recurrent, rows
from opdock_simt.planning.arguments import TYPES, pieces
from opdock_simt.runtime import Launch, Limits

KERNELS = (
    *elementwise.KERNELS,
    *movement.KERNELS,
    *rows.KERNELS,
    *products.KERNELS,
    *attention.KERNELS,
    *recurrent.KERNELS,
)
"""Every variant that a plan can name."""
HOT = (products.QUANTIZE, *products.PRODUCTS, *attention.TILED, *recurrent.DELTAS.values())
"""Those in which a model spends its time."""

_PLANNERS: dict[ops.Op, Callable[[Step, Limits], Iterable[Launch]]] = {
    ops.copy: movement.copy,
    ops.gather_rows: movement.gather_rows,
    ops.scatter_rows: movement.scatter_rows,
    ops.unary: elementwise.elementwise,
    ops.binary: elementwise.elementwise,
    ops.where: elementwise.elementwise,
    ops.glu: elementwise.elementwise,
    ops.reduce: rows.reduce,
    ops.top_k: rows.top_k,
    ops.rms_norm: rows.norm,
    ops.layer_norm: rows.norm,
    ops.softmax: rows.softmax,
    ops.rope: rows.rope,
    ops.matmul: products.product,
    ops.matmul_experts: products.product,
    ops.attention: attention.attention,
    ops.causal_conv1d: recurrent.causal_conv1d,
    ops.gated_delta: recurrent.gated_delta,
}
_TERMS: dict[ops.Op, Callable[[Step, Limits], Supported | Declined]] = {
    ops.matmul: products.terms,
    ops.matmul_experts: products.terms,
    ops.attention: attention.terms,
    ops.gated_delta: recurrent.delta_terms,
}
"""The other ops run in f32, with no workspace."""


def supports(step: Step, limits: Limits) -> Supported | Declined:
    if step.op not in _PLANNERS:
        return Declined("it has no such kernel")
    for dtype in step.types:
        if dtype not in TYPES:
            return Declined(f"it has no kernel for {dtype}")
    return _TERMS[step.op](step, limits) if step.op in _TERMS else Supported()


def launches(step: Step, limits: Limits) -> list[Launch]:
    """For a supported step, with the workspace that `supports` asked for."""
    grids = _PLANNERS[step.op](step, limits)
    return [launch for grid in grids for launch in pieces(grid, limits.max_blocks)]
