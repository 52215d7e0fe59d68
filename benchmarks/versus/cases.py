"""What is compared, and what comes of it."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    runs: int
    """In one process. A short case takes the median of several."""
    prompt: int = 512
    gen: int = 64
    depth: int = 0
    parallel: int = 1

    @property
    def flags(self) -> list[str]:
        return [f"--{name}={getattr(self, name)}" for name in self._fields[1:]]

    @property
    def title(self) -> str:
        usual = self._field_defaults
        changed = (name for name in usual if getattr(self, name) not in (0, usual[name]))
        return ", ".join([self.model, *(f"{name} {getattr(self, name)}" for name in changed)])


class Result(NamedTuple):
    ours: float
    peer: float
    share: float
    limit: str

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


GRID_TYPES = ("IQ1_S", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S")
CASES = (
    *(Case(f"smol-{kind}", runs=3) for kind in ("Q8_0", "Q4_0", "F16")),
    *(Case(f"1b-{kind}", runs=1) for kind in ("Q4_0", "Q4_K_M", "Q8_0")),
    Case("smol-Q8_0", runs=3, prompt=256, depth=4096),
    Case("1b-Q4_K_M", runs=1, prompt=0, parallel=8),
    *(Case("smol-Q8_0", runs=3, prompt=length, gen=0) for length in (37, 300)),
    Case("1b-Q4_K_M", runs=3, prompt=37, gen=0),
    Case("1b-Q4_K_M", runs=1, prompt=300, gen=0),
    Case("experts-Q4_0", runs=3),
    Case("deltanet-Q8_0", runs=1),
    *(
        Case(f"family-{name}", runs=1, prompt=256, gen=32)
        for name in (
            *(f"{family}-Q4_K_M" for family in ("mistral", "mixtral", "phi3", "phi4", "lfm2moe")),
            *("gptoss-MXFP4", "gpt2-Q8_0"),
        )
    ),
    *(Case(f"grid-{kind}", runs=1, prompt=64, gen=32) for kind in GRID_TYPES),
)
