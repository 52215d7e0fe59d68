"""What a profile holds. Times are in seconds, on the clock of `time.perf_counter`."""

from dataclasses import dataclass

from opdock.graph import Node
from opdock.scheduling.lowering import Note


@dataclass(frozen=True, eq=False)
class MissingKernel:
    """One call in one run that was decomposed, read converted weights or ran on another device."""

    note: Note
    device: int
    """The index of the device that lacks the kernel."""
    flops: int
    """Those of the call as it was written, like `bytes`."""
    bytes: int


@dataclass(frozen=True, kw_only=True, slots=True)
class ProfileSpan:
    """The time of one step on a device, of several that ran as one, or of a copy."""

    name: str
    """The op's name, or several with `+` between. A copy is an `upload` of inputs, a `download` of
    outputs, a `transfer` between devices or an `all-reduce`."""
    device: int
    """An index among the scheduler's devices. A transfer is on its target."""
    start: float
    stop: float
    calls: tuple[Node, ...] = ()
    """What the device ran. A copy has none."""
    flops: int = 0
    bytes: int
    scope: str = ""
    """The `Graph.scope` of its calls, if they share one, or of the call that a transfer is for."""
    missing: MissingKernel | None = None
    """The call that it is a part of, or a transfer for, if that has no kernel."""

    @property
    def seconds(self) -> float:
        return self.stop - self.start


@dataclass(frozen=True)
class Section:
    """Some of the host's time, within which there may be spans and other sections."""

    name: str
    start: float
    stop: float

    @property
    def seconds(self) -> float:
        return self.stop - self.start
