"""Phi-3 and Phi-4: Llama with fused projections, perhaps a window, and LongRoPE."""

from collections.abc import Mapping
from typing import Any

from opdock_llm.architectures.llama import DEFAULTS, Llama
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, GatedFfn, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import Transformer


def _corrections(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Files from before August 2024 state no window. Only the 4K models had one within reach."""
    is_4k = keys.get("block_count") in (32, 40) and keys.get("context_length") == 4096
    key = "attention.sliding_window"
    return {key: 2047} if is_4k and key not in keys else {}


class Phi3(Llama):
    names = ("phi3",)
    dialect = Dialect(
        DEFAULTS
        | {"hidden_size": 3072, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        corrections=_corrections,
    )

    def attention(self, scope: Scope) -> Attention:
        return Attention(scope, window=self.windows[scope.index])

    def ffn(self, scope: Scope) -> Rowwise:
        return GatedFfn(scope, "silu", fused=True)

    def export(self, file: ModelFile, export: Export) -> None:
        Transformer.export(self, file, export)  # Its q and k keep their order.
        export.keys["attention.sliding_window"] = 0
        self.export_windows(export)
