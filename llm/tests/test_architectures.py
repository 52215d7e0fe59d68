"""Every family in both forms, against a record of what transformers gives for the same models."""

import contextlib
import dataclasses
import sys
import types
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from opdock import InputError, Registry, Weight, dtypes, ops
from opdock_llm import architectures
from opdock_llm.files import open_model
from opdock_llm.model import open_runner
from opdock_llm.modeling import weights
from opdock_llm.modeling.architecture import architecture_of
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.planning.limits import Limits
from opdock_testing import cases
from opdock_testing.cases import FAMILIES, MODELS, SPELLINGS, changed, folder_of, gguf_of
from opdock_testing.conversion import fuse_qkv, split_experts
from opdock_testing.folders import one_by_one, random_tensors, write_folder
from opdock_testing.running import TOKENS, TOLERANCE, distance, token_by_token, whole

pytestmark = pytest.mark.usefixtures("needs_cpu")


def from_record(name, logits):
    return distance(cases.summary(logits), cases.recorded(name))


def loaded(path):
    return architecture_of(ModelFile(open_model(path)))


def having(changes):
    """An edit that adds tensors of ones, by their shapes. None takes one out."""
    ones = {name: shape and np.ones(shape, np.float32) for name, shape in changes.items()}
    return lambda tensors: changed(tensors, ones)


@pytest.mark.parametrize("name", MODELS)
def test_each_form_gives_the_logits_of_transformers(tmp_path, write_gguf, name):
    logits = whole(folder_of(tmp_path, MODELS[name]))
    assert from_record(name, logits) < TOLERANCE
    if name in cases.BOTH_FORMS:
        assert distance(whole(gguf_of(write_gguf, MODELS[name])), logits) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_token_by_token_has_the_bits_of_the_whole(write_gguf, family):
    path = gguf_of(write_gguf, FAMILIES[family])
    np.testing.assert_array_equal(token_by_token(path), whole(path))


@pytest.mark.parametrize("device", ["reference", "cpu+minimal"])
@pytest.mark.parametrize(
    "family",
    ["gemma4moe", "gptoss", "lfm2", "phi2", "qwen35moe"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("gemma4", "gpt2", "lfm2moe")],
)
def test_a_device_without_kernels_runs_every_part(tmp_path, family, device):
    assert from_record(family, whole(folder_of(tmp_path, FAMILIES[family]), device)) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma4", "gptoss", "lfm2moe", "phi2", "qwen35moe"])
def test_a_chunk_may_want_no_logits(tmp_path, family):
    path, limits = folder_of(tmp_path, FAMILIES[family]), Limits(chunk=16)
    with open_runner(path, "cpu", kv_type="f32", threads=1, limits=limits) as (runner, _):
        np.testing.assert_array_equal(runner.extend(runner.cache.begin(), TOKENS), whole(path)[-1])


@pytest.mark.parametrize(("name", "changes"), SPELLINGS, ids=[name for name, _ in SPELLINGS])
def test_older_spellings_and_defaults(tmp_path, name, changes):
    assert from_record(name, whole(folder_of(tmp_path, MODELS[name], changes))) < TOLERANCE


