"""The base class of architectures, and how the right one is found for a model's file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import ClassVar

from opdock import InputError, Tensor, installed
from opdock_llm.files import GgufFile
from opdock_llm.files.folder import IS_AN_ADAPTER
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rotary import Rotary


class Architecture(ABC):
    """A family of models. Plugins offer their classes through the hook `opdock_architectures`."""

    names: ClassVar[tuple[str, ...]]
    """GGUF's `general.architecture`, and the `model_type` of config.json."""
    dialect: ClassVar[Dialect] = Dialect()

    causal: bool = True
    """Whether a token sees only those before it. If not, it is an encoder, and has no state."""
    generates: bool = True
    """Whether it has a head that gives logits. If not, its forward pass only sets `hidden`."""
    width: int = 0
    """The size of a token's hidden state."""
    vocab_size: int
    context_length: int
    layer_count: int = 0
    """The number of layers, as `-ngl` counts them."""
    caches: Mapping[int, KeyValues]
    """The shape of each attention layer's KV cache, by the layer's index."""
    recurrences: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """The shape of each f32 recurrent state of a sequence, under a name that the family picks."""
    rotaries: tuple[Rotary, ...]

    @abstractmethod
    def __init__(self, file: ModelFile) -> None:
        """Check the settings and find the weights, without reading them."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The forward pass, from `batch.tokens` to the logits of `batch.logit_rows`."""

    def export(self, file: ModelFile, export: Export) -> None:
        """Complete what its folder's settings and tensors have put in `export`, for a GGUF file."""
        file.fail(f"opdock cannot write a {file.architecture} as a GGUF file")


class DraftHead(Architecture):
    """Layers that guess the next token from a model's hidden state and cache.

    Any `caches` and `recurrences` that it declares become part of the model's state.
    """

    def follow(self, batch: Batch, hidden: Tensor) -> None:
        """Write its state within a step of the model, from the last hidden row of each token."""

    @abstractmethod
    def predict(self, batch: Batch) -> dict[str, Tensor]:
        """The `logits`, their `ids` unless every token has one, and the next pass's `hidden`."""


def check_generates(architecture: Architecture, subject: str = "this model") -> None:
    if not architecture.generates:
        kind = "was saved with no head" if architecture.causal else "is an encoder"
        raise InputError(
            f"{subject} {kind}, so it has no logits and cannot generate text; it only embeds or "
            "reranks"
        )


def _check_family(family: type[Architecture]) -> None:
    if not isinstance(family.names, tuple):
        raise InputError(f"the names of {family.__name__} must be a tuple, not {family.names!r}")


def family_of(file: ModelFile) -> type[Architecture]:
    """The family that runs a model, which its settings tell without its weights."""
    if isinstance(file.file, GgufFile) and file.file.metadata.get("general.type") == "adapter":
        file.fail(IS_AN_ADAPTER)
    if file.is_assistant:
        file.fail("this is a drafter, which runs only beside its model; give it with -md")
    if file.architecture == "clip":
        file.fail("this is a projector, which runs only beside its model; give it with --mmproj")
    families: list[type[Architecture]] = installed().collect("opdock_architectures", _check_family)
    known = {name: family for family in families for name in family.names}
    if file.architecture not in known:
        problems = installed().problems.items()
        broken = "".join(f"; plugin {name!r} is broken: {why}" for name, why in problems)
        names = ", ".join(sorted(known))
        file.fail(f"unknown architecture {file.architecture!r}; opdock runs {names}{broken}")
    return known[file.architecture]


def architecture_of(file: ModelFile) -> Architecture:
    family = family_of(file)
    file = replace(file, dialect=family.dialect)
    architecture = family(file)
    file.refuse_unused()
    return architecture
