"""Gemma 3."""

from opdock import Weight
from opdock_llm.architectures.gemma import DEFAULTS, NAMES, Gemma, Sandwich, normed
from opdock_llm.modeling import weights
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, GatedFfn, Scope

_LAYERS_OF_27B = 62


def _convert(name: str, weight: Weight) -> Weight:
    is_norm = name.endswith("norm.weight")
    return weights.mapped(weight, lambda offset: 1 + offset) if is_norm else weight


class Gemma3(Gemma[Sandwich]):
    names = ("gemma3", "gemma3_text")
    dialect = Dialect(
        DEFAULTS
        | {"num_hidden_layers": 26, "query_pre_attn_scalar": 256}
        | {"sliding_window": 4096, "rope_theta": 1e6},
        NAMES,
        _convert,
    )

    def layer(self, scope: Scope) -> Sandwich:
        file, heads, window = scope.checkpoint, scope.heads(), self.windows[scope.index]
        # GGUF does not store this. It is the head size in every model but one.
        usual = scope.width / heads.query if file.layers == _LAYERS_OF_27B else heads.size
        attention = Attention(
            scope,
            heads,
            window=window,
            local_rope=window is not None,
            scale=file.number(None, "query_pre_attn_scalar", default=usual) ** -0.5,
            qk_norm=scope.rms_norm,
        )
        return Sandwich(scope, attention, normed(scope, GatedFfn(scope, "gelu")))
