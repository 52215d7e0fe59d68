"""`MemoryPlan`: every decision about where a model goes, and how large its steps and cache are."""

from collections import abc
from dataclasses import dataclass

from opdock import Schedule, Split
from opdock.backend import Device, DeviceInfo
from opdock_llm.architectures.vision.tower import Tower
from opdock_llm.modeling.batch import BatchShape
from opdock_llm.planning.budget import CacheBudget
from opdock_llm.planning.fixed_shapes import columns_for
from opdock_llm.planning.overrides import Overridden
from opdock_llm.planning.steps import StepGraphs


@dataclass(frozen=True)
class TowerPlan:
    tower: Tower
    chunk: int
    """The most patches in one run of a stage."""
    decomposed: bool
    """Whether its attention runs as primitives, which cost as much as the page table is long."""
    schedules: abc.Sequence[Schedule]
    """Those of its stages, for the largest image."""
    memory: abc.Sequence[int]
    """The most bytes that it takes on each device."""


@dataclass(frozen=True)
class TextPlan:
    """The plan of one text model."""

    graphs: StepGraphs
    budget: CacheBudget
    """It has each pool's segments, and each device's bytes by purpose."""
    chunk: int
    """The most tokens in one step."""
    max_logit_rows: int
    """The most rows of logits from one step."""
    parallel: int

    @property
    def decode_shapes(self) -> list[BatchShape]:
        """The shapes that decode each number of short sequences, in a new cache."""
        counts = range(1, self.parallel + 1)
        return list(dict.fromkeys(self.graphs.shape(n, n, n) for n in counts))

    def wide_shapes(self, segments: tuple[int, ...], drafted: int = 0) -> list[BatchShape]:
        """Every shape that requests can take, with up to so many rows of drafts in a step."""
        if not (wide := self.graphs.wide):
            return []
        longest = columns_for(self.graphs.cache, self.budget.longest, self.chunk)
        return wide.every(self.chunk, drafted, longest, segments)

    def schedule(self, tokens: int) -> Schedule:
        """The schedule of a first step of `tokens`, with as many rows of logits as it may give."""
        rows = min(self.max_logit_rows, 1 << tokens.bit_length() - 1)
        return self.graphs.sizing_schedule(self.graphs.prefill_shape(tokens, rows))


@dataclass(frozen=True)
class MemoryPlan:
    devices: abc.Sequence[Device]
    """All that may run an op, in order of preference."""
    split: Split
    shares: abc.Mapping[int, float]
    """How much of the model each device has, by its index and in the order of the layers."""
    model: TextPlan
    draft_model: TextPlan | None = None
    draft_rows: int = 0
    """The most rows of a step that checks drafts, or 0 if nothing drafts."""
    tower: TowerPlan | None = None
    moved_state: abc.Sequence[str] = ()
    """Where and why any sequence state lies on another device than its layers, in words."""
    overridden: abc.Sequence[Overridden] = ()
    """The weights that the user put on a device by name."""

    @property
    def holders(self) -> list[DeviceInfo]:
        """The devices that hold the model, in the order of its layers."""
        return [self.devices[at].info for at in self.shares]
