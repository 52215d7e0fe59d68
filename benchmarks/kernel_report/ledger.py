"""What a null driver has been asked to do."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RtcProgram:
    """What the plugin hands to NVRTC or hiprtc for a kernel."""

    source: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    """What the plugin hands to Vulkan for a kernel."""

    spirv: bytes
    constants: tuple[tuple[int, bytes], ...]
    """The id and value of each specialization constant."""
    flags: int
    subgroup_size: int | None
    bindings: tuple[tuple[int, int, int], ...]
    """The number, descriptor type and count of each."""
    push_bytes: int
    extensions: tuple[str, ...]


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)
    """By kernel. Those in a graph or a command buffer count each time that it runs."""
    library_calls: int = 0
    submissions: int = 0
    """Launches of captured graphs, or submissions to a Vulkan queue."""
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    programs: int = 0
    """How many the device compiled. A plan on one device is one program."""


@dataclass
class Ledger:
    tally: Tally = field(default_factory=Tally)
    kernels: dict[str, RtcProgram | Pipeline] = field(default_factory=dict)

    def during(self, work: Callable[[], object]) -> Tally:
        self.tally = tally = Tally()
        work()
        self.tally = Tally()
        return tally
