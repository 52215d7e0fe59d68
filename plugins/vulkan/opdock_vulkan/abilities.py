"""What a device can do, as plain numbers. Planning knows no more of it than this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdock import DType


@dataclass(frozen=True, kw_only=True)
class ShapeClass:
    """Tiled matmuls that are so alike that the same size of tile is best for them."""

    shader: str
    dtype: DType
    packed: bool
    experts: bool
    rows: int
    """With experts, how many each has on average."""
    columns: int
    depth: int


@dataclass(frozen=True, kw_only=True)
class Abilities:
    max_buffer: int
    subgroup_size: int
    """The size that kernels get, or 1 if they use shared memory in place of subgroups."""
    submission_work: int
    """The most multiply-adds in one submission, so that no watchdog resets the device."""
    compute_units: int = 1
    """AMD's compute units or NVIDIA's multiprocessors, or a low guess on other devices."""
    integer_dot: bool = False
    matrix_shape: tuple[int, int, int] | None = None
    """The M, N and K of its cooperative matrices with f16 operands and f32 sums."""
    tunes: bool = False
    """Whether tiles are worth timing on it. On a software device they are not."""
    tuned_sides: Mapping[ShapeClass, int] = field(default_factory=dict)
    """The side of the best tile, for the classes that were timed."""
