"""Llama, and the models that share its shape, such as SmolLM and TinyLlama.

GGUF also gives its name to Mistral and Mixtral, so a file may have experts or a window.
"""

from dataclasses import replace
from typing import ClassVar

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
        # transformers ignores a window in a Llama's config.json.
        slides = file.is_gguf or file.architecture != "llama"
        self.windows = windows_of(file, sliding_layers(file) if slides else [False] * file.layers)
        super().__init__(file)
        # Without a window that no sequence can outgrow, every cached prefix can be reused.
        self.caches = {
            at: replace(cache, window=None) if (cache.window or 0) >= self.context_length else cache
            for at, cache in self.caches.items()
        }

    def layer(self, scope: Scope) -> PreNorm:
        if scope.checkpoint.flag(None, "mlp_bias") and "ffn_up.bias" not in scope:
            scope.checkpoint.fail("mlp_bias is set in config.json, but it has no such biases")
        return PreNorm(scope, self.attention(scope), self.ffn(scope))

    def attention(self, scope: Scope) -> Attention:
        return Attention(scope, pairs=self.pairs, window=self.windows[scope.index])

    def ffn(self, scope: Scope) -> Rowwise:
        routed = scope.checkpoint.optional_count("expert_count") or "ffn_gate_inp.weight" in scope
        return Experts(scope, "silu") if routed else GatedFfn(scope, "silu")
