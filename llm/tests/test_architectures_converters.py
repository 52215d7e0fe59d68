"""Each family as others write it: llama.cpp's converter today and in the past, ollama's, OpenAI."""

import re

import gguf
import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.files import open_model
from opdock_llm.modeling.architecture import architecture_of
from opdock_llm.modeling.model_file import ModelFile
from opdock_testing import cases
from opdock_testing.cases import FAMILIES, MODELS, changed, folder_of, gguf_of
from opdock_testing.conversion import convert, fuse_qkv
from opdock_testing.folders import in_mxfp4, numbered, one_by_one, random_tensors
from opdock_testing.running import TOLERANCE, distance, whole

pytestmark = pytest.mark.usefixtures("needs_cpu")

MXFP4 = gguf.GGMLQuantizationType.MXFP4
QUANTIZED = {"quantization_config": {"quant_method": "mxfp4"}}
GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


def from_record(name, logits):
    return distance(cases.summary(logits), cases.recorded(name))


def loaded(path):
    return architecture_of(ModelFile(open_model(path)))


def renamed(*pairs):
    def edit(tensors):
        for old, new in pairs:
            tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
        return tensors

    return edit


def a_matrix_for_each_expert(tensors):
    result = {name: x for name, x in tensors.items() if "_exps" not in name}
    for name in tensors.keys() - result.keys():
        result |= {name.replace("_exps", f".{at}"): x for at, x in enumerate(tensors[name])}
    return result


