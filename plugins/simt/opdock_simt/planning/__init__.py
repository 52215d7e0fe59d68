"""From a step to launches of the shared kernels."""

from collections.abc import Callable, Iterable

from opdock import ops
from opdock.backend import Declined, Step, Supported
from opdock_simt.planning import elementwise
from opdock_simt.planning.arguments import TYPES, pieces
from opdock_simt.runtime import Launch, Limits

KERNELS = (*elementwise.KERNELS,)
"""Every variant that a plan can name."""
HOT = ()
"""Those in which a model spends its time."""

_PLANNERS: dict[ops.Op, Callable[[Step, Limits], Iterable[Launch]]] = {
    ops.unary: elementwise.elementwise,
    ops.binary: elementwise.elementwise,
    ops.where: elementwise.elementwise,
    ops.glu: elementwise.elementwise,
}


def supports(step: Step, limits: Limits) -> Supported | Declined:
    if step.op not in _PLANNERS:
        return Declined("it has no such kernel")
    for dtype in step.types:
        if dtype not in TYPES:
            return Declined(f"it has no kernel for {dtype}")
    return Supported()


def launches(step: Step, limits: Limits) -> list[Launch]:
    """For a supported step, with the workspace that `supports` asked for."""
    grids = _PLANNERS[step.op](step, limits)
    return [launch for grid in grids for launch in pieces(grid, limits.max_blocks)]
