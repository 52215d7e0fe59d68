"""What Gemma 3 and 4 share: sliding and global layers, and a norm on both sides of each part."""

import math
from typing import TypeVar

from opdock import Tensor, ops
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.layers import TANH_GELU, Mixer, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rotary import export_rope
from opdock_llm.modeling.transformer import Layer, Transformer
from opdock_llm.modeling.windows import sliding_layers, windows_of

DEFAULTS = {
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Sandwich(Layer):
    def __init__(self, scope: Scope, mixer: Mixer, ffn: Rowwise) -> None:
        """`ffn` reads the stream itself, and so applies its own first norm."""
        super().__init__(scope, mixer)
        self.mixer_norm = scope.rms_norm("attn_norm")
        self.after_mixer = scope.rms_norm("post_attention_norm")
        self.ffn, self.after_ffn = ffn, scope.rms_norm("post_ffw_norm")

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        x = self.needed(batch, x + self.after_mixer(self.mixer(batch, self.mixer_norm(x))))
        return x + self.after_ffn(self.ffn(x))


def normed(scope: Scope, ffn: Rowwise) -> Rowwise:
    norm = scope.rms_norm("ffn_norm")
    return lambda x: ffn(norm(x))


S = TypeVar("S", bound=Sandwich)


class Gemma(Transformer[S]):
    def __init__(self, file: ModelFile) -> None:
        if file.is_gguf:
            file.number("rope.freq_base")  # The usual default would be a hundredth of Gemma's.
        file.require(None, "hidden_activation", among=TANH_GELU)
        file.require(None, "attn_logit_softcapping", among=(0,))
        file.require(None, "use_bidirectional_attention", among=(False, "vision"))
        self.softcap = file.optional_number("final_logit_softcapping", "final_logit_softcapping")
        self.windows = windows_of(file, self.sliding(file))
        super().__init__(file)

    def sliding(self, file: ModelFile) -> list[bool]:
        return sliding_layers(file, period=6)

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(batch) * math.sqrt(self.scope.width)

    def __call__(self, batch: Batch) -> Tensor:
        logits, cap = super().__call__(batch), self.softcap
        return cap * ops.unary("tanh", logits / cap) if cap else logits

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        export.windows(self.windows, period=6)
        size = min(cache.key_size for cache in self.caches.values())
        export_rope(file, size, export, local=True)
