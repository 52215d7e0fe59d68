"""All that a plugin implements, and the values that it answers with.

The core promises that calls to one device never overlap, that it waits for a run before it writes,
reads or closes what the run uses, and that no allocation, write or read is empty.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

from opdock.dtypes import Bytes
from opdock.precision import Precision
from opdock.steps import Packing, Step, View

INTERFACE = (1, 1)
"""The newest version that this core speaks. A plugin for 1.x works on every later 1.y."""

Purpose: TypeAlias = Literal["weight", "state", "scratch", "input", "output"]
"""A hint for where to put a buffer. The host writes inputs before each run, and reads outputs."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What a device says of itself. Sizes are in bytes, and the suite tests its limits."""

    name: str
    """The backend's name, with `:` and its index in `devices()` if there can be several."""
    description: str
    """The hardware, as its maker names it."""
    kind: Literal["gpu", "integrated", "cpu", "reference", "software"]
    """In the order of preference for the default device. `software` is never picked unasked, and a
    `gpu` or an `integrated` one gets a short check before its first use."""
    priority: int = 0
    """Among devices of one kind the highest is the default, and then the largest. One card may be
    listed through several APIs: 20 is for its vendor's own, and 10 for a portable one that reaches
    its matrix units."""
    total_memory: int
    free_memory: int
    """What could be allocated now. The core refuses a plan that needs more."""
    shares_host_memory: bool
    """Whether its buffers take the host's memory, as on a CPU or an integrated GPU. All such
    devices draw on one budget, and a cache gains nothing by moving from them to the host."""
    max_buffer: int
    """The largest buffer. The core splits weights, tables and scratch to fit it."""
    alignment: int
    """Each tensor starts at a multiple of this. A view of one may start at any element."""
    deterministic: bool = False
    """Whether a step gives the same bits each time."""
    batch_invariant: bool = False
    """Whether a row's result has the same bits whatever other rows are in the step."""
    driver: str = ""
    """The software under it, with versions."""
    features: str = ""
    """Since 1.1. The optional paths and settings that choose its kernels, if `driver` leaves them
    open. A pass holds for one description, driver and set of features."""
    hardware_id: str = ""
    """Since 1.1. Tells this card from others of the same model, whatever its index. Reports show
    it, so give a PCI address or a checksum of a UUID, and not a serial number."""
    accelerator: bool = False
    """Since 1.1. Whether it may decline any step, even a `mandatory` one. It is judged on those
    that it accepts, and needs another device beside it for the rest."""
    batch_sizes: tuple[int, ...] = ()
    """Since 1.1. Asks for few shapes: a model's steps are padded to one of these numbers of tokens,
    and its other extents are fixed at their largest. Other graphs may still have any shape."""
    fixed_pools: bool = False
    """Since 1.1. Asks for a model's state whole at load, in as few segments as buffers allow, since
    each segment of a table costs it as much as all of it. `batch_sizes` implies this."""
    attention_follows_spans: bool = False
    """Since 1.1. Whether `attention` costs what its spans hold, however wide its page table is. A
    model then pads its steps to few enough shapes that a warm-up builds them all."""
    fast_top_k: bool = False
    """Since 1.1. Whether `top_k` of a row of logits costs less than reading the row. A model then
    reads only the highest, whenever those decide its next token."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The user's wishes for a device. A backend ignores those that mean nothing to it."""

    threads: int | None = None
    """From `--threads`. None leaves the number to the device."""


@dataclass(frozen=True, kw_only=True)
class Supported:
    """The device runs the step, rounding as `precision` allows, given `workspace` bytes."""

    precision: Precision = Precision()  # noqa: RUF009 (it is frozen)
    workspace: int = 0
    """Bytes of scratch memory. The core allocates them, so that a plan's total is the truth."""


@dataclass(frozen=True)
class Declined:
    """The device does not run the step. `Plan.explain` shows the reason to the user."""

    reason: str


class Fence(ABC):
    """The end of one run."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> None:
        """Return once the run is over. Raise its `DeviceError`, or a `DeviceTimeoutError`."""


class Finished(Fence):
    """The fence of a run that was over when `run` returned."""

    def wait(self, timeout: float | None = None) -> None:
        return


class Program(ABC):
    """Steps that are bound to their buffers, and ready to run."""

    @abstractmethod
    def run(self) -> Fence:
        """Start the steps, after those of every earlier run on the device."""

    def close(self) -> None:
        """Free what it holds on the device, if anything."""
        return

    def memory_used(self) -> int:
        """Optional, since 1.1: the bytes that it holds on the device, beside the core's buffers."""
        return 0

    def serialize(self) -> bytes | None:
        """Optional, since 1.1: its compiled code, which the core keeps on disk for `deserialize`.

        It must not hold a buffer's address or contents, not even a weight's.
        """
        return None


class Timing(NamedTuple):
    """Since 1.1. When one step ran, or several that ran as one."""

    steps: Sequence[int]
    """Their indices among the steps that were compiled."""
    start: float
    """In seconds, on any clock that the whole run shares."""
    stop: float