UNUSED = {"blk.3.attn_k.weight": (64, 64), "blk.3.attn_v.weight": (64, 64)}
FURTHER = {"blk.3.attn_norm.weight": (64,), "blk.3.nextn.eh_proj.weight": (64, 128)}
ALTERNATIVES = {
    "fused qkv": ("phi2", {"feed_forward_length": 256}, fuse_qkv),
    "fused qkv with gates": ("qwen35", {}, fuse_qkv),
    "split experts": ("qwen35moe", {}, split_experts),
    "split experts with scales": ("gemma4moe", {}, split_experts),
    "unused keys and values": ("gemma4", {}, having(UNUSED | {"blk.4.attn_k_norm.weight": (64,)})),
    "further blocks": ("qwen35", {"block_count": 4, "nextn_predict_layers": 1}, having(FURTHER)),
    "zeros for recurrent layers": ("qwen35", {"attention.head_count_kv": [0, 2, 0]}, dict),
    "lists": ("qwen3", {"attention.head_count_kv": [2, 2], "feed_forward_length": [96, 96]}, dict),
    "listed pattern": ("gemma3", {"attention.sliding_window_pattern": [True, False, True]}, dict),
    "no RoPE widths": (
        "gemma4",
        {"rope.dimension_count": None, "rope.dimension_count_swa": None},
        dict,
    ),
    "older linear key": (
        "llama, linear",
        {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0},
        dict,
    ),
    "gain as a multiplier": (
        "llama, tuned yarn",
        {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": 1.3 / 1.13862944},
        dict,
    ),
    "ollama's local base": (
        "gemma3",
        {"rope.freq_base_swa": None, "rope.local.freq_base": 100.0},
        dict,
    ),
    "inert keys": ("llama", {"expert_count": 0, "attention.causal": True}, dict),
    "a vision tower": ("gemma3", {}, having({"v.blk.0.attn_q.weight": (4, 4)})),
}


@pytest.mark.parametrize("alternative", ALTERNATIVES)
def test_a_gguf_alternative_changes_nothing(write_gguf, alternative):
    name, changes, edit = ALTERNATIVES[alternative]
    assert from_record(name, whole(gguf_of(write_gguf, MODELS[name], changes, edit))) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma3", "qwen3moe", "qwen35moe"])
def test_a_folder_in_bf16_with_a_matrix_for_each_expert(tmp_path, family):
    def stored_as(dtype, tensors):
        return {name: x.astype(ml_dtypes.bfloat16).astype(dtype) for name, x in tensors.items()}

    config = FAMILIES[family]
    narrow = folder_of(tmp_path / "a", config, edit=lambda x: one_by_one(stored_as("bfloat16", x)))
    wide = folder_of(tmp_path / "b", config, edit=lambda x: stored_as("float32", x))
    assert distance(whole(narrow, "reference"), whole(wide, "reference")) < TOLERANCE


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.q8_0])
def test_a_derived_weight_can_be_read_in_pieces(dtype):
    parts = [Weight.from_array("w", x, dtype) for x in np.random.RandomState(0).randn(5, 8, 64)]
    values = np.stack([dtype.decode(part.read()) for part in parts]).astype(np.float32)
    for weight, expected in [
        (weights.stacked("all", parts), values),
        (weights.rows(parts[0], 2, 7), values[0, 2:7]),
        (weights.reshaped(parts[0], 16, 32), values[0].reshape(16, 32)),
        (weights.mapped(parts[0], np.exp), np.exp(values[0])),
    ]:
        assert weight.shape == expected.shape
        np.testing.assert_array_equal(weight.dtype.decode(weight.read(1, 4)), expected[1:4])


@pytest.mark.parametrize(
    ("family", "wrapper", "text", "head"),
    [
        ("qwen2", "llava", "language_model.model.", "language_model.lm_head."),
        ("qwen35moe", "qwen3_5_moe", "model.language_model.", "lm_head."),
        ("gemma3", "gemma3", "language_model.model.", ""),
        ("gemma4", "gemma4", "model.language_model.", ""),
    ],
)
def test_the_text_part_of_a_multimodal_model(tmp_path, family, wrapper, text, head):
    tensors = {
        name.replace("model.", text, 1).replace("lm_head.", head): x
        for name, x in random_tensors(FAMILIES[family]).items()
    }
    others = "model.vision_tower.layers.9.input_layernorm.weight", "mtp.layers.0.norm.weight"
    tensors = having(dict.fromkeys(others, (3,)))(tensors)
    write_folder(tmp_path, {"model_type": wrapper, "text_config": FAMILIES[family]}, tensors)
    assert from_record(family, whole(tmp_path)) < TOLERANCE


def manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text("utf-8")
    return page.split("```python")[1].split("```")[0].replace('"mistral"', '"example"')


def test_one_new_file_adds_a_family(tmp_path, monkeypatch):
    (tmp_path / "example.py").write_text(manuals_example().split("@hookimpl")[0])
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    path = folder_of(tmp_path / "model", FAMILIES["llama"], {"model_type": "example"})
    try:
        assert from_record("llama", whole(path)) < TOLERANCE
    finally:
        sys.modules.pop("opdock_llm.architectures.example", None)


def test_the_manuals_plugin_adds_a_family(tmp_path, monkeypatch):
    plugin = types.ModuleType("mistral")
    exec(manuals_example(), vars(plugin))
    path = folder_of(tmp_path, FAMILIES["llama"], {"model_type": "example", "sliding_window": 30})
    monkeypatch.setattr(
        "opdock_llm.modeling.architecture.installed", lambda: Registry({"mistral": plugin})
    )
    assert loaded(path).caches[0].window == 30
    assert from_record("llama", whole(path)) < TOLERANCE


