"""From a step to launches of the shared kernels."""

from collections.abc import Callable, Iterable

from opdock import ops
from opdock.backend import Declined, Step, Supported
from opdock_simt.planning import (
    attention,
    elementwise,
    heads,
    matmul,
    movement,
    recurrent,
    rows,
    top_k,
)
from opdock_simt.planning.arguments import pieces
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import readable_types

KERNELS = (
    *elementwise.KERNELS,
    *movement.KERNELS,
    *rows.KERNELS,
    *top_k.KERNELS,
    heads.HEADS,
    *matmul.KERNELS,
    *attention.KERNELS,
    *recurrent.KERNELS,
)
"""Every variant that a plan can name."""
HOT = (*matmul.HOT, *attention.TILED, *recurrent.DELTAS.values())
"""The kernels in which a model spends its time."""

_PLANNERS: dict[ops.Op, Callable[[Step, Limits], Iterable[Launch]]] = {
    ops.copy: movement.copy,
    ops.gather_rows: movement.gather_rows,
    ops.scatter_rows: movement.scatter_rows,
    ops.unary: elementwise.elementwise,
    ops.binary: elementwise.elementwise,
    ops.where: elementwise.elementwise,
    ops.glu: elementwise.elementwise,
    ops.reduce: rows.reduce,
    ops.top_k: top_k.top_k,
    ops.rms_norm: rows.norm,
    ops.layer_norm: rows.norm,
    ops.softmax: rows.softmax,
    ops.rope: rows.rope,
    ops.matmul: matmul.matmul,
    ops.matmul_experts: matmul.matmul,
    ops.attention: attention.attention,
    ops.causal_conv1d: recurrent.causal_conv1d,
    ops.gated_delta: recurrent.gated_delta,
}
_TERMS: dict[ops.Op, Callable[[Step, Limits], Supported | Declined]] = {
    ops.matmul: matmul.terms,
    ops.matmul_experts: matmul.terms,
    ops.top_k: top_k.terms,
    ops.attention: attention.terms,
    ops.gated_delta: recurrent.delta_terms,
}
"""What gives an op's precision and workspace. The other ops run in f32, with no workspace."""


def supports(step: Step, limits: Limits) -> Supported | Declined:
    if step.op not in _PLANNERS:
        return Declined("it has no such kernel")
    for dtype in step.types:
        if dtype not in readable_types():
            return Declined(f"it has no kernel for {dtype}")
    return _TERMS[step.op](step, limits) if step.op in _TERMS else Supported()


def launches(step: Step, limits: Limits) -> list[Launch]:
    """The launches for a supported step that has the workspace which `supports` asked for."""
    return within_limits(_PLANNERS[step.op](step, limits), limits)


def within_limits(grids: Iterable[Launch], limits: Limits) -> list[Launch]:
    return [launch for grid in grids for launch in pieces(grid, limits.max_blocks)]
