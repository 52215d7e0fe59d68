"""Llama, and the models that share its shape, such as SmolLM and TinyLlama.

GGUF also gives its name to Mistral and Mixtral, so a file may have experts or a window.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from opdock import Weight
from opdock_llm.modeling import weights
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import SILU, Attention, Experts, GatedFfn, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import PreNorm, Transformer
from opdock_llm.modeling.windows import sliding_layers, windows_of

DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}


class Llama(Transformer[PreNorm]):
    names: ClassVar[tuple[str, ...]] = ("llama",)
    dialect = Dialect(DEFAULTS)

    def __init__(self, file: ModelFile) -> None:
        file.require(None, "hidden_act", among=SILU)
        # GGUF permutes the rows of q and k, which brings the two members of a pair together.
        self.pairs = "adjacent" if file.is_gguf else "halves"
        self.windows = windows_of(file, self.sliding(file))
        super().__init__(file)
        # Without a window that no sequence can outgrow, every cached prefix can be reused.
        self.caches = {
            at: replace(cache, window=None) if (cache.window or 0) >= self.context_length else cache
            for at, cache in self.caches.items()
        }

    def sliding(self, file: ModelFile) -> list[bool]:
        # transformers ignores a window in a Llama's config.json.
        slides = file.is_gguf or file.architecture != "llama"
        return sliding_layers(file) if slides else [False] * file.layers

    def layer(self, scope: Scope) -> PreNorm:
        if scope.checkpoint.flag(None, "mlp_bias") and "ffn_up.bias" not in scope:
            scope.checkpoint.fail("mlp_bias is set in config.json, but it has no such biases")
        return PreNorm(scope, self.attention(scope), self.ffn(scope))

    def attention(self, scope: Scope) -> Attention:
        return Attention(scope, pairs=self.pairs, window=self.windows[scope.index])

    def ffn(self, scope: Scope) -> Rowwise:
        routed = scope.checkpoint.optional_count("expert_count") or "ffn_gate_inp.weight" in scope
        return Experts(scope, "silu") if routed else GatedFfn(scope, "silu")

    def export(self, file: ModelFile, export: Export) -> None:
        export.architecture = (
            "mistral3" if "attention.temperature_scale" in export.keys else "llama"
        )
        super().export(file, export)
        self.export_windows(export)
        size, turned = export.keys["attention.key_length"], export.keys["rope.dimension_count"]
        head = np.r_[np.arange(turned).reshape(2, -1).T.flat, turned:size]

        def paired(weight: Weight) -> Weight:
            return weights.taken(
                weight, np.arange(weight.shape[0]).reshape(-1, size)[:, head].ravel()
            )

        export.change(("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"), paired)

    def export_windows(self, export: Export) -> None:
        if any(self.windows):
            export.windows(self.windows, period=None)
        if any(cache.window for cache in self.caches.values()):
            export.beyond_llama_cpp("sliding windows")
