"""Gemma 3."""

from collections.abc import Mapping
from typing import Any

from opdock import Weight
from opdock_llm.architectures.gemma import DEFAULTS, NAMES, Gemma, Sandwich, normed
from opdock_llm.modeling import weights
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, GatedFfn, Scope

_LAYERS_OF_27B = 62
_LAYERS_OF_SCALED = 34, 48, _LAYERS_OF_27B
_SCALED_CONTEXT = 131072


def _convert(name: str, weight: Weight) -> Weight:
    is_norm = name.endswith("norm.weight")
    return weights.mapped(weight, lambda offset: 1 + offset) if is_norm else weight


def _corrections(keys: Mapping[str, Any]) -> dict[str, Any]:
    """ollama's converter never writes the linear scaling of the 4B, 12B and 27B models.

    For one with a vision tower it writes no RoPE and no epsilon at all.
    """
    changes: dict[str, Any] = {}
    is_large = keys.get("block_count") in _LAYERS_OF_SCALED
    is_long = type(context := keys.get("context_length")) is int and context >= _SCALED_CONTEXT
    is_bare = not any(key.startswith(("rope.", "attention.layer_norm_rms")) for key in keys)
    if is_bare:
        changes["rope.freq_base"] = 1e6
    lacks_scaling = "rope.local.freq_base" in keys and "rope.scaling.factor" not in keys
    if (is_bare and (is_large or is_long)) or (lacks_scaling and is_large and is_long):
        changes["rope.scaling.factor"] = 8
    if "rope.global.freq_base" in keys and keys.get("final_logit_softcapping") == 30:
        changes["final_logit_softcapping"] = None  # Its first version wrote Gemma 2's for none.
    return changes


class Gemma3(Gemma[Sandwich]):
    names = ("gemma3", "gemma3_text")
    dialect = Dialect(
        DEFAULTS
        | {"num_hidden_layers": 26, "query_pre_attn_scalar": 256}
        | {"sliding_window": 4096, "rope_theta": 1e6},
        NAMES,
        _convert,
        corrections=_corrections,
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