def test_only_layers_with_keys_of_their_own_have_a_cache(write_gguf):
    local, wide = KeyValues(2, 32, 32, window=5), KeyValues(2, 64, 64)
    assert loaded(gguf_of(write_gguf, FAMILIES["gemma4"])).caches == {0: local, 1: local, 2: wide}
    hybrid = loaded(gguf_of(write_gguf, FAMILIES["qwen35"]))
    assert list(hybrid.caches) == [1]
    assert sorted(hybrid.recurrences.values()) == [(3, 160)] * 2 + [(96, 16)] * 2


def test_yarn_extends_the_context(tmp_path):
    path = folder_of(tmp_path, MODELS["llama, yarn"], {"max_position_embeddings": 64})
    assert loaded(path).context_length == 256


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_reads_no_weight(tmp_path, monkeypatch, family):
    monkeypatch.setattr(Weight, "read", lambda weight, *_: pytest.fail(weight.name))
    loaded(folder_of(tmp_path, FAMILIES[family], edit=one_by_one))


@pytest.mark.parametrize("family", ["gemma4", "gemma4moe", "lfm2", "qwen35moe"])
def test_quantizing_spares_the_small_and_sensitive(write_gguf, family):
    path = gguf_of(write_gguf, FAMILIES[family])
    with open_runner(path, "reference", quant="q4_0") as (runner, _):
        nodes = runner.plan.graphs.graph(runner.plan.graphs.prefill_shape(1, 1)).nodes
    stored = open_model(path).weights
    read = {t.storage for node in nodes for t in node.reads() if t.storage.name in stored}
    assert {weight.name for weight in read} == set(stored) - {"rope_freqs.weight"}
    for weight in read:
        kind = weight.name.split(".")[-2]
        expected = dtypes.q4_0
        if kind in ("token_embd", "output", "per_layer_token_embd", "per_layer_model_proj"):
            expected = dtypes.q8_0
        sensitive = kind in ("ffn_gate_inp", "ssm_alpha", "ssm_beta", "ssm_conv1d", "conv")
        if sensitive or len(stored[weight.name].shape) == 1:
            expected = dtypes.f32
        assert weight.dtype is expected, weight.name
    assert ("moe" in family) == any(node.op is ops.matmul_experts for node in nodes)