class TimedProgram(Program):
    """Since 1.1. A program that also measures its steps."""

    @abstractmethod
    def timings(self) -> Sequence[Timing]:
        """Those of its last run, whose fence has been waited for.

        Each step is in just one. They are in the order of time, and do not overlap.
        """


class Buffer(ABC):
    """Flat bytes on a device, undefined until written."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None:
        """Store flat `data`, which may be read-only, and may change as soon as this returns."""

    @abstractmethod
    def read(self, offset: int, size: int) -> Bytes:
        """A flat copy, which the caller then owns."""

    @abstractmethod
    def close(self) -> None:
        """Give its memory back."""

    def share(self) -> Bytes | None:
        """Optional, since 1.1: all of its bytes as a writable array, with no copy.

        While no run uses the buffer, a store to the array is a `write`, and a load is a `read`. The
        array must own its memory, so that it stays valid after the buffer and the device close.
        """
        return None


@dataclass(frozen=True)
class Region:
    """Some bytes, never none, of a buffer of `device`."""

    device: Device
    buffer: Buffer
    offset: int
    size: int


class Device(ABC):
    """An open handle on one piece of hardware."""

    interface: tuple[int, int] = (1, 0)
    """The core sends nothing newer. The registry sets it to the backend's version, so state it only
    for a device that is made with no backend."""

    @property
    @abstractmethod
    def info(self) -> DeviceInfo:
        """Its description, with the memory that is free now."""

    @abstractmethod
    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        """A new buffer, or an `OutOfMemoryError` for any size that it cannot give."""

    @abstractmethod
    def supports(self, step: Step) -> Supported | Declined:
        """Whether it can run `step`. It declines ops that it does not know.

        This comes before memory is planned: buffers are placeholders, one object for each tensor,
        and the offsets are yet to move by multiples of the alignment. The output may yet alias an
        input.
        """

    @abstractmethod
    def compile(self, steps: Sequence[Step]) -> Program:
        """A program with the effect of these supported steps in order. It will run many times.

        Since 1.1, `dataflows(steps)` tells which values outlive it. The rest need not be stored.
        """

    def close(self) -> None:
        """Free what the device itself holds, if anything."""
        return

    def packing(self, step: Step, weight: View) -> Packing | None:
        """Optional: the private layout in which `step` would rather read its operand `weight`.

        Steps that name the same packing for a weight share one copy of it.
        """
        return None

    def pack(self, data: Bytes, target: View) -> None:
        """Store a weight's plain bytes at `target`, in the layout that `packing` named."""
        raise NotImplementedError(f"{type(self).__name__} names a packing but cannot pack")

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        """Optional: disjoint runs of `steps`, with placeholder buffers, that it will treat as one.

        No memory of a group's operands and workspaces is reused until the group ends.
        """
        return ()

    def program_memory(self, steps: Sequence[Step]) -> int:
        """Optional, since 1.1: the most that `memory_used` will be for a program of `steps`.

        They have their `dataflows`, and their buffers are placeholders. Memory is planned with the
        answer, so do not compile here.
        """
        return 0

    def deserialize(self, steps: Sequence[Step], data: bytes) -> Program:
        """Optional, since 1.1: `compile`, given what `serialize` gave for the same steps.

        Only their buffers differ. The plugin's code and the device's description, driver and
        features are as they were then. After a `DeviceError`, the core compiles the steps.
        """
        return self.compile(steps)

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram | None:
        """Optional, since 1.1: `compile`, for a profile. Steps may wait for each other needlessly.

        With None, the core compiles each step alone, and times it from its launch to its fence.
        """
        return None

    def compile_copy(self, source: Region, target: Region) -> Program | None:
        """Optional: a joint program that copies `source`, on another device, to its own `target`.

        A joint program's run takes its turn on each of its devices: it comes after their earlier
        runs and writes, and before their later ones. None means that the host must do the work, as
        for a device of another backend.
        """
        return None

    def compile_all_reduce(self, regions: Sequence[Region]) -> Program | None:
        """Optional: a joint program that replaces the f32 values of each region with their sums.

        There are two or more, of one size and on different devices, of which this is the first.
        It may add in any order, but all must get the same bits.
        """
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(ABC):
    """One kind of hardware. Making one must be cheap: load drivers in `devices` and `open`."""

    name: ClassVar[str]
    """What users call its devices: `name`, or `name:index`."""
    interface: ClassVar[tuple[int, int]]
    """The version that it was written for, as a literal."""

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """What it can open, or an `UnavailableError` that says why there is nothing."""

    @abstractmethod
    def open(self, index: int, options: Options) -> Device:
        """A new handle on `devices()[index]`."""

    def connect(self, address: str, options: Options) -> Device | None:
        """Optional: a new handle on `name:address`, which is too costly to list, as on a network.

        It is asked only when the user names this backend, with "" for the bare name. None leaves
        the name to `devices` and `open`.
        """
        return None
