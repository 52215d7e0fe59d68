"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from collections.abc import Mapping
from typing import Any

from opdock import Tensor, Weight, ops
from opdock_llm.modeling import weights
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, Experts, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import PreNorm, Transformer
from opdock_llm.modeling.windows import sliding_layers, windows_of

_DEFAULTS = {
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False}
    | {"original_max_position_embeddings": 4096},
}
_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
_OLLAMA_NAMES = {
    "attn_out": "attn_output",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm": "post_attention_norm",
}


def _convert(name: str, weight: Weight) -> Weight:
    """Its folders keep experts that are not in MXFP4 as [experts, inputs, outputs]."""
    is_plain_stack = name.endswith("_exps.weight") and weight.dtype.block == 1
    return weights.transposed(weight) if is_plain_stack else weight


def _gate_and_up_apart(every: dict[str, Weight]) -> dict[str, Weight]:
    """Where the two share a bias, as in folders and ollama's first files, their rows alternate."""
    result = dict(every)
    for name in every:
        stem = name.rpartition(".")[0]
        if stem.endswith("gate_up_exps") and f"{stem}.bias" in every:
            for part, rows in zip(("gate", "up"), weights.unzipped(result.pop(name)), strict=True):
                result[name.replace("gate_up", part)] = rows
    return result


def _corrections(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Older converters, and ollama's, leave out what every published model has."""
    usual = {"rope.scaling.yarn_truncate": False}
    usual_kind = {"rope.scaling.type": "yarn"} if keys.get("rope.scaling.factor") else {}
    return {key: value for key, value in (usual | usual_kind).items() if key not in keys}


class ClampedExperts(Experts):
    def __init__(self, layer: Scope) -> None:
        super().__init__(layer, "silu", biased=True)
        self.alpha = layer.checkpoint.number(None, "swiglu_alpha", default=1.702)
        self.limit = layer.checkpoint.number(None, "swiglu_limit", default=7)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        """`gate * sigmoid(alpha * gate) * (up + 1)`, after clamping both."""
        gate = ops.binary("min", gate, self.limit)
        up = ops.binary("max", ops.binary("min", up, self.limit), -self.limit)
        return ops.glu("silu", gate * self.alpha, (up + 1) * (1 / self.alpha))


class GptOss(Transformer[PreNorm]):
    names = ("gpt-oss", "gptoss", "gpt_oss")
    dialect = Dialect(
        _DEFAULTS,
        _NAMES,
        _convert,
        aliases=_OLLAMA_NAMES,
        corrections=_corrections,
        regroup=_gate_and_up_apart,
    )

    def __init__(self, file: ModelFile) -> None:
        if file.is_gguf:  # The usual defaults are far from its values.
            file.number("rope.freq_base")
            file.count("attention.sliding_window")
        self.windows = windows_of(file, sliding_layers(file, period=2))
        super().__init__(file)

    def layer(self, scope: Scope) -> PreNorm:
        attention = Attention(scope, window=self.windows[scope.index], sinks=True)
        return PreNorm(scope, attention, ClampedExperts(scope), ffn_norm="post_attention_norm")

    def epsilon(self, file: ModelFile) -> float:
        return file.number("attention.layer_norm_rms_epsilon", "rms_norm_eps", default=1e-5)

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        export.windows(self.windows, period=2)
