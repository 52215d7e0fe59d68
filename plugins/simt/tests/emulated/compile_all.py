"""Compiles every kernel as the plugin would for its first GPU, and prints the logs as JSON.

The first argument is one more option for the compiler.
"""

import json
import sys

from opdock_simt import planning
from opdock_simt.on_cupy import compiler, hardware, matrix_units
from opdock_simt.source import Kernel


class Greedy(Kernel):
    """Keeps more values than any GPU has registers."""

    def source(self, dialect, warp):
        return """
        extern "C" __global__ void greedy(volatile float *x) {
            float kept[300];
            _Pragma("unroll") for (int i = 0; i < 300; i++) kept[i] = x[threadIdx.x];
            _Pragma("unroll") for (int i = 0; i < 300; i++) x[threadIdx.x] = kept[i];
        }"""


gpu = hardware.describe(0)
kernels = [*filter(gpu.limits.can_run, [*planning.KERNELS, matrix_units.PROBE])]
if "greedy" in sys.argv:
    kernels = [Greedy("greedy")]
if "each source" in sys.argv:
    kernels = list({kernel.name: kernel for kernel in kernels}.values())
logs = {}
for kernel in kernels:
    code, logs[str(kernel)] = compiler.build(kernel, gpu.target, sys.argv[1])
    assert code.startswith(b"\x7fELF"), f"`{kernel}` gave no machine code"
json.dump(logs, sys.stdout)
