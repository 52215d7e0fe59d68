"""The public `Model`, which opens, plans and builds, and wires prompts to the engine."""

from opdock_llm.model.loading import PlannedModel, open_runner
from opdock_llm.model.model import Model

__all__ = ["Model", "PlannedModel", "open_runner"]
