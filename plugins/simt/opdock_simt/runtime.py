"""What a dialect implements, and the launches that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, TypeVar

from opdock.backend import Buffer, DeviceInfo, Program, Purpose, TimedProgram
from opdock_simt.source import Kernel

ALIGNMENT = 256
"""The alignment of every buffer's address, and the least that `DeviceInfo.alignment` may state."""
SHARED_BYTES = 32 << 10
"""The most shared memory that a kernel without matrix units declares. None is dynamic."""
TRIAL_BYTES = 64 << 20
"""The most memory that tuning takes."""
ARGUMENT_BYTES = 1024
"""The most bytes of arguments that a kernel takes."""

Argument: TypeAlias = Buffer | bytes
"""The address of a buffer's first byte, or a number or struct by value."""
MatrixUnit: TypeAlias = Literal["turing", "ampere", "rdna3", "rdna4", "cdna2", "cdna3"]
"""A set of matrix instructions, by the first architecture that had it."""
Candidate = TypeVar("Candidate")


class StepDownWarning(UserWarning):
    """A fast path failed its check against the plain one, which now runs in its place."""

    MARK = "stepping down: "
    """The start of every such message, by which it can be found in any process's output."""

    def __str__(self) -> str:
        return self.MARK + super().__str__()


class Fastest(Protocol):
    """Picks the candidate whose `grids` take the least time on a buffer of `size` zeros.

    It remembers the answer for that `shape_class`.
    """

    def __call__(
        self,
        shape_class: str,
        candidates: Sequence[Candidate],
        size: int,
        grids: Callable[[Candidate, Buffer], Sequence["Launch"]],
    ) -> Candidate: ...


@dataclass(frozen=True, kw_only=True)
class Limits:
    warp: int
    """The threads in a warp: 32 or 64."""
    max_blocks: int
    """The most blocks in one launch. Longer grids are cut into several launches."""
    processors: int
    """The multiprocessors or compute units that a launch should fill."""
    matrix_unit: MatrixUnit | None = None
    """Its matrix units, if they have passed their check."""
    fastest: Fastest | None = field(default=None, repr=False, compare=False)
    """With none, shapes alone choose among a kernel's variants."""

    def can_run(self, kernel: Kernel) -> bool:
        return bool(self.matrix_unit) or not kernel.matrix_units


@dataclass(frozen=True)
class Launch:
    """A grid of `blocks` blocks of the kernel's threads, both along x. It is never empty."""

    kernel: Kernel
    blocks: int
    arguments: tuple[Argument, ...]


class Runtime(ABC):
    """One open device of one API."""

    limits: Limits

    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @abstractmethod
    def allocate(self, size: int, purpose: Purpose) -> Buffer: ...

    @abstractmethod
    def bind(self, work: Sequence[Launch]) -> Program:
        """A program that does `work` in order. It compiles each kernel when it first meets it."""

    @abstractmethod
    def bind_timed(self, by_step: Sequence[Sequence[Launch]]) -> TimedProgram:
        """The same, given the work of each step, which it times."""

    @abstractmethod
    def close(self) -> None: ...

    def self_check(self) -> dict[str, str]:
        """Try each path that checks itself on first use, and say by name how it fared."""
        return {}
