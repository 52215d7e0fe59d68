"""What a model's file is written against, and how one is found for a checkpoint."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

from opdock import DType, InputError, Tensor, installed
from opdock_llm.files import open_model
from opdock_llm.modeling.checkpoint import Checkpoint
from opdock_llm.modeling.hugging_face import Dialect

if TYPE_CHECKING:
    from opdock_llm.modeling.batch import Batch
    from opdock_llm.modeling.rotary import Rotary
    from opdock_llm.vision.tower import Tower


@dataclass(frozen=True)
class KeyValues:
    """What one attention layer keeps for each position."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    """How many positions a query sees, its own among them. None is all of them."""


class Architecture(ABC):
    """A family of models. Plugins offer their classes through the hook `opdock_architectures`."""

    names: ClassVar[tuple[str, ...]]
    """GGUF's `general.architecture`, and the `model_type` of config.json."""
    dialect: ClassVar[Dialect] = Dialect()

    vocab_size: int
    context_length: int
    layer_count: int = 0
    """Those that `-ngl` counts."""
    caches: Mapping[int, KeyValues]
    """By layer."""
    recurrences: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """The shape of each f32 state that a sequence carries, as its op takes it, by any name."""
    rotaries: tuple[Rotary, ...]
    tower: Tower | None = None
    """What turns images into embeddings for it. It is set before any graph is built."""

    @property
    def largest_step(self) -> int:
        """The most tokens that one step may have to take together."""
        return self.tower.largest_step if self.tower else 1

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Check the settings and find the weights, without reading them."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The forward pass, from `batch.tokens` to the logits of the wanted rows."""


def _check_family(family: type[Architecture]) -> None:
    if not isinstance(family.names, tuple):
        raise InputError(f"the names of {family.__name__} must be a tuple, not {family.names!r}")


def family_of(checkpoint: Checkpoint) -> type[Architecture]:
    """The family that runs a model, which its settings tell without its weights."""
    if checkpoint.is_assistant:
        checkpoint.fail("this is a drafter, which runs only beside its model; give it with -md")
    if checkpoint.architecture == "clip":
        checkpoint.fail(
            "this is a projector, which runs only beside its model; give it with --mmproj"
        )
    families: list[type[Architecture]] = installed().collect("opdock_architectures", _check_family)
    known = {name: family for family in families for name in family.names}
    if checkpoint.architecture not in known:
        problems = installed().problems.items()
        broken = "".join(f"; plugin {name!r} is broken: {why}" for name, why in problems)
        names = ", ".join(sorted(known))
        checkpoint.fail(
            f"unknown architecture {checkpoint.architecture!r}; opdock runs {names}{broken}"
        )
    return known[checkpoint.architecture]


def open_checkpoint(model: str | os.PathLike[str], quant: DType | None = None) -> Checkpoint:
    """Open a model. If it is on the hub and no family runs it, its weights are not downloaded."""
    return Checkpoint(open_model(model, check=lambda file: family_of(Checkpoint(file))), quant)


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    family = family_of(checkpoint)
    checkpoint = replace(checkpoint, dialect=family.dialect)
    architecture = family(checkpoint)
    checkpoint.refuse_unused()
    return architecture
