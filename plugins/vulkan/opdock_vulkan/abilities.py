"""What a device can do, as plain numbers. Planning knows no more of it than this."""

from dataclasses import dataclass

MATRIX_SUBGROUPS = 4
"""In a workgroup of product_f16."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    max_buffer: int
    subgroup_size: int
    submission_work: int
    """The multiply-adds in one submission, sized for the slowest devices of its kind."""
    integer_dot: bool = False
    matrix_shape: tuple[int, int, int] | None = None
    """The M, N and K of its cooperative matrices with f16 operands and f32 sums."""
