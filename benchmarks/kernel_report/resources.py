"""What a compiled kernel takes of a processor, by its compiler's own report."""

import re
from dataclasses import dataclass

REPORT_OPTIONS = {"cuda": "--ptxas-options=-v", "hip": "-Rpass-analysis=kernel-resource-usage"}
"""What makes NVRTC and hiprtc put that report in their logs."""

_REGISTERS = re.compile(r"Used (\d+) registers|\b[VA]GPRs: (\d+)")
# AMD's compiler also counts scalar registers that it parks in vector ones, which touch no memory.
_SPILLS = re.compile(r"(\d+) bytes (?:stack frame|spill)|ScratchSize \S+: (\d+)")
_SPILLED_REGISTERS = re.compile(r"VGPRs Spill: (\d+)")
_SHARED = re.compile(r"(\d+) bytes smem|LDS Size \S+: (\d+)")
REGISTER_BYTES = 4


class CompileError(Exception):
    """Its message is the compiler's."""


@dataclass(frozen=True)
class Resources:
    registers: int
    """A thread's vector registers."""
    spill_bytes: int
    """What a thread keeps outside its registers: those that spill, and arrays on its stack."""
    shared_bytes: int

    @classmethod
    def from_log(cls, log: str) -> "Resources":
        def numbers(pattern: re.Pattern[str]) -> list[int]:
            return [int("".join(match)) for match in pattern.findall(log)]

        if not (numbers(_REGISTERS) and numbers(_SPILLS)):
            raise ValueError(f"the compiler reported no resources:\n{log}")
        spills = *numbers(_SPILLS), *(REGISTER_BYTES * x for x in numbers(_SPILLED_REGISTERS))
        return cls(sum(numbers(_REGISTERS)), max(spills), sum(numbers(_SHARED)))


@dataclass(frozen=True)
class Compiled:
    resources: Resources
    assembly: str
    lack: str | None = None
    """Why there is no assembly, if there is none."""