def delta_net_in_pairs(tensors):
    result, pairs = dict(tensors), {"attn_qkv_gate": ("attn_qkv", "attn_gate")}
    for name, parts in (pairs | {"ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}).items():
        for at in 0, 2:
            joined = [result.pop(f"blk.{at}.{part}.weight") for part in parts]
            result[f"blk.{at}.{name}.weight"] = np.concatenate(joined)
    return result


NO_FACTORS = {f"rope_factors_{x}.weight": np.zeros(0, np.float32) for x in ("long", "short")}
SPELLINGS = {
    "ollama's Gemma 3 1B": (
        "gemma3",
        {"rope.freq_base": None, "rope.global.freq_base": 500.0, "final_logit_softcapping": 30.0}
        | {"rope.freq_base_swa": None, "rope.local.freq_base": 100.0},
        dict,
    ),
    "ollama's Gemma 4": (
        "gemma4moe",
        {},
        renamed(("down_exps.scale", "gate_inp.per_expert_scale")),
    ),
    "ollama's LFM2": ("lfm2", {}, renamed(("token_embd_norm", "output_norm"))),
    "ollama's Mistral Nemo": (
        "mistral",
        {"attention.head_dim": 32, "rope.dimension_count": 16},
        dict,
    ),
    "ollama's unset values": (
        "llama",
        {"attention.key_length": 0, "attention.value_length": 0}
        | {"rope.scaling.type": "", "rope.scaling.factor": 0.0},
        dict,
    ),
    "ollama's Ministral 3": (
        "mistral3",
        {"attention.temperature_scale": None, "rope.scaling_beta": 0.3}
        | {"rope.scaling.yarn_log_multiplier": None}
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.5},
        dict,
    ),
    "ollama's Phi-4": ("phi3, plain", {"attention.sliding_window": 0}, lambda x: x | NO_FACTORS),
    "the latest Qwen3.5": ("qwen35, wider values", {}, delta_net_in_pairs),
    "the first Mixtral": ("mixtral", {}, a_matrix_for_each_expert),
    "the first gpt-oss": ("gptoss", {"rope.scaling.yarn_truncate": None}, dict),
    "Mistral with a window": ("mistral, window", {}, dict),
    "GPT-2 with a head": ("gpt2", {}, lambda x: x | {"output.weight": x["token_embd.weight"]}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_converters_file_gives_the_same_logits(write_gguf, spelling):
    name, changes, edit = SPELLINGS[spelling]
    assert from_record(name, whole(gguf_of(write_gguf, MODELS[name], changes, edit))) < TOLERANCE


BARE = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"])
BARE |= dict.fromkeys(["rope.scaling.type", "rope.scaling.factor"])
TEXT_ONLY = {"rope.freq_base": 1e6, "rope.local.freq_base": 1e4}


@pytest.mark.parametrize(
    ("layers", "context", "keys", "factor"),
    [
        (6, 131072, {}, 8),
        (34, 8192, {}, 8),
        (6, 32768, {}, 1),
        (34, 131072, TEXT_ONLY, 8),
        (6, 131072, TEXT_ONLY, 1),
        (34, 131072, {"rope.freq_base": 1e6}, 1),
    ],
)
def test_gemma3_gets_the_rope_that_ollama_leaves_out(write_gguf, layers, context, keys, factor):
    kinds = [cases.SLIDING if (at + 1) % 6 else cases.FULL for at in range(layers)]
    config = FAMILIES["gemma3"] | {"num_hidden_layers": layers, "layer_types": kinds}
    model = loaded(gguf_of(write_gguf, config, BARE | keys | {"context_length": context}))
    (local, wide), exponents = model.rotaries, -np.arange(16) / 16
    np.testing.assert_allclose(local.frequencies, 1e4**exponents)
    np.testing.assert_allclose(wide.frequencies, 1e6**exponents / factor)
    assert model.scope.eps == 1e-6


@pytest.mark.parametrize(
    ("context", "stated", "window"),
    [(4096, None, 2047), (4096, 0, None), (131072, None, None), (131072, 262144, None)],
)
def test_phi3s_window(write_gguf, context, stated, window):
    config = MODELS["phi3, plain"] | {"num_hidden_layers": 32, "max_position_embeddings": context}
    model = loaded(gguf_of(write_gguf, config, {"attention.sliding_window": stated}))
    assert {cache.window for cache in model.caches.values()} == {window}


def test_gpt2_without_a_prefix_and_with_its_masks(tmp_path):
    def as_published(tensors):
        mask = {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}
        return renamed((r"^transformer\.", ""))(tensors) | mask

    assert (
        from_record("gpt2", whole(folder_of(tmp_path, MODELS["gpt2"], edit=as_published)))
        < TOLERANCE
    )


def test_rotated_weights_are_refused(tiny_llama):
    with pytest.raises(InputError, match=r"prism\.hadamard\.version"):
        loaded(tiny_llama(metadata={"prism.hadamard.version": 1}))


def test_dual_chunk_attention_ends_the_context_at_one_chunk(tmp_path):
    chunks = {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}}
    assert loaded(folder_of(tmp_path, FAMILIES["qwen2"], chunks)).context_length == 64


def with_scales(tensors):
    """Each matrix of the layers and the head, divided by a `.scale` as in NVFP4 files."""
    rng, result = np.random.RandomState(0), dict(tensors)
    for name, x in tensors.items():
        if x.ndim > 1 and re.fullmatch(r"(?!.*(gate_inp|conv|embd)).*\.weight", name):
            scale = rng.uniform(0.2, 3, len(x) if x.ndim == 3 else 1).astype(np.float32)
            result[name] = x / scale.reshape(-1, *[1] * (x.ndim - 1))
            result[name.replace(".weight", ".scale")] = scale
            result[name.replace(".weight", ".input_scale")] = 7 * scale
    return result


@pytest.mark.parametrize("name", ["llama, biases", "phi3", "qwen35moe", "lfm2moe", "gptoss"])
def test_matrices_with_scales_of_their_own(write_gguf, name):
    assert from_record(name, whole(gguf_of(write_gguf, MODELS[name], {}, with_scales))) < TOLERANCE


def test_gpt2s_context_is_within_its_positions(write_gguf):
    assert (
        loaded(gguf_of(write_gguf, MODELS["gpt2"], {"context_length": 999})).context_length == 256
    )


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """gpt-oss's tensors in MXFP4, and the logits of the same values in f32."""
    published, plain = in_mxfp4(random_tensors(FAMILIES["gptoss"]))
    folder = folder_of(tmp_path_factory.mktemp("oss"), FAMILIES["gptoss"], edit=lambda _: plain)
    return published, plain, whole(folder)


def test_gpt_oss_from_blocks_and_scales(tmp_path, oss):
    published, _, expected = oss
    path = folder_of(tmp_path, FAMILIES["gptoss"], QUANTIZED, lambda _: published)
    assert loaded(path).layers[0].ffn.down.weight.dtype.name == "mxfp4"
    assert distance(whole(path, "reference"), expected) < TOLERANCE


def test_gpt_oss_as_ollama_first_wrote_it(write_gguf, oss):
    """Its experts keep OpenAI's rows and nibbles, under the type 4."""
    published, plain, expected = oss
    _, keys, tensors = convert(FAMILIES["gptoss"], plain)
    tensors = {name: x for name, x in fuse_qkv(tensors).items() if "_exps" not in name}
    tensors = renamed(
        ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")
    )(tensors)
    for at, part in ((at, part) for at in range(2) for part in ("gate_up", "down")):
        blocks, scales, bias = (
            published[f"model.layers.{at}.mlp.experts.{part}_proj_{end}"]
            for end in ("blocks", "scales", "bias")
        )
        data = np.concatenate([scales[..., None], blocks], axis=-1).reshape(*bias.shape, -1)
        tensors[f"blk.{at}.ffn_{part}_exps.weight"] = data, MXFP4
        tensors[f"blk.{at}.ffn_{part}_exps.bias"] = bias
    keys = changed(keys, {"rope.scaling.type": None, "rope.scaling.yarn_truncate": None})
    path = write_gguf({f"gptoss.{k}": x for k, x in keys.items()}, tensors, architecture="gptoss")
    # After a tensor's name come its rank, three extents and its type.
    data, count = re.subn(rb"(?s)(_exps\.weight.{28})\x27", b"\\1\x04", path.read_bytes())
    path.write_bytes(data)
    assert count == 4
    assert distance(whole(path, "reference"), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("end", "damage", "message"),
    [
        ("scales", lambda x: None, r"needs .*gate_up_proj_scales, as U8\[6, 192, 2\]"),
        ("scales", lambda x: x[:, :5], "needs .*gate_up_proj_scales"),
        ("scales", lambda x: np.full_like(x, 255), "gate_up_proj_scales' makes a NaN"),
        ("blocks", lambda x: None, "no tensor blk.0.ffn_gate_exps.weight"),
        ("blocks", lambda x: x[..., :8], r"is U8\[6, 192, 2, 8\], not blocks of MXFP4"),
        ("bias", lambda x: x[:, :7], r"gate_up_proj_bias is f32\[6, 4\]"),
    ],
)
def test_damaged_blocks_and_scales_are_named(tmp_path, oss, end, damage, message):
    tensors = changed(oss[0], {f"{GATE_UP}_{end}": damage(oss[0][f"{GATE_UP}_{end}"])})
    with pytest.raises(InputError, match=message):
        Model.load(folder_of(tmp_path, FAMILIES["gptoss"], QUANTIZED, lambda _: tensors), "cpu")


AS_PUBLISHED = {"mixtral": numbered, "lfm2_moe": numbered, "qwen3_moe": one_by_one}
NOT_CONVERTED = "lfm2, biases", "phi2, normed heads", "phi2", "gemma3"
"""The converter fails on the first two. It loses these heads of Phi-2 and pattern of Gemma 3."""


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in cases.BOTH_FORMS if x not in NOT_CONVERTED])
def test_what_llama_cpps_converter_writes(tmp_path, llama_cpp_converts, name):
    config = MODELS[name]
    changes = cases.GPT2_AS_PUBLISHED if name == "gpt2" else {}
    folder = folder_of(tmp_path, config, changes, AS_PUBLISHED.get(config["model_type"], dict))
    path = llama_cpp_converts(folder, *["--no-nextn"] * name.startswith("qwen35"))
    assert from_record(name, whole(path)) < TOLERANCE


@pytest.mark.slow
def test_mxfp4_as_llama_cpps_converter_repacks_it(tmp_path, llama_cpp_converts, oss):
    published, _, expected = oss
    folder = folder_of(tmp_path, FAMILIES["gptoss"], QUANTIZED, lambda _: published)
    path = llama_cpp_converts(folder)
    assert distance(whole(path, "reference"), expected) < TOLERANCE
    np.testing.assert_array_equal(whole(path), whole(folder))
