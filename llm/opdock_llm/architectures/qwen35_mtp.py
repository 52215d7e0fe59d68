"""Qwen3.5's head for multi-token prediction: one attention layer that guesses the token after next.

At each position it reads that token's embedding beside the hidden state that came before it. Its
keys and values lie in the model's cache, and the model's own steps write them. So they are shared,
checkpointed and rolled back with the rest of a sequence's state.
"""

from dataclasses import replace

import numpy as np

from opdock import Tensor, dtypes, ops
from opdock_llm.architectures.qwen35 import Qwen35
from opdock_llm.files import Folder
from opdock_llm.modeling.architecture import Architecture, DraftHead
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.layers import Attention
from opdock_llm.modeling.model_file import ModelFile

_LAST_HIDDEN = "the last hidden state"
_OWN_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
"""GGUF's names for a folder's `mtp.*`, beside the layer's."""


class Qwen35Mtp(DraftHead):
    names = ("qwen35-mtp",)

    def __init__(self, file: ModelFile, target: Qwen35) -> None:
        at, width, self.target = target.layer_count, target.scope.width, target
        scope = replace(target.scope, checkpoint=file, prefix=f"blk.{at}.", index=at)
        mixers = (layer.mixer for layer in target.layers)
        heads = next((x.heads for x in mixers if isinstance(x, Attention)), None)
        self.token_norm, self.hidden_norm = (scope.rms_norm(f"nextn.{x}norm") for x in "eh")
        self.into = scope.linear("nextn.eh_proj", width, 2 * width)
        self.attention_norm = scope.rms_norm("attn_norm")
        self.attention = Attention(scope, heads, qk_norm=scope.rms_norm, gated=True)
        self.ffn_norm, self.ffn = scope.rms_norm("post_attention_norm"), target.ffn(scope)
        self.vocab_size = size = target.vocab_size
        # Where the file has none of its own, it shares the model's.
        self.embedding, self.norm, self.head = target.embedding, target.norm, target.head
        if "nextn.embed_tokens.weight" in scope:
            self.embedding = scope.weight("nextn.embed_tokens.weight", size, width)
        if "nextn.shared_head_norm.weight" in scope:
            self.norm = scope.rms_norm("nextn.shared_head_norm")
        if "nextn.shared_head_head.weight" in scope:
            self.head = scope.linear("nextn.shared_head_head", size)
        self.caches, self.rotaries = self.attention.caches, self.attention.rotaries
        self.recurrences = {_LAST_HIDDEN: (1, width)}

    def __call__(self, batch: Batch) -> Tensor:
        return self.predict(batch)["logits"]

    def follow(self, batch: Batch, hidden: Tensor) -> None:
        # A convolution with the taps 1 and 0 gives each token the row of the one before it.
        delay = batch.graph.constant(np.tile([1.0, 0.0], (hidden.shape[1], 1)))
        x = self._joined(batch, batch.convolve(_LAST_HIDDEN, hidden, delay))
        self.attention.store(batch, self.attention_norm(x))

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        shape = batch.tokens.size, self.target.scope.width
        x = self._joined(batch, batch.graph.input("hidden", dtypes.f32, shape))
        x = x + self.attention(batch, self.attention_norm(x))
        x = self.norm(x + self.ffn(self.ffn_norm(x)))
        return {"logits": self.head(x), "hidden": x}

    def _joined(self, batch: Batch, hidden: Tensor) -> Tensor:
        graph, (tokens, width) = batch.graph, hidden.shape
        embedded = batch.with_images(ops.gather_rows(graph.tensor(self.embedding), batch.tokens))
        both = graph.empty(dtypes.f32, (tokens, 2 * width))
        ops.copy(self.token_norm(embedded), out=both[:, :width])
        ops.copy(self.hidden_norm(hidden), out=both[:, width:])
        return self.into(both)


def is_head_alone(file: ModelFile) -> bool:
    """Whether it has the head without the model, as llama.cpp's converter writes with `--mtp`."""
    further = file.optional_count("nextn_predict_layers")
    return bool(further) and "blk.0.attn_norm.weight" not in file


def head_of(file: ModelFile, target: Architecture) -> Qwen35Mtp:
    """The head in a model's own file, or in one that has the head alone."""
    if not isinstance(target, Qwen35):
        file.fail(f"opdock runs no MTP head of a {target.names[0]}; name a drafter with -md")
    block, dialect = f"blk.{target.layer_count}.", target.dialect
    source = _as_a_layer(x, target.layer_count) if isinstance(x := file.file, Folder) else x
    names = {**dialect.names, **{f"mtp.{key}": name for key, name in _OWN_NAMES.items()}}
    file = replace(file, file=source, dialect=replace(dialect, names=names))
    if f"{block}nextn.eh_proj.weight" not in file:
        tensors = f"{block}nextn.*" if file.is_gguf else "mtp.*"
        file.fail(f"it has no MTP head for this model: there are no tensors {tensors}")
    head = Qwen35Mtp(file, target)
    file.refuse_unused_in([target.layer_count])
    return head


def _as_a_layer(folder: Folder, index: int) -> Folder:
    """The folder with just the head's tensors, named as if they were one more layer's."""
    weights = {}
    for key, weight in folder.weights.items():
        if (name := key.removeprefix("model.")).startswith("mtp."):
            name = name.removeprefix("mtp.layers.0.")
            if not name.startswith("mtp.layers."):  # Any further layer guesses further ahead.
                weights[f"model.layers.{index}.{name}"] = weight
    return replace(folder, weights=weights)
