"""Tokens per second."""

import statistics

from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.measuring.phases import Phases


def measure(runner: ModelRunner, *, runs: int, **work: int) -> dict[str, float]:
    """The median `prefill` rate of one sequence and `decode` rate of all."""
    phases = Phases(runner, **work)
    columns = zip(*(phases.run() for _ in range(runs)), strict=True)
    return {
        phase: round(statistics.median(tokens / section.seconds for section in column), 1)
        for (phase, tokens), column in zip(phases.tokens.items(), columns, strict=True)
    }
