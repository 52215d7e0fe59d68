"""The GGUF files of ollama and of older llama.cpp, read as llama.cpp's converter writes today's."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from opdock import Weight
from opdock_llm.files import GgufFile
from opdock_llm.modeling.hugging_face import Dialect, renamed, stack_experts

OLLAMA_KEYS = {
    "attention.temperature_scale": "rope.scaling_beta",
    "expert_weights_norm": "norm_top_k_prob",
    "rope.dimension_sections": "rope.mrope_section",
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_ext_factor": "rope.scaling.extrapolation_factor",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
}
"""What ollama's converter writes in the place of llama.cpp's keys."""

_UNSET = {"attention.key_length": 0, "attention.value_length": 0, "rope.scaling.type": ""}
"""What ollama writes where config.json is silent."""
_BLOCK = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)
_EXPERT = re.compile(r"(ffn_(?:gate|up|down))\.(\d{1,9})\.weight")


def gguf_settings(file: GgufFile, dialect: Dialect) -> Mapping[str, Any]:
    """The file's keys, after the corrections that its converter needs."""
    prefix = f"{file.metadata.get('general.architecture')}."
    own = {k.removeprefix(prefix): x for k, x in file.metadata.items() if k.startswith(prefix)}
    changes: dict[str, Any] = {key: None for key, x in _UNSET.items() if own.get(key) == x}
    if "attention.head_dim" in own:  # ollama's Llama, whose width of RoPE ignores that setting.
        changes["rope.dimension_count"] = None
    changes |= dialect.corrections(own)
    settings = {**file.metadata, **{prefix + key: value for key, value in changes.items()}}
    return {key: value for key, value in settings.items() if value is not None}


def gguf_weights(file: GgufFile, dialect: Dialect) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    usual_names = set(dialect.aliases.values())
    experts: defaultdict[str, dict[int, Weight]] = defaultdict(dict)
    for key, weight in file.weights.items():
        block, name = _BLOCK.fullmatch(key).groups("")  # type: ignore[union-attr]
        if expert := _EXPERT.fullmatch(name):  # Mixtral's first files have a matrix for each.
            experts[f"{block}{expert[1]}_exps.weight"][int(expert[2])] = weight
        elif weight.nbytes or not name.startswith("rope_factors_"):  # ollama writes empty ones.
            usual = block + (name if name in usual_names else renamed(name, dialect.aliases))
            weights[key if usual in file.weights else usual] = weight
    stacks = {name: stack_experts(file.path, name, parts) for name, parts in experts.items()}
    return dialect.regroup(weights | stacks)