@pytest.mark.parametrize(("family", "edit"), [("phi2", fuse_qkv), ("qwen35moe", dict)])
def test_a_quantized_file_equals_its_values_in_f32(write_gguf, family, edit):
    kind = gguf.GGMLQuantizationType.Q8_0

    def quantized(tensors, store):
        large = {name: x for name, x in edit(tensors).items() if x.ndim > 1 and x.shape[-1] >= 32}
        return edit(tensors) | {name: store(gguf.quantize(x, kind)) for name, x in large.items()}

    blocks, floats = (
        gguf_of(write_gguf, FAMILIES[family], edit=lambda x, store=store: quantized(x, store))
        for store in (lambda data: (data, kind), lambda data: gguf.dequantize(data, kind))
    )
    assert distance(whole(blocks, "reference"), whole(floats, "reference")) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "tensors", "message"),
    [
        ("llama", {"expert_count": 8}, {}, "no tensor blk.0.ffn_gate_inp.weight"),
        ("qwen3", {"expert_count": 8}, {}, "qwen3.expert_count: 8 is not supported"),
        ("qwen3", {"attention.sliding_window": 9}, {}, "sliding_window: 9 is not supported"),
        ("llama", {"attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias"),
        ("llama", {"attention.value_length": 8}, {}, "value_length: 8 is not supported"),
        ("llama", {}, {"blk.1.attn_sinks.weight": (4,)}, "attn_sinks.weight is not supported"),
        ("llama", {"rope.freq_base": 1.0}, {}, "base of RoPE"),
        ("mistral3", {"rope.scaling.yarn_log_multiplier": -1.0}, {}, "yarn_log_multiplier must"),
        ("mistral3", {"rope.dimension_count": 16}, {}, "RoPE must turn the whole of each head"),
        (
            "mistral3",
            {},
            {"blk.0.ffn_norm_ada_up.weight": (64, 8)},
            "ffn_norm_ada_up.weight is not",
        ),
        ("phi3", {}, {"rope_factors_short.weight": None}, "no tensor rope_factors_short.weight"),
        ("phi3", {"rope.dimension_count": 16}, {}, r"rope_factors_short.weight is f32\[6\]"),
        ("phi3", {"rope.scaling.original_context_length": None}, {}, "context_length is missing"),
        ("phi3", {}, {"blk.1.ffn_up.weight": (96, 64)}, r"call for \[192, 64\]"),
        ("gptoss", {}, {"blk.1.attn_sinks.weight": None}, "no tensor blk.1.attn_sinks.weight"),
        ("gptoss", {}, {"blk.0.attn_sinks.weight": (2,)}, r"attn_sinks.weight is f32\[2\]"),
        ("gptoss", {}, {"blk.0.ffn_up_exps.bias": None}, "no tensor blk.0.ffn_up_exps.bias"),
        ("gptoss", {}, {"blk.0.ffn_gate_up_exps.bias": (6,)}, "must have a row for each output"),
        ("gptoss", {"attention.sliding_window": None}, {}, "sliding_window is missing"),
        ("gptoss", {"rope.freq_base": 0.0}, {}, "freq_base must be a positive number"),
        ("gptoss", {"swiglu_clamp_exp": 3.0}, {}, "swiglu_clamp_exp: 3.0 is not supported"),
        ("lfm2moe", {"expert_gating_func": 1}, {}, "expert_gating_func: 1 is not supported"),
        ("lfm2moe", {"expert_group_count": 2}, {}, "expert_group_count: 2 is not supported"),
        ("gpt2", {}, {"position_embd.weight": None}, "no tensor position_embd.weight"),
        ("llama, yarn", {"rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor"),
        ("qwen2", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ("qwen3", {"attention.causal": False}, {}, "attention.causal"),
        ("qwen3", {"attention.key_length": 2**30}, {}, "value_length: 32"),
        ("qwen3", {}, {"blk.0.attn_k_norm.weight": None}, "no tensor blk.0.attn_k_norm"),
        ("qwen3moe", {"expert_used_count": 7}, {}, "cannot use 7 of its 6 experts"),
        ("qwen3moe", {"expert_count": 5}, {}, r"ffn_gate_inp.weight is f32\[6, 64\]"),
        ("qwen3moe", {"expert_gating_func": 2}, {}, "expert_gating_func"),
        ("qwen35", {"ssm.group_count": 4}, {}, "6 value heads cannot share 4"),
        ("qwen35", {"nextn_predict_layers": 3}, {}, "leaves none of 3"),
        ("lfm2", {"attention.head_count_kv": [2, 0, 0]}, {}, "head_count_kv must be a positive"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ("gemma4", {"attention.shared_kv_layers": 3}, {}, "layer 2 shares keys and values"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, {}, "1 entries for 5 layers"),
        ("gemma4", {}, {"blk.0.attn_v.weight": None}, "no tensor blk.0.attn_v"),
    ],
)
def test_a_gguf_is_refused_by_name(write_gguf, family, changes, tensors, message):
    with pytest.raises(InputError, match=message):
        loaded(gguf_of(write_gguf, MODELS[family], changes, having(tensors)))


EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "changes", "tensors", "message"),
    [
        (
            "llama",
            {"model_type": "mamba"},
            {},
            "unknown architecture 'mamba'; opdock runs .*gemma3",
        ),
        ("llama", {"text_config": {"model_type": "mamba"}}, {}, "unknown architecture 'mamba'"),
        ("llama", {"text_config": [1]}, {}, "text_config in config.json must be an object"),
        ("llama", {"hidden_act": "relu"}, {}, "hidden_act in config.json: 'relu' is not supported"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, {}, "rope_scaling.type .*'dynamic'"),
        ("llama", {"attention_bias": True}, {}, "attention_bias is set"),
        ("llama", {"mlp_bias": True}, {}, "mlp_bias is set"),
        ("llama", {"tie_word_embeddings": False}, {}, "no tensor output.weight"),
        ("llama", {"is_causal": False}, {}, "is_causal"),
        ("llama", {"quantization_config": {"quant_method": "bitnet"}}, {}, "bitnet"),
        ("llama", {}, {"model.layers.0.mlp.lora_a.weight": (2, 2)}, "mlp.lora_a.weight is not"),
        ("qwen2", {"dual_chunk_attention_config": {"local_size": 8}}, {}, "chunk_size .* missing"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, {}, "'chunked_attention' is not"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, {}, "use_sliding_window is not set"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, {}, "rms_norm_eps in per_lay"),
        ("qwen3", {"per_layer_config": {"x": 1}}, {}, "must map layer numbers to objects"),
        ("qwen3moe", {}, {EXPERT: None}, "not that of expert 2"),
        ("qwen3moe", {}, {EXPERT: (3, 64)}, r"experts.2.up_proj.weight is f32\[3, 64\]"),
        ("qwen35", {"attn_output_gate": False}, {}, "attn_output_gate"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention"),
        ("lfm2", {"conv_bias": True}, {}, "conv_bias is set"),
        ("phi2", {"hidden_act": "gelu"}, {}, "'gelu' is not supported"),
        ("phi3", {"rope_scaling": {"long_factor": [1] * 5}}, {}, "long_factor .* 6 positive"),
        ("phi3", {"rope_scaling": {"short_factor": [0] * 6}}, {}, "short_factor .* 6 positive"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, {}, "short_factor .* list of 8"),
        ("mistral", {"sliding_window": -1}, {}, "sliding_window in config.json must be a positive"),
        ("mixtral", {}, {EXPERT: None}, "not that of expert 2"),
        ("gptoss", {"swiglu_limit": "7"}, {}, "swiglu_limit in config.json must be a positive"),
        (
            "lfm2moe",
            {},
            {"model.layers.1.feed_forward.expert_bias": None},
            "no tensor .*exp_probs_b",
        ),
        ("gpt2", {"activation_function": "relu"}, {}, "'relu' is not supported"),
        ("gpt2", {}, {"transformer.h.0.crossattention.q_attn.weight": (4, 4)}, "crossattention"),
    ],
)
def test_a_folder_is_refused_by_name(tmp_path, family, changes, tensors, message):
    path = folder_of(tmp_path, MODELS[family], changes, lambda x: having(tensors)(one_by_one(x)))
    with pytest.raises(InputError, match=message):
        loaded(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_setting_of_the_wrong_kind_loads_or_is_an_input_error(tmp_path, family):
    config = FAMILIES[family]
    file = open_model(folder_of(tmp_path, config))
    for key in [*config, "rope_scaling", "sliding_window_pattern", "global_head_dim"]:
        for value in None, -1, 0, 0.5, 2**40, "x", [], [[]] * 3, {"type": {}}:
            with contextlib.suppress(InputError):
                architecture_of(ModelFile(dataclasses.replace(file, config=config | {key: value})))


@pytest.mark.parametrize(
    ("name", "ours", "ollamas", "value"),
    [
        ("llama, yarn", "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 2.0),
        ("llama, yarn", "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0.01),
        ("qwen3moe", "expert_weights_norm", "norm_top_k_prob", False),
    ],
)
def test_a_setting_under_ollamas_key_takes_effect(write_gguf, name, ours, ollamas, value):
    plain, expected, logits = (
        whole(gguf_of(write_gguf, MODELS[name], {ours: None} | changes))
        for changes in ({}, {ours: value}, {ollamas: value})
    )
    assert distance(plain, expected) > TOLERANCE
    np.testing.assert_array_equal(logits, expected)


def test_rope_by_kind_of_layer_under_the_older_key(tmp_path):
    config = MODELS["gemma3"]
    moved = {"rope_parameters": None, "rope_scaling": config["rope_parameters"]}
    assert from_record("gemma3", whole(folder_of(tmp_path, config, moved))) < TOLERANCE


def test_a_multiplier_under_the_gains_key_multiplies(write_gguf):
    path = gguf_of(write_gguf, MODELS["llama, yarn"], {"rope.scaling.yarn_attn_factor": 0.87825})
    assert loaded(path).rotaries[0].gain == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "tensors", "message"),
    [
        ("gemma3", {"rope.freq_base": None}, {}, "rope.freq_base is missing"),
        ("llama", {}, {"output_norm.bias": (4,)}, "output_norm.bias is not supported"),
        ("llama", {}, {"rope_factors_long.weight": (8,)}, "no tensor rope_factors_short.weight"),
        ("llama", {}, {"position_embd.weight": (9, 64)}, "position_embd.weight is not"),
        ("llama", {}, {"token_embd_norm.weight": (64,)}, "token_embd_norm.weight is not"),
        ("llama", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("llama, yarn", {"rope.scaling.extrapolation_factor": 0.5}, {}, "extrapolation_factor"),
    ],
)
def test_what_would_run_wrongly_is_refused(write_gguf, family, changes, tensors, message):
    with pytest.raises(InputError, match=message):
        loaded(gguf_of(write_gguf, MODELS[family], changes, having(tensors)))


@pytest.mark.parametrize(
    ("family", "name"), [("qwen2", "qwen2vl"), ("qwen3", "qwen3vl"), ("qwen3moe", "qwen3vlmoe")]
)
def test_a_multimodal_gguf_has_its_text_models_layers(write_gguf, family, name):
    file = open_model(gguf_of(write_gguf, MODELS[family]))
    keys = {key.replace(f"{family}.", f"{name}."): x for key, x in file.metadata.items()}
    renamed = dataclasses.replace(file, metadata=keys | {"general.architecture": name})
    assert architecture_of(ModelFile(renamed)).caches == architecture_of(ModelFile(file)).caches
