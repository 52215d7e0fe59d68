"""Mistral and its kin: Llama with sliding windows, with experts, or with tempered queries."""

from typing import ClassVar

from opdock_llm.architectures import llama
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, Scope
from opdock_llm.modeling.rotary import TEMPERATURE

_DEFAULTS = llama.DEFAULTS | {"num_key_value_heads": 8, "max_position_embeddings": 131072}


class Mistral(llama.Llama):
    names: ClassVar[tuple[str, ...]] = ("mistral", "ministral", "mistral3")
    dialect = Dialect(_DEFAULTS | {"sliding_window": 4096})

    def attention(self, scope: Scope) -> Attention:
        window, tempered = self.windows[scope.index], bool(scope.checkpoint.setting(*TEMPERATURE))
        return Attention(scope, pairs=self.pairs, window=window, tempered=tempered)


class Ministral3(Mistral):
    names = ("ministral3",)
    dialect = Dialect(
        _DEFAULTS
        | {"num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144}
        | {
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16}
            | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
            | {"mscale": 1, "mscale_all_dim": 1},
        }
    )


class Mixtral(llama.Llama):
    names = ("mixtral",)
    dialect = Dialect(
        _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        {"block_sparse_moe.gate": "ffn_gate_inp"},
    )
