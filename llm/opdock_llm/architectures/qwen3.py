"""Qwen3: Qwen2 with a norm on each head of q and k, and a dense or a routed FFN."""

from typing import ClassVar

from opdock import Weight
from opdock_llm.architectures.qwen2 import DEFAULTS, Qwen2
from opdock_llm.modeling import weights
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, Experts, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile


class Qwen3(Qwen2):
    names: ClassVar[tuple[str, ...]] = ("qwen3",)
    dialect = Dialect(DEFAULTS | {"head_dim": 128})

    def attention(self, scope: Scope) -> Attention:
        return Attention(scope, window=self.window(scope), qk_norm=scope.rms_norm)


class Qwen3Vl(Qwen3):
    names = ("qwen3vl", "qwen3_vl", "qwen3_vl_text")
    dialect = Dialect(
        {**Qwen3.dialect.defaults, "rope_theta": 5e5, "max_position_embeddings": 128000}
    )


class Qwen3Moe(Qwen3):
    names: ClassVar[tuple[str, ...]] = ("qwen3moe", "qwen3_moe")
    dialect = Dialect(
        DEFAULTS
        | {"hidden_size": 2048, "num_hidden_layers": 24, "num_key_value_heads": 4}
        | {"num_experts_per_tok": 8, "norm_topk_prob": False}
    )

    def ffn(self, scope: Scope) -> Rowwise:
        if "ffn_gate.weight" in scope:  # As `mlp_only_layers` and `decoder_sparse_step` leave it.
            return super().ffn(scope)
        file = scope.checkpoint
        renormalize = file.flag("expert_weights_norm", "norm_topk_prob", default=True)
        return Experts(scope, "silu", renormalize=renormalize)

    def slides(self, scope: Scope) -> bool:
        return True

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        if not file.flag(None, "norm_topk_prob", default=True):
            export.keys["expert_weights_norm"] = False
            export.beyond_llama_cpp("routing without norm_topk_prob")
        if any(name.endswith("ffn_gate.weight") for name in export.tensors):
            export.beyond_llama_cpp("dense layers")


def _outputs_first(every: dict[str, Weight]) -> dict[str, Weight]:
    """Its published folders keep the experts as [experts, inputs, outputs], and others do not."""
    result = dict(every)
    for name in filter(lambda name: name.endswith("gate_up_exps.weight"), every):
        down = name.replace("gate_up", "down")
        if down in every and every[name].shape[-1:] == tuple(2 * n for n in every[down].shape[1:2]):
            result |= {each: weights.transposed(every[each]) for each in (name, down)}
    return result


class Qwen3VlMoe(Qwen3Moe):
    names = ("qwen3vlmoe", "qwen3_vl_moe", "qwen3_vl_moe_text")
    dialect = Dialect(
        {**Qwen3Moe.dialect.defaults, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"rope_theta": 5e5, "max_position_embeddings": 128000}
        | {"num_experts_per_tok": 4, "norm_topk_prob": True},
        regroup=_outputs_first,
    )
