"""LFM2: short gated convolutions in most layers, and attention in the rest."""

from typing import ClassVar

from opdock import Tensor
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import (
    Attention,
    Convolution,
    GatedFfn,
    Mixer,
    Rowwise,
    Scope,
    split,
)
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import PreNorm, Transformer


class ShortConvolution(Mixer):
    def __init__(self, layer: Scope) -> None:
        file, self.width = layer.checkpoint, layer.width
        taps = file.count("shortconv.l_cache", "conv_L_cache")
        self.input = layer.linear("shortconv.in_proj", 3 * self.width)
        self.convolution = Convolution(layer, "shortconv.conv", self.width, taps)
        self.output = layer.linear("shortconv.out_proj", self.width)
        self.recurrences = self.convolution.recurrences
        if file.flag(None, "conv_bias") and not self.convolution.bias:
            file.fail("conv_bias is set in config.json, but it has no such biases")

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        before, after, x = split(self.input(x), self.width, self.width, self.width)
        return self.output(after * self.convolution(batch, before * x))


class Lfm2(Transformer[PreNorm]):
    names: ClassVar[tuple[str, ...]] = ("lfm2",)
    dialect = Dialect(
        defaults={
            "hidden_size": 2560,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 128000,
            "rope_theta": 1e6,
            "conv_L_cache": 3,
        },
        names={
            "embedding_norm": "token_embd_norm",
            "operator_norm": "attn_norm",
            "self_attn.out_proj": "attn_output",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv": "shortconv.conv",
            "conv.out_proj": "shortconv.out_proj",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w3": "ffn_up",
            "feed_forward.w2": "ffn_down",
        },
        aliases={"output_norm": "token_embd_norm"},
    )

    def layer(self, scope: Scope) -> PreNorm:
        scope.checkpoint.kinds(None, "layer_types", among=("full_attention", "conv"))
        # Files state a layer's kind in several ways, but its tensors always tell.
        mixer = (
            Attention(scope, qk_norm=scope.rms_norm)
            if "attn_output.weight" in scope
            else ShortConvolution(scope)
        )
        return PreNorm(scope, mixer, self.ffn(scope))

    def ffn(self, scope: Scope) -> Rowwise:
        return GatedFfn(scope, "silu")

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_rms_epsilon", "norm_eps", default=1e-5)

    def last_norm(self, scope: Scope) -> Rowwise:
        return scope.rms_norm("token_embd_norm")  # In spite of its name, it comes last.

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        # llama.cpp knows a convolution by its lack of heads.
        heads = [x.heads if (x := self.caches.get(at)) else 0 for at in range(self.layer_count)]
        export.keys["attention.head_count_kv"] = heads
        if any(name.endswith(".bias") and "shortconv" in name for name in export.tensors):
            export.beyond_llama_cpp("biases in its convolutions")
