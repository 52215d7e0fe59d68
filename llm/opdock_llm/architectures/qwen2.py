"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in its upper layers."""

from typing import ClassVar

from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import SILU, Attention, GatedFfn, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import PreNorm, Transformer

DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class Qwen2(Transformer[PreNorm]):
    names: ClassVar[tuple[str, ...]] = ("qwen2",)
    dialect = Dialect(DEFAULTS)

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        if file.setting(None, "dual_chunk_attention_config"):  # It is plain within one chunk.
            chunk = file.count(None, "dual_chunk_attention_config.chunk_size")
            self.context_length = min(self.context_length, chunk)

    def layer(self, scope: Scope) -> PreNorm:
        scope.checkpoint.require(None, "hidden_act", among=SILU)
        return PreNorm(scope, self.attention(scope), self.ffn(scope))

    def attention(self, scope: Scope) -> Attention:
        return Attention(scope, window=self.window(scope))

    def ffn(self, scope: Scope) -> Rowwise:
        return GatedFfn(scope, "silu")

    def window(self, scope: Scope) -> int | None:
        """The layer's sliding window, which only config.json can ask for."""
        file = scope.checkpoint
        kinds = file.kinds(None, "layer_types", among=("full_attention", "sliding_attention"))
        if not file.flag(None, "use_sliding_window"):
            if "sliding_attention" in kinds:
                file.fail("layer_types has sliding layers, but use_sliding_window is not set")
            return None
        slides = kinds[scope.index] == "sliding_attention" if kinds else self.slides(scope)
        return (file.optional_count(None, "sliding_window") or None) if slides else None

    def slides(self, scope: Scope) -> bool:
        return scope.index >= scope.checkpoint.optional_count(None, "max_window_layers")


class Qwen2Vl(Qwen2):
    names = ("qwen2vl", "qwen25vl", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    dialect = Dialect(
        DEFAULTS
        | {"hidden_size": 8192, "num_hidden_layers": 80, "max_window_layers": 80}
        | {"num_attention_heads": 64, "num_key_value_heads": 8}
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    )
