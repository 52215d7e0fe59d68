"""BERT and its relatives: encoders with learned positions, and a norm after each part."""

import re
from typing import ClassVar

from opdock import Tensor, Weight, ops
from opdock_llm.modeling import weights
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import TANH_GELU, Scope, exact_gelu
from opdock_llm.modeling.lora import look_up
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.whole_texts import WholeTexts

_EPSILON = 1e-12
_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "pad_token_id": 1,
}
_NAMES = {
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier.dense": "cls",
    "classifier": "cls.output",
    "classifier.out_proj": "cls.output",
}


def _respelled(key: str) -> str:
    key = re.sub(r"^(bert|roberta|distilbert)\.", "", key)
    key = re.sub(r"^(encoder|transformer)\.layer\.", "layers.", key)
    key = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    # The head that fills in masked words is of no use here.
    key = key.replace("lm_head.", "masked_words.")
    return "model." + key.replace("embeddings.word_embeddings", "embed_tokens")


class PostNorm:
    def __init__(self, scope: Scope, activation: str) -> None:
        self.heads, self.activation, width = scope.heads(), activation, scope.width
        if self.heads.query * self.heads.size != width:
            scope.checkpoint.fail(f"its width of {width} is not {self.heads.query} equal heads")
        if "attn_qkv.weight" in scope:
            self.qkv = scope.linear("attn_qkv", 3 * width).split(width, width, width)
        else:
            self.qkv = [scope.linear(f"attn_{part}", width) for part in "qkv"]
        self.output = scope.linear("attn_output", width)
        self.after_attention = scope.layer_norm("attn_output_norm")
        self.up = scope.linear("ffn_up", None)
        self.down = scope.linear("ffn_down", width, self.up.outputs)
        self.after_ffn = scope.layer_norm("layer_output_norm")

    def __call__(self, texts: WholeTexts, x: Tensor) -> Tensor:
        tokens, size = x.shape[0], self.heads.size
        q, k, v = (linear(x).reshape(tokens, -1, size) for linear in self.qkv)
        mixed = texts.attend(q, k, v, scale=size**-0.5)
        x = self.after_attention(x + self.output(mixed.reshape(tokens, -1)))
        return self.after_ffn(x + self.down(self._activated(self.up(x))))

    def _activated(self, x: Tensor) -> Tensor:
        if self.activation == "gelu":
            return exact_gelu(x)
        return ops.unary("gelu" if self.activation in TANH_GELU else self.activation, x)


class Bert(Architecture):
    names: ClassVar[tuple[str, ...]] = ("bert",)
    dialect = Dialect(_DEFAULTS, _NAMES, respell=_respelled)
    causal = generates = False

    def __init__(self, file: ModelFile) -> None:
        file.require("attention.causal", "is_decoder", among=(False,))
        file.require(None, "position_embedding_type", among=("absolute",))
        activation = file.require(None, "hidden_act", among=("gelu", "relu", *TANH_GELU))
        self.width = width = file.count("embedding_length", "hidden_size")
        scope = Scope.of(file, width, self.epsilon(file))
        self.embedding = file.weight("token_embd.weight", None, width)
        places = file.weight("position_embd.weight", None, width, exact=True)
        if (first := self.first_position(file)) >= places.shape[0]:
            file.fail(f"pad_token_id leaves none of its {places.shape[0]} positions")
        self.places = weights.rows(places, first, places.shape[0])
        self.types = self.token_types(file)
        self.norm = scope.layer_norm("token_embd_norm")
        self.layers = [PostNorm(each, activation or "gelu") for each in scope.layers()]
        self.vocab_size, self.context_length = self.embedding.shape[0], self.places.shape[0]
        self.layer_count, self.caches, self.rotaries = file.layers, {}, ()

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_epsilon", "layer_norm_eps", default=_EPSILON)

    def first_position(self, file: ModelFile) -> int:
        return 0

    def token_types(self, file: ModelFile) -> Weight | None:
        """GGUF keeps the only type of RoBERTa as a vector, or leaves it out."""
        if not (stored := file.stored("token_types.weight")) and file.is_gguf:
            return None
        if stored and len(stored.shape) == 1:
            return weights.reshaped(file.weight("token_types.weight", self.width), 1, self.width)
        return file.weight("token_types.weight", None, self.width, exact=True)

    def __call__(self, batch: Batch) -> Tensor:
        graph, texts = batch.graph, WholeTexts(batch)
        with graph.scope("embedding"):
            x = look_up(self.embedding, batch.tokens)
            if self.types and self.types.shape[0] > 1:
                x = x + ops.gather_rows(graph.tensor(self.types), texts.types)
            elif self.types:
                x = x + graph.tensor(self.types)
            x = self.norm(x + ops.gather_rows(graph.tensor(self.places), texts.positions))
        for at, layer in enumerate(self.layers):
            with graph.scope(f"layer {at}"):
                x = layer(texts, x)
        batch.hidden = x
        return x

    def export(self, file: ModelFile, export: Export) -> None:
        export.architecture, export.tensors["position_embd.weight"] = "bert", self.places
        export.keys |= {"context_length": self.context_length, "attention.causal": False}
        export.keys["attention.head_count"] = self.layers[0].heads.query
        export.add_ffn_sizes()
        types = export.tensors.get("token_types.weight")
        if "cls.output.weight" in export.tensors and types and types.shape[0] > 1:
            export.beyond_llama_cpp("the token type that tells a document from its query")


class Roberta(Bert):
    """Its GGUF files are named `bert`, and have lost the positions that no token takes."""

    names = ("roberta", "xlm-roberta", "camembert")

    def first_position(self, file: ModelFile) -> int:
        return file.optional_count(None, "pad_token_id") + 1


class DistilBert(Bert):
    """It has no token types. Its GGUF files are named `bert` too."""

    names = ("distilbert",)
    dialect = Dialect(
        _DEFAULTS | {"num_hidden_layers": 6, "classifier_activation": "relu"},
        _NAMES
        | {f"attention.{part}_lin": f"attn_{part}" for part in "qkv"}
        | {"attention.out_lin": "attn_output", "sa_layer_norm": "attn_output_norm"}
        | {"ffn.lin1": "ffn_up", "ffn.lin2": "ffn_down", "output_layer_norm": "layer_output_norm"}
        | {"pre_classifier": "cls"},
        respell=_respelled,
        setting_names={"dim": "hidden_size", "activation": "hidden_act"}
        | {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"},
    )

    def epsilon(self, file: ModelFile) -> float:
        return _EPSILON

    def token_types(self, file: ModelFile) -> Weight | None:
        return None
