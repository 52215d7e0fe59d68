"""Gemma 4's assistant: a few narrow layers that guess the next token from the target's cache.

It keeps no state. Each layer attends to the target's last keys and values of its own kind.
"""

import math
from dataclasses import replace

from opdock import Tensor, Weight, dtypes, ops
from opdock_llm.architectures.gemma4 import Gemma4
from opdock_llm.modeling.architecture import Architecture, DraftHead
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Heads, Scope
from opdock_llm.modeling.model_file import ModelFile

_OUTER_SETTINGS = (
    "backbone_hidden_size",
    "use_ordered_embeddings",
    "num_centroids",
    "centroid_intermediate_top_k",
)
_OUTER_NAMES = {
    "pre_projection.weight": "nextn.pre_projection.weight",
    "post_projection.weight": "nextn.post_projection.weight",
    "masked_embedding.centroids.weight": "masked_embd_centroids.weight",
    "masked_embedding.token_ordering": "masked_embd_ordering",
}


class Clusters:
    """A head that scores only the tokens in the likeliest few of many equal clusters."""

    def __init__(self, scope: Scope, head: Weight) -> None:
        file, self.head, vocab_size = scope.checkpoint, head, head.shape[0]
        count = file.count(None, "num_centroids", default=2048)
        self.used = file.count(None, "centroid_intermediate_top_k", default=32)
        if vocab_size % count or self.used > count:
            file.fail(f"it cannot use {self.used} of {count} equal clusters of {vocab_size} tokens")
        self.centroids = scope.linear("masked_embd_centroids", count)
        members = file.permutation("masked_embd_ordering", vocab_size)
        self.members = Weight.from_array("the clusters", members.reshape(count, -1), dtypes.i32)

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        graph, (rows, width) = x.graph, x.shape
        _, chosen = ops.top_k(self.centroids(x), k=self.used)
        ids = ops.gather_rows(graph.tensor(self.members), chosen.reshape(chosen.size))
        head = ops.gather_rows(graph.tensor(self.head), ids.reshape(ids.size))
        logits = ops.matmul(x[:, None], head.reshape(rows, -1, width))
        return {"ids": ids.reshape(rows, -1), "logits": logits.reshape(rows, -1)}


class Gemma4Assistant(Gemma4, DraftHead):
    names = ("gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant")
    dialect = Dialect(
        {**Gemma4.dialect.defaults, "hidden_size_per_layer_input": 0},
        Gemma4.dialect.names,
        outer_names=_OUTER_NAMES,
        outer_settings=_OUTER_SETTINGS,
    )

    def __init__(self, file: ModelFile, target: Architecture) -> None:
        if not isinstance(target, Gemma4):
            file.fail(f"this is an assistant of Gemma 4, and the model is a {target.names[0]}")
        self.target, width = target, target.scope.width
        stated = file.count("embedding_length_out", "backbone_hidden_size", default=width)
        if stated != width:
            file.fail(f"it assists a model of width {stated}, and this one's is {width}")
        file.setting("expert_count")  # Its tensors are dense, even if its settings name experts.
        super().__init__(file)
        if self.vocab_size != target.vocab_size:
            file.fail(f"it has {self.vocab_size} tokens, and the model has {target.vocab_size}")
        self.into = self.scope.linear("nextn.pre_projection", self.scope.width, 2 * width)
        self.out_of = self.scope.linear("nextn.post_projection", width)
        clustered = file.flag(None, "use_ordered_embeddings")  # GGUF's form scores every token.
        self.clusters = Clusters(self.scope, self.head.weight) if clustered else None

    def source(self, scope: Scope, heads: Heads) -> int:
        file, target, window = scope.checkpoint, self.target, self.windows[scope.index]
        needs = KeyValues(heads.key_value, heads.size, heads.size, window)
        alike = [at for at, cache in target.caches.items() if bool(cache.window) == bool(window)]
        if not alike or target.caches[alike[-1]] != needs:
            has = _described(target.caches[alike[-1]]) if alike else "no such layer"
            file.fail(f"its layer {scope.index} reads {_described(needs)}, and the model has {has}")
        return alike[-1]

    def embed(self, batch: Batch) -> Tensor:
        """The target's embedding of each token, beside the `hidden` row that chose that token."""
        graph, (tokens,), width = batch.graph, batch.tokens.shape, self.target.scope.width
        both = graph.empty(dtypes.f32, (tokens, 2 * width))
        embedded = ops.gather_rows(graph.tensor(self.target.embedding), batch.tokens)
        ops.copy(embedded * math.sqrt(width), out=both[:, :width])
        ops.copy(graph.input("hidden", dtypes.f32, (tokens, width)), out=both[:, width:])
        return self.into(both)

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        x = self.norm(self.body(batch, self.embed(batch)))
        scores = self.clusters(x) if self.clusters else {"logits": self.head(x)}
        return scores | {"hidden": self.out_of(x)}


def check_kind(file: ModelFile) -> None:
    """Refuse a drafting head of another kind. Its weights need not be there."""
    if file.kind not in Gemma4Assistant.names:
        file.fail(f"unknown drafter {file.kind!r}; opdock runs {', '.join(Gemma4Assistant.names)}")


def assistant_of(file: ModelFile, target: Architecture) -> Gemma4Assistant:
    check_kind(file)
    file = replace(file, dialect=Gemma4Assistant.dialect)
    assistant = Gemma4Assistant(file, target)
    file.refuse_unused()
    return assistant


def _described(cache: KeyValues) -> str:
    window = f" in a window of {cache.window}" if cache.window else ""
    return f"{cache.heads} key and value heads of {cache.key_size}{window}"
