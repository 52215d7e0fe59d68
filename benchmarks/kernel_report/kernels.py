"""The figures of the kernels that a GPU's steps launch."""

from concurrent.futures import BrokenExecutor
from dataclasses import asdict
from typing import Any

from . import assembly, loops
from .compiling import compile_all
from .gpus import Gpu
from .resources import CompileError
from .steps import Steps
from .tools import MissingToolError

MIXED = "mixed"
"""In place of a type, for a kernel that decodes with weights of several."""


def inspect(gpu: Gpu, steps: Steps, missing: set[str]) -> dict[str, dict[str, Any]]:
    """By name, those of both steps, and those that only Q4_0 needs. It adds to `missing`."""
    by_type = steps.decode_by_type
    names = {*steps.decode.launches, *steps.prefill.launches, *by_type["q4_0"]}
    jobs = compile_all({name: steps.kernels[name] for name in sorted(names)}, gpu)
    kernels = {}
    for name, job in jobs.items():
        figures: dict[str, Any] = {
            "decode_launches": steps.decode.launches[name],
            "prefill_launches": steps.prefill.launches[name],
        }
        kernels[name] = figures
        try:
            compiled = job.result()
        except MissingToolError as error:
            missing.add(str(error))
            continue
        except (CompileError, BrokenExecutor) as error:
            figures["error"] = str(error)
            continue
        figures |= asdict(compiled.resources)
        if compiled.lack:
            missing.add(compiled.lack)
            continue
        found = loops.inner_loops(assembly.parse(compiled.assembly))
        figures["loops"] = [asdict(loop) for loop in found]
        types = [dtype for dtype, launched in by_type.items() if name in launched]
        if (types or figures["decode_launches"]) and found and found[0].weights:
            # A kernel for one type has a main loop and perhaps a tail. Others have one for each.
            own = found[:1] if len(types) == 1 else found
            figures["type"] = types[0] if len(types) == 1 else MIXED
            figures["instructions_per_weight"] = max(
                x.instructions / x.weights for x in own if x.weights
            )
    return kernels
