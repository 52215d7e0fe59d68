"""What a device can do, as plain numbers. Planning knows no more of it than this."""

from dataclasses import dataclass

MATRIX_SUBGROUPS = 4
"""The number of subgroups in a workgroup of matmul_f16.comp."""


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
