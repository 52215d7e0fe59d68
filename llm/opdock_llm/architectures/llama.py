"""Llama, and the models that share its shape, such as SmolLM and TinyLlama."""

from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import SILU, Attention, GatedFfn, Scope
from opdock_llm.modeling.transformer import PreNorm, Transformer


class Llama(Transformer[PreNorm]):
    names = ("llama",)
    dialect = Dialect({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32})

    def layer(self, scope: Scope) -> PreNorm:
        file = scope.checkpoint
        file.require(None, "hidden_act", among=SILU)
        file.require("expert_count", among=(0,))  # Mixtral's files are named llama too.
        if file.flag(None, "mlp_bias") and "ffn_up.bias" not in scope:
            file.fail("mlp_bias is set in config.json, but it has no such biases")
        # GGUF permutes the rows of q and k, which brings the two members of a pair together.
        attention = Attention(scope, pairs="adjacent" if file.is_gguf else "halves")
        return PreNorm(scope, attention, GatedFfn(scope, "silu"))
