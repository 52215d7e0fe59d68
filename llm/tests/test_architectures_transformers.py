"""Every family against transformers, in float64, on random models.

With OPDOCK_RECORD=1, these tests rewrite the recorded logits that the other tests compare against.
"""

import json
import os

import numpy as np
import pytest

from opdock_testing import cases
from opdock_testing.cases import FAMILIES, MODELS, SCALINGS, SPELLINGS, folder_of, gguf_of
from opdock_testing.conversion import split_experts
from opdock_testing.folders import numbered, one_by_one
from opdock_testing.running import TOKENS, TOLERANCE, distance, whole

pytestmark = pytest.mark.usefixtures("needs_cpu")

LONGER = np.random.RandomState(3).randint(3, 90, 80).tolist()
"""More tokens than a page holds, and than the context length before RoPE scaling."""


def families_with(values, but=()):
    """Each family with each value. Each family has at most one that is not slow, in turn."""
    return [
        pytest.param(family, value, marks=pytest.mark.slow if (row + column) % len(values) else ())
        for row, family in enumerate(FAMILIES)
        for column, value in enumerate(values)
        if family not in but
    ]


@pytest.fixture
def oracle(transformers):
    def logits(folder, tokens=TOKENS, loader="AutoModelForCausalLM"):
        return np.array(transformers("logits", folder, tokens, loader))

    return logits


@pytest.fixture
def check(record_property):
    def compare(path, expected, tokens=TOKENS):
        record_property("distance", apart := distance(whole(path, tokens=tokens), expected))
        assert apart < TOLERANCE

    return compare


# Every model is also held to its record, which takes no transformers, in test_architectures.py.
@pytest.mark.parametrize(
    "name", [x if x in FAMILIES else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
def test_a_model_and_its_record(tmp_path, write_gguf, oracle, check, name):
    expected = oracle(folder_of(tmp_path, MODELS[name]))
    if os.environ.get("OPDOCK_RECORD"):
        record = json.loads(cases.RECORD.read_text())
        record[name] = [float(f"{each:.7g}") for each in cases.summary(expected)]
        lines = (f' "{key}": {record[key]}' for key in MODELS if key in record)
        cases.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert distance(cases.recorded(name), cases.summary(expected)) < TOLERANCE / 10
    check(tmp_path, expected)
    if name in cases.BOTH_FORMS:
        check(gguf_of(write_gguf, MODELS[name]), expected)


@pytest.mark.parametrize(("family", "size"), families_with([64, 80, 128, 256, 512]))
@pytest.mark.slow
def test_real_head_sizes(tmp_path, write_gguf, oracle, check, family, size):
    config = cases.with_heads_of(FAMILIES[family], size)
    expected = oracle(folder_of(tmp_path, config), LONGER)
    check(tmp_path, expected, LONGER)
    check(gguf_of(write_gguf, config, edit=split_experts), expected, LONGER)


@pytest.mark.parametrize(
    ("family", "scaling"), families_with(SCALINGS, but=("phi3", "mistral3", "gptoss", "gpt2"))
)
def test_rope_scalings(tmp_path, write_gguf, oracle, check, family, scaling):
    config = cases.scaled(cases.with_heads_of(FAMILIES[family], 128), SCALINGS[scaling])
    expected = oracle(folder_of(tmp_path, config), LONGER)
    check(tmp_path, expected, LONGER)
    check(gguf_of(write_gguf, config), expected, LONGER)


@pytest.mark.parametrize(("name", "changes"), SPELLINGS, ids=[name for name, _ in SPELLINGS])
def test_older_spellings_and_defaults(tmp_path, oracle, check, name, changes):
    check(tmp_path, oracle(folder_of(tmp_path, MODELS[name], changes)))


@pytest.mark.parametrize("family", ["qwen3moe", "qwen35moe"])
def test_a_matrix_for_each_expert(tmp_path, oracle, check, family):
    check(tmp_path, oracle(folder_of(tmp_path, FAMILIES[family], edit=one_by_one)))


@pytest.mark.parametrize("name", ["mixtral", "lfm2moe"])
def test_experts_of_numbered_matrices(tmp_path, oracle, check, name):
    check(tmp_path, oracle(folder_of(tmp_path, MODELS[name], edit=numbered)))


@pytest.mark.parametrize("context", [16, 17])
def test_the_context_picks_longropes_factors(tmp_path, write_gguf, oracle, context):
    """transformers picks them by the sequence's length, so the two agree on a full context."""
    config, tokens = FAMILIES["phi3"], TOKENS[:context]
    expected = oracle(folder_of(tmp_path, config), tokens)
    for path in tmp_path, gguf_of(write_gguf, config):
        logits = whole(path, tokens=tokens, context=context)
        assert distance(logits, expected) < TOLERANCE
        assert (distance(whole(path, tokens=tokens), expected) < TOLERANCE) == (context > 16)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP = _TOWER | {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER["out_hidden_size"] = FAMILIES["qwen35"]["hidden_size"]


def _with_sections(family, model_type, *sections):
    rope = cases.PLAIN | {"mrope_section": list(sections)}
    return FAMILIES[family] | {"model_type": model_type, "rope_parameters": rope}


WRAPPERS = {
    "gemma3": (FAMILIES["gemma3"], _SIGLIP),
    "gemma4": (FAMILIES["gemma4"], _TOWER | {"position_embedding_size": 4}),
    "gemma4_unified": (
        FAMILIES["gemma4moe"] | {"model_type": "gemma4_unified_text", "enable_moe_block": False},
        None,
    ),
    "lfm2_vl": (FAMILIES["lfm2"], _SIGLIP | {"model_type": "siglip2_vision_model"}),
    "llava": (FAMILIES["qwen2"], _SIGLIP | {"model_type": "clip_vision_model"}),
    "idefics3": (FAMILIES["llama"] | {"tie_word_embeddings": False}, _SIGLIP),
    "qwen2_vl": (_with_sections("qwen2", "qwen2_vl_text", 2, 3, 3), {"depth": 1, "embed_dim": 32}),
    "qwen2_5_vl": (_with_sections("qwen2", "qwen2_5_vl_text", 2, 3, 3), _QWEN_TOWER),
    "qwen3_vl": (_with_sections("qwen3", "qwen3_vl_text", 6, 5, 5), _QWEN_TOWER),
    "qwen3_vl_moe": (_with_sections("qwen3moe", "qwen3_vl_moe_text", 6, 5, 5), _QWEN_TOWER),
    "mistral3": (FAMILIES["mistral3"], _SIGLIP | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (FAMILIES["qwen35"], _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen35moe"], _QWEN_TOWER),
}


@pytest.mark.parametrize(
    "original", [pytest.param(False, marks=pytest.mark.slow), True], ids=["as held", "as published"]
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_part_of_a_multimodal_model(
    tmp_path, transformers, oracle, check, wrapper, original
):
    text, vision = WRAPPERS[wrapper]
    settings = {"text_config": text | {"pad_token_id": 0}, "vision_config": vision}
    settings["tie_word_embeddings"] = text["tie_word_embeddings"]
    transformers("save_multimodal", tmp_path, wrapper, settings, original)
    check(tmp_path, oracle(tmp_path, loader="AutoModelForImageTextToText"))
