"""The check that a GPU's matrix units work as `preludes/matrix.h` expects."""

from contextlib import ExitStack

import numpy as np

from opdock_simt.on_cupy.launches import Kernels
from opdock_simt.on_cupy.memory import Memory
from opdock_simt.on_cupy.probation import AbsentError, demand, finish, holding
from opdock_simt.runtime import Launch
from opdock_simt.source import Kernel

PROBE = Kernel("matrix_probe", matrix_units=True)

_FRAGMENT = 16
_TOLERANCE = 0.25
"""Every result is a multiple of a half. RDNA 3's f16 sums are inexact even for such operands."""


def check(memory: Memory, kernels: Kernels) -> None:
    """Compare `PROBE` with NumPy, on integers so small that f32 holds every sum."""
    limits = memory.stream.hardware.limits
    if not limits.matrix_unit:
        raise AbsentError("this GPU has none that the kernels use")
    rng = np.random.default_rng(0)
    quants = rng.integers(-128, 128, (2, _FRAGMENT, 2 * _FRAGMENT), np.int8)
    halves = rng.integers(-7, 8, (2, _FRAGMENT, _FRAGMENT)).astype(np.float16)
    (a, b), (x, y) = quants.astype(float), halves.astype(float)
    scores = x @ y.T + 0.5
    results = np.broadcast_arrays(
        *(a[:, part] @ b[:, part].T + 1 for part in np.s_[:, :_FRAGMENT, _FRAGMENT:]),
        *(scores, x @ y + 0.5, scores @ y + 0.5),
        *(scores.sum(1, keepdims=True), scores.max(1, keepdims=True)),
    )
    expected = np.array([np.stack(results, -1)] * (PROBE.threads // limits.warp), np.float32)
    with ExitStack() as stack:
        given = holding(np.concatenate([quants, halves.view(np.int8)]), memory, stack)
        out = holding(np.full_like(expected, np.nan), memory, stack)
        finish(kernels.bind([Launch(PROBE, 1, (given, out))]).run(), memory.stream)
        demand(out, expected, _TOLERANCE)
