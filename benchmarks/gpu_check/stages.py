"""The stages, in order, and each one's share of the time."""

from collections.abc import Collection, Iterator
from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    function: str
    """A module of this package and a generator of rows in it, which takes the `Settings`."""
    needs_model: bool = False
    shows_output: bool = False
    """Whether the report has what it printed even if it passed."""


class Phase(NamedTuple):
    """Stages that run side by side."""

    share: int
    stages: tuple[Stage, ...]


_GENERATE = Stage("generate", "model:generate")
_CONFORMANCE = Stage("conformance", "checks:conformance", shows_output=True)
# All the work of the host's other cores is in the first phase, so that it disturbs no timing.
_PHASES = (
    Phase(130, (_CONFORMANCE, Stage("compile", "checks:compile_kernels"), _GENERATE)),
    Phase(45, (Stage("protocol", "checks:protocol", shows_output=True),)),
    Phase(15, (Stage("fast-paths", "checks:fast_paths"),)),
    Phase(20, (Stage("bandwidth", "bandwidth:streaming_ops"),)),
    Phase(40, (Stage("matvec", "hot_kernels:matvec"),)),
    Phase(15, (Stage("decode-attention", "hot_kernels:decode_attention"),)),
    Phase(25, (Stage("prefill-matmul", "hot_kernels:prefill_matmul"),)),
    Phase(15, (Stage("flash-attention", "hot_kernels:flash_attention"),)),
    Phase(110, (Stage("model", "model:run", needs_model=True),)),
    Phase(50, (Stage("ops", "model:each_op", needs_model=True),)),
    Phase(75, (Stage("workload", "model:workload", needs_model=True),)),
)
STAGES = {stage.name: stage for phase in _PHASES for stage in phase.stages}


def phases(names: Collection[str]) -> Iterator[Phase]:
    """Those with the named stages, and with the one that makes the model if they need it."""
    wanted = {STAGES[name] for name in names}
    wanted |= {_GENERATE for stage in wanted if stage.needs_model}
    for share, stages in _PHASES:
        if own := tuple(stage for stage in stages if stage in wanted):
            yield Phase(share, own)
