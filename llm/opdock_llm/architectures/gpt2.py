"""GPT-2: learned positions in the place of RoPE, LayerNorms, and an ungated MLP."""

import re

from opdock import Tensor, Weight, ops
from opdock_llm.modeling import weights
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import TANH_GELU, Attention, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import Layer, Transformer

_MATRICES = {
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_MASKS = ".attn.bias", ".attn.masked_bias"


def _as_in_llama(key: str) -> str:
    key = re.sub(r"^(transformer\.)?(?=(h|wte|wpe|ln_f)\.)", "model.", key)
    return key.replace("model.h.", "model.layers.").replace("model.wte.", "model.embed_tokens.")


def _convert(name: str, weight: Weight) -> Weight:
    """Its folders keep a layer's matrices as [inputs, outputs]."""
    is_matrix = name.removesuffix(".weight") in _MATRICES.values()
    return weights.transposed(weight) if is_matrix else weight


class Gpt2Layer(Layer):
    def __init__(self, scope: Scope) -> None:
        file, heads = scope.checkpoint, scope.heads()
        scale = heads.size**-0.5 if file.flag(None, "scale_attn_weights", default=True) else 1
        if file.flag(None, "scale_attn_by_inverse_layer_idx"):
            scale /= scope.index + 1
        super().__init__(scope, Attention(scope, heads, pairs=None, scale=scale))
        self.mixer_norm, self.ffn_norm = scope.layer_norm("attn_norm"), scope.layer_norm("ffn_norm")
        self.up = scope.linear("ffn_up", None)
        self.down = scope.linear("ffn_down", scope.width, self.up.outputs)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        x = self.needed(batch, x + self.mixer(batch, self.mixer_norm(x)))
        return x + self.down(ops.unary("gelu", self.up(self.ffn_norm(x))))


class Gpt2(Transformer[Gpt2Layer]):
    names = ("gpt2",)
    dialect = Dialect(
        defaults={"hidden_size": 768, "max_position_embeddings": 1024}
        | {"num_hidden_layers": 12, "num_attention_heads": 12},
        names=_MATRICES
        | {"wpe": "position_embd", "ln_1": "attn_norm", "ln_2": "ffn_norm", "ln_f": "output_norm"},
        convert=_convert,
        respell=_as_in_llama,
        setting_names={"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}
        | {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"},
        regroup=lambda every: {name: x for name, x in every.items() if not name.endswith(_MASKS)},
    )

    def __init__(self, file: ModelFile) -> None:
        file.require(None, "activation_function", among=TANH_GELU)
        super().__init__(file)
        self.positions = file.weight("position_embd.weight", None, self.scope.width)
        self.context_length = min(self.context_length, self.positions.shape[0])

    def layer(self, scope: Scope) -> Gpt2Layer:
        return Gpt2Layer(scope)

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_epsilon", "layer_norm_epsilon", default=1e-5)

    def last_norm(self, scope: Scope) -> Rowwise:
        return scope.layer_norm("output_norm")

    def embed(self, batch: Batch) -> Tensor:
        table = batch.graph.tensor(self.positions)
        return super().embed(batch) + ops.gather_rows(table, batch.positions(0))
