"""LFM2's mixture of experts: LFM2 with routed FFNs after its first layers."""

from dataclasses import replace

import numpy as np

from opdock import Tensor, dtypes, ops
from opdock_llm.architectures.lfm2 import Lfm2
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.layers import Experts, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile

_SIGMOID = 2
"""GGUF's number for that gating function."""
_TOTAL_EPS = 1e-6


class SigmoidExperts(Experts):
    """Each expert's score is a sigmoid. A bias may sway which are chosen, but not their shares."""

    def __init__(self, layer: Scope) -> None:
        file = layer.checkpoint
        file.require("expert_gating_func", among=(_SIGMOID,))
        renormalize = file.flag("expert_weights_norm", "norm_topk_prob", default=True)
        super().__init__(layer, "silu", renormalize=renormalize)
        self.gain = file.optional_number("expert_weights_scale", "routed_scaling_factor") or 1
        biased = file.flag(None, "use_expert_bias", default="exp_probs_b.bias" in layer)
        self.bias = layer.weight("exp_probs_b.bias", self.router.outputs) if biased else None

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = ops.unary("sigmoid", self.router(x))
        tokens, count = scores.shape
        _, ids = ops.top_k(scores + x.graph.tensor(self.bias) if self.bias else scores, k=self.used)
        places = ids + x.graph.constant(count * np.arange(tokens)[:, None], dtypes.i32)
        shares = ops.gather_rows(scores.reshape(scores.size, 1), places.reshape(places.size))
        shares = shares.reshape(*ids.shape)
        if self.renormalize:
            shares = shares / (ops.reduce("sum", shares) + _TOTAL_EPS)
        return shares if self.gain == 1 else shares * self.gain, ids


class Lfm2Moe(Lfm2):
    names = ("lfm2moe", "lfm2_moe")
    dialect = replace(
        Lfm2.dialect,
        defaults={**Lfm2.dialect.defaults, "hidden_size": 2048}
        | {"num_experts_per_tok": 4, "use_expert_bias": True},
        names={**Lfm2.dialect.names, "feed_forward.gate": "ffn_gate_inp"}
        | {"feed_forward.expert_bias": "exp_probs_b.bias"},
    )

    def ffn(self, scope: Scope) -> Rowwise:
        return super().ffn(scope) if "ffn_gate.weight" in scope else SigmoidExperts(scope)

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        dense = sum(name.endswith("ffn_gate.weight") for name in export.tensors)
        renormalize = file.flag(None, "norm_topk_prob", default=True)
        export.keys |= {"leading_dense_block_count": dense, "expert_gating_func": _SIGMOID}
        export.keys["expert_weights_norm"] = renormalize
        if not (renormalize and file.flag(None, "use_expert_bias")):
            export.beyond_llama_cpp("routing without a bias or without norm_topk_prob")
