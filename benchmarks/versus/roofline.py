"""The least time that this machine could take for a step, by its memory and by its arithmetic."""

import functools
import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cases import Case
from opdock_llm.files import GgufFile, open_model
from opdock_llm.modeling.architecture import architecture_of
from opdock_llm.modeling.model_file import ModelFile


class Limits(NamedTuple):
    """Per second. A multiply and its add are two operations."""

    bytes: float
    f32: float
    int8: float

    def __str__(self) -> str:
        read, f32, int8 = (f"{each / 1e9:.0f}" for each in self)
        return f"{read} GB/s, {f32} GFLOP/s in f32 and {int8} GOPS in int8"


class Work(NamedTuple):
    """Of one step, which gives `tokens`."""

    tokens: int
    bytes: float
    f32: float
    int8: float

    def share(self, rate: float, limits: Limits) -> tuple[float, str]:
        """How near a rate in tokens comes to the nearer limit, and which that is."""
        arithmetic = self.f32 / limits.f32 + self.int8 / limits.int8
        seconds, name = max((self.bytes / limits.bytes, "memory"), (arithmetic, "compute"))
        return seconds * rate / self.tokens, name


@functools.cache
def _probe() -> tuple[Path, tempfile.TemporaryDirectory[str]]:
    folder = tempfile.TemporaryDirectory()
    program, source = Path(folder.name, "limits"), Path(__file__).with_name("limits.c")
    subprocess.run(["cc", "-O2", "-march=native", "-pthread", source, "-o", program])
    return program, folder


def measure(threads: int) -> Limits:
    """They are NaN where the probe does not compile."""
    if not (program := _probe()[0]).exists():
        return Limits(math.nan, math.nan, math.nan)
    output = subprocess.run([program, str(threads)], check=True, stdout=subprocess.PIPE).stdout
    return Limits(*map(float, output.split()))


def work(model: Path, case: Case) -> dict[str, Work]:
    """Of each phase that the case has. Only weights and the KV cache count."""
    file = open_model(model)
    assert isinstance(file, GgufFile)
    checkpoint = ModelFile(file, None)
    caches = architecture_of(checkpoint).caches.values()
    heads = checkpoint.count("attention.head_count")
    used = checkpoint.count("expert_used_count", default=1)
    head = "output.weight" if "output.weight" in file.weights else "token_embd.weight"
    last_ffn = f"blk.{checkpoint.layers - 1}.ffn_"  # Like the head, it runs only for logits.

    def step(sequences: int, tokens: int, seen: float) -> Work:
        read = sum(2 * x.heads * (x.key_size + x.value_size) for x in caches) * seen * sequences
        f32 = sum(2 * heads * (x.key_size + x.value_size) for x in caches) * seen * tokens
        int8 = 0.0
        for name, weight in file.weights.items():
            if name == head or (name.startswith("blk.") and len(weight.shape) > 1):
                rows = sequences if name == head or name.startswith(last_ffn) else tokens
                part = used / weight.shape[0] if len(weight.shape) == 3 else 1
                operations = 2 * math.prod(weight.shape) * part * rows
                read += weight.nbytes * min(1, part * rows)
                f32 += operations * (weight.dtype.block == 1)
                int8 += operations * (weight.dtype.block > 1)
        return Work(tokens, read, f32, int8)

    phases = {
        "prefill": case.prompt and step(1, case.prompt, case.depth + case.prompt / 2),
        "decode": case.gen and step(case.parallel, case.parallel, case.depth + case.gen / 2),
    }
    return {phase: each for phase, each in phases.items() if each}
