"""Reasoning efforts. Agents send one with each request, and a template may know only a few."""

from functools import lru_cache

from opdock_llm.chat.probes import ASKING, probe

_LEVELS = "no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max"
_UPWARD = 0.25
"""It breaks a tie for the higher level."""


def usable_effort(effort: object, source: str) -> object:
    """The nearest level that the template takes, or the higher of two. Other values stay."""
    if effort not in _LEVELS or "reasoning_effort" not in source:
        return effort
    asked = _LEVELS.index(effort)
    nearest = sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - asked - _UPWARD))
    return next((level for level in nearest if _takes(source, level)), effort)


@lru_cache(maxsize=64)
def _takes(source: str, effort: str) -> bool:
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return bool(probe(source, [ASKING], add_generation_prompt=True, **variables))
