"""Phi-1 and Phi-2: attention and an ungated MLP side by side, behind one LayerNorm."""

from opdock import Tensor, ops
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import TANH_GELU, Attention, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import Layer, Transformer


class Parallel(Layer):
    def __init__(self, scope: Scope) -> None:
        normed = scope.checkpoint.flag(None, "qk_layernorm", default="attn_q_norm.weight" in scope)
        super().__init__(scope, Attention(scope, qk_norm=scope.layer_norm if normed else None))
        self.norm = scope.layer_norm("attn_norm")
        self.up = scope.linear("ffn_up", None)
        self.down = scope.linear("ffn_down", scope.width, self.up.outputs)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = self.needed(batch, x + self.mixer(batch, normed))
        return x + self.down(ops.unary("gelu", self.up(self.needed(batch, normed))))


class Phi2(Transformer[Parallel]):
    names = ("phi2", "phi")
    dialect = Dialect(
        defaults={
            "hidden_size": 2048,
            "num_hidden_layers": 24,
            "num_attention_heads": 32,
            "partial_rotary_factor": 0.5,
        },
        names={
            "final_layernorm": "output_norm",
            "self_attn.dense": "attn_output",
            "mlp.fc1": "ffn_up",
            "mlp.fc2": "ffn_down",
        },
    )

    def layer(self, scope: Scope) -> Parallel:
        scope.checkpoint.require(None, "hidden_act", among=TANH_GELU)
        return Parallel(scope)

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_epsilon", "layer_norm_eps", default=1e-5)

    def last_norm(self, scope: Scope) -> Rowwise:
        return scope.layer_norm("output_norm")

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        if any(name.endswith("attn_q_norm.weight") for name in export.tensors):
            export.beyond_llama_cpp("qk_layernorm")
