"""`Transformer`: the embedding, last norm and head that every family has around its layers."""

import functools
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from opdock import Tensor
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.layers import Attention, Linear, Mixer, Rowwise, Scope
from opdock_llm.modeling.lora import look_up
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rotary import export_rope


class Layer(ABC):
    def __init__(self, scope: Scope, mixer: Mixer) -> None:
        self.mixer, self._is_last, self._name = mixer, scope.is_last, f"layer {scope.index}"

    def __init_subclass__(cls) -> None:
        """Name each layer's calls for profiles, however its family's `body` calls it."""
        if forward := vars(cls).get("__call__"):

            @functools.wraps(forward)
            def named(self: Layer, batch: Batch, *args: Any, **kwargs: Any) -> Any:
                with batch.graph.scope(self._name):
                    return forward(self, batch, *args, **kwargs)

            cls.__call__ = named  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        """The residual stream after this layer, cut down by `needed`."""

    def needed(self, batch: Batch, x: Tensor) -> Tensor:
        """The rows that matter after the mixer: in the last layer, those that need logits."""
        return batch.logit_rows(x) if self._is_last and not batch.all_hidden else x


class PreNorm(Layer):
    """A mixer, then an FFN. Each reads a normalized stream, and adds its result to the stream."""

    def __init__(
        self, scope: Scope, mixer: Mixer, ffn: Rowwise, ffn_norm: str = "ffn_norm"
    ) -> None:
        super().__init__(scope, mixer)
        self.mixer_norm = scope.rms_norm("attn_norm")
        self.ffn, self.ffn_norm = ffn, scope.rms_norm(ffn_norm)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        x = self.needed(batch, x + self.mixer(batch, self.mixer_norm(x)))
        return x + self.ffn(self.ffn_norm(x))


L = TypeVar("L", bound=Layer)


class Transformer(Architecture, Generic[L]):
    """A decoder-only model. A family defines `layer`, and overrides whatever else differs."""

    def __init__(self, file: ModelFile) -> None:
        self.width = width = file.count("embedding_length", "hidden_size")
        self.scope = scope = Scope.of(file, width, self.epsilon(file))
        self.embedding = file.weight("token_embd.weight", None, width)
        self.vocab_size, self.layer_count = self.embedding.shape[0], file.layers
        self.layers = [self.layer(each) for each in scope.layers()]
        self.norm = self.last_norm(scope)
        self.head = Linear(self.embedding, scope.bias("output", self.vocab_size))
        tied = file.flag(None, "tie_embedding", "tie_word_embeddings", default=True)
        self.generates = "output.weight" in file or tied or not file.is_backbone
        if "output.weight" in file or (self.generates and not tied):
            self.head = scope.linear("output", self.vocab_size)

        mixers = [layer.mixer for layer in self.layers]
        self.caches = {at: cache for m in mixers for at, cache in m.caches.items()}
        self.recurrences = {name: shape for m in mixers for name, shape in m.recurrences.items()}
        self.rotaries = tuple(dict.fromkeys(each for m in mixers for each in m.rotaries))
        stated = file.count("context_length", "max_position_embeddings", default=2048)
        self.context_length = max([stated, *(each.reach for each in self.rotaries)])

    @abstractmethod
    def layer(self, scope: Scope) -> L: ...

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_rms_epsilon", "rms_norm_eps", default=1e-6)

    def last_norm(self, scope: Scope) -> Rowwise:
        return scope.rms_norm("output_norm")

    def embed(self, batch: Batch) -> Tensor:
        return look_up(self.embedding, batch.tokens)

    def body(self, batch: Batch, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(batch, x)
        return x

    def __call__(self, batch: Batch) -> Tensor:
        with batch.graph.scope("embedding"):
            x = batch.with_images(self.embed(batch))
        x = self.body(batch, x)
        with batch.graph.scope("head"):
            x = batch.hidden = self.norm(x)
            return self.head(batch.logit_rows(x) if batch.all_hidden else x)

    def export(self, file: ModelFile, export: Export) -> None:
        attentions = [x.mixer for x in self.layers if isinstance(x.mixer, Attention)]
        heads = [x.heads for x in attentions] or [self.scope.layers()[0].heads()]
        export.by_layer("attention.head_count", [x.query for x in heads])
        export.by_layer("attention.head_count_kv", [x.key_value for x in heads])
        size = max(x.size for x in heads)
        export.keys |= {"attention.key_length": size, "attention.value_length": size}
        if self.rotaries or not attentions:
            export_rope(file, size, export)
        export.add_ffn_sizes()
        export.split_experts()
