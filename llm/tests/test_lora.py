import importlib.util
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy

from opdock import InputError, dtypes, open_device
from opdock_llm import Drafting, Model
from opdock_llm.planning.report import describe_memory
from opdock_testing import cases, conversion, folders

from .engines import Metered
from .seeing import models as seeing
from .test_embeddings_decoders import reranker_in
from .test_mtp import folder_with_head

pytestmark = pytest.mark.usefixtures("needs_cpu")

TOKENS = np.random.default_rng(0).integers(0, 96, 70).tolist()
LLAMA = cases.FAMILIES["llama"]
ALL = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
ENDS = {
    "r": 3,
    "lora_alpha": 5,
    "use_rslora": True,
    "target_modules": ["embed_tokens", "lm_head", "q_proj", "k_proj", "down_proj"],
    "rank_pattern": {"k_proj": 6, r"layers\.1\..*down_proj": 1},
    "alpha_pattern": {"q_proj": 2, "lm_head": 9},
}


def load(path, lora=None, device="cpu", **options):
    return Model.load(path, device, threads=1, kv_type="f32", lora=lora, **options)


def logits(path, lora=None, **options):
    with load(path, lora, **options) as model:
        return model.logits(TOKENS)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def as_gguf(write_gguf, folder, config=LLAMA, edit=dict, **keys):
    """An adapter of plain LoRA in llama.cpp's form. A `slow` test uses its own converter."""
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    sides = {
        side: {
            name.removeprefix("base_model.model.").replace(f".lora_{side}", ""): x
            for name, x in tensors.items()
            if f".lora_{side}" in name
        }
        for side in "AB"
    }
    converted = {}
    for name, a in sides["A"].items():
        architecture, _, b = conversion.convert(config, {name: sides["B"][name]})
        ((key, b),) = b.items()
        converted |= {f"{key}.lora_a": a, f"{key}.lora_b": b}
    keys = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    } | keys
    converted = {name: np.ascontiguousarray(x) for name, x in edit(converted).items()}
    return write_gguf(keys, converted, architecture=architecture)


@pytest.fixture(scope="module")
def peft(transformers, lacking):
    if not importlib.util.find_spec("peft"):
        lacking("peft is missing; `make oracles` installs it")
    return transformers


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return cases.folder_of(tmp_path_factory.mktemp("llama"), LLAMA)


@pytest.fixture(scope="module")
def adapters(peft, llama, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for path, settings in zip(paths, (ALL, ENDS), strict=True):
        peft("save_adapter", llama, path, settings)
    return paths


@pytest.fixture(scope="module")
def both(peft, llama, adapters):
    """The adapters with their scales, and the logits that peft gives for them."""
    scales = dict(zip(map(str, adapters), (0.5, -1.25), strict=True))
    return scales, np.array(peft("adapted", llama, scales, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_each_family_equals_peft_from_a_folder_and_from_gguf(peft, write_gguf, tmp_path, family):
    config = cases.FAMILIES[family]
    base = cases.folder_of(tmp_path / "base", config)
    tensors = folders.random_tensors(config)
    matrices = (name for name, x in tensors.items() if x.ndim == 2 and name.endswith("weight"))
    modules = [x.removesuffix(".weight") for x in matrices if "embed" not in x and "wpe" not in x]
    modules = [x for x in modules if not x.endswith(("mlp.gate", "router", "forward.gate"))]
    peft("save_adapter", base, adapter := tmp_path / "adapter", ALL | {"target_modules": modules})
    expected = peft("adapted", base, {str(adapter): 1}, TOKENS)
    assert abs(logits(base) - expected).max() > 0.1
    assert_close(logits(base, adapter), expected)
    assert_close(logits(cases.gguf_of(write_gguf, config), adapter), expected)


def test_scales_patterns_and_both_ends_equal_peft(write_gguf, llama, both):
    scales, expected = both
    assert_close(logits(llama, scales), expected)
    fused = cases.gguf_of(write_gguf, LLAMA, edit=conversion.fuse_qkv)
    with load(fused, [(path, 0) for path in scales]) as model:
        assert_close(model.logits(TOKENS, lora=[*scales.values()]), expected)
        assert np.array_equal(model.logits(TOKENS), logits(fused))


def test_a_gguf_adapter_fits_either_form_of_its_model(write_gguf, llama, adapters):
    expected, adapter = logits(llama, adapters[0]), as_gguf(write_gguf, adapters[0])
    fused = cases.gguf_of(write_gguf, LLAMA, edit=conversion.fuse_qkv)
    for base in llama, cases.gguf_of(write_gguf, LLAMA), fused:
        assert_close(logits(base, adapter), expected)


@pytest.mark.slow
def test_a_fused_adapter_fits_a_fused_model_and_one_that_is_not(write_gguf, adapters):
    def share_a(tensors):
        return {
            k: tensors[k.replace("_k.", "_q.").replace("_v.", "_q.")] if k[-1] == "a" else x
            for k, x in tensors.items()
        }

    def fuse(tensors):
        tensors = conversion.fuse_qkv(share_a(tensors))
        return {k: x[:4] if k.endswith("qkv.weight.lora_a") else x for k, x in tensors.items()}

    apart, fused = (cases.gguf_of(write_gguf, LLAMA, edit=x) for x in (dict, conversion.fuse_qkv))
    expected = logits(apart, as_gguf(write_gguf, adapters[0], edit=share_a))
    for base in apart, fused:
        assert_close(logits(base, as_gguf(write_gguf, adapters[0], edit=fuse)), expected)


@pytest.mark.slow
def test_a_quantized_base_equals_peft_on_its_rounded_weights(peft, write_gguf, tmp_path, adapters):
    def rounded(tensors):
        q4 = dtypes.q4_0
        return {
            k: q4.decode(q4.encode(x)).reshape(x.shape) if x.ndim == 2 else x
            for k, x in tensors.items()
        }

    def quantized(tensors):
        kind = gguf.GGMLQuantizationType.Q4_0
        return {
            k: (dtypes.q4_0.encode(x).reshape(len(x), -1), kind) if x.ndim == 2 else x
            for k, x in tensors.items()
        }

    expected = peft(
        "adapted", cases.folder_of(tmp_path, LLAMA, edit=rounded), {str(adapters[0]): 1}, TOKENS
    )
    base = cases.gguf_of(write_gguf, LLAMA, edit=quantized)
    assert_close(logits(base, adapters[0], device="reference"), expected)
    # `cpu` rounds its activations to 8 bits, with or without an adapter.
    without = abs(logits(base) - logits(base, device="reference")).mean()
    assert abs(logits(base, adapters[0]) - expected).mean() < 2 * without
    logits(base, adapters[1])  # Its copy of the embedding is known in spite of the rounding.


@pytest.mark.slow
def test_an_encoder_equals_peft(peft, tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    peft("save_random", base, "bert", sizes | {"num_attention_heads": 4}, "AutoModel")
    settings = ALL | {"target_modules": ["query", "value", "output.dense", "word_embeddings"]}
    peft("save_adapter", base, adapter, settings, "AutoModel")
    with load(base, adapter, pooling="none") as model:
        assert_close(
            model.embed(TOKENS), peft("adapted", base, {str(adapter): 1}, TOKENS, "AutoModel")
        )
        assert abs(model.embed(TOKENS, lora=[]) - model.embed(TOKENS)).max() > 0.1


def rows_of(engine, prompt, **options):
    """A request, and a list that gets each row of logits that it samples from."""
    rows = []

    def sampler(row):
        rows.append(row.copy())
        return int(row.argmax())

    return engine.submit(prompt, max_tokens=6, sampler=sampler, **options), rows


CHOICES = [{0: 1}, [], {1: 1}, [0.5, -1.25], [{"id": 0, "scale": 2}]]


def test_requests_with_different_adapters_share_steps_plans_and_no_bit(llama, adapters):
    prompts = [TOKENS[: 1 + at % 3] for at in range(len(CHOICES))]
    with Metered(open_device("cpu", threads=1)) as device, load(llama, adapters, device) as model:
        engine, programs = model.engine, []
        for choices in CHOICES, CHOICES[::-1]:
            pairs = list(zip(prompts, choices, strict=True))
            together = [rows_of(engine, x, lora=lora, cache=False) for x, lora in pairs]
            assert sum(1 for _ in iter(engine.step, False)) == 5
            for (prompt, lora), (request, rows) in zip(pairs, together, strict=True):
                alone = model.logits(prompt + request.tokens[:-1], lora=lora)
                assert np.array_equal(rows, alone[len(prompt) - 1 :])
            programs.append(device.programs)
        assert programs[0] == programs[1]


def test_cached_state_is_shared_only_at_the_same_scales(llama, adapters):
    with load(llama, adapters) as model:

        def cached(lora, **options):
            list(request := model.engine.submit(TOKENS, max_tokens=1, lora=lora, **options))
            return request.cached_tokens

        assert [cached(x, cache_reuse=4) for x in [*CHOICES, None]] == [0] * 6
        assert [cached(x) for x in ([1, 0], {1: 0}, [1, 1])] == [69] * 3
        assert cached([1, 0], cache_salt="other") == 0
        model.engine.lora = {0: 1.001}
        assert (model.engine.lora, cached(None), cached([1.001])) == ((1.001, 0), 0, 69)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_split": "1,1"}, {"split_mode": "tensor"}], ids=str)
def test_adapters_follow_a_split(llama, both, options):
    scales, expected = both

    def weights(lora, device, **options):
        with load(llama, lora, device, **options) as model:
            assert ("LoRA adapters: 2" in describe_memory(model.planned.plan)) == bool(lora)
            if lora:
                assert_close(model.logits(TOKENS), expected)
            rooms = model.planned.plan.model.budget.rooms.devices
            return np.array([room.reserved["weights"] for room in rooms if room.in_use])

    (whole,) = weights(scales, "cpu") - weights(None, "cpu")
    parts = weights(scales, "cpu,cpu", **options) - weights(None, "cpu,cpu", **options)
    assert 0 < parts.min() <= parts.max() < whole <= parts.sum()


@pytest.mark.slow
def test_drafts_change_no_reply(llama, adapters):
    def replies(**options):
        with load(llama, adapters, **options) as model:
            requests = [model.engine.submit(TOKENS, max_tokens=12, lora=x) for x in CHOICES[:3]]
            return [list(each) for each in requests], model.engine

    drafted, engine = replies(drafting=Drafting(model=llama, adaptive=False))
    assert drafted == replies()[0]
    assert 0 < engine.accepted < engine.drafted


@pytest.mark.slow
def test_an_mtp_head_changes_no_reply_and_no_vector(peft, tmp_path):
    base = folder_with_head(tmp_path / "base", config := cases.FAMILIES["qwen35"])
    plain, settings = cases.folder_of(tmp_path / "plain", config), {"r": 4, "lora_alpha": 12}
    settings["target_modules"] = r".*(proj\w*|lm_head|embed_tokens)"
    peft("save_adapter", plain, adapter := tmp_path / "adapter", settings)

    def results(**options):
        with load(base, adapter, pooling="mean", chunk=32, **options) as model:
            runs = [rows_of(model.engine, TOKENS, lora=[x]) for x in (1, 0, -0.5, 1)]
            vectors = model.embed([TOKENS, TOKENS[:9]])
            for request, _ in runs:
                list(request)
            return np.array([rows for _, rows in runs]), vectors, model.engine.drafted

    *expected, _ = results()
    *actual, drafted = results(drafting=Drafting(mtp=True, adaptive=False))
    assert drafted
    assert all(map(np.array_equal, actual, expected))


@pytest.mark.slow
def test_shifted_state_comes_only_from_the_same_scales(peft, tmp_path):
    """With one layer, a right shift changes no logit."""
    base = cases.folder_of(tmp_path / "base", LLAMA | {"num_hidden_layers": 1})
    peft("save_adapter", base, adapter := tmp_path / "adapter", ALL)
    with load(base, adapter) as model:
        list(model.engine.submit(TOKENS, max_tokens=1))
        for lora, cached in ([0.5], 0), ([], 0), ([1], 64):
            request, rows = rows_of(model.engine, TOKENS[5:], lora=lora, cache_reuse=8)
            list(request)
            assert request.cached_tokens == cached
            assert_close(rows[0], model.logits(TOKENS[5:], lora=lora)[-1])


def edited(source, target, settings=(), edit=dict):
    shutil.copytree(source, target)
    config, weights = target / "adapter_config.json", target / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(settings)))
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(weights)), weights)
    return target


def with_pair(module, b=1.0):
    sides = {"A": np.ones((4, 64), np.float32), "B": np.full((64, 4), b, np.float32)}
    return lambda x: x | {f"base_model.model.{module}.lora_{k}.weight": v for k, v in sides.items()}


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "edit", "cause"),
    [
        ({"use_dora": True}, dict, "it is a DoRA adapter"),
        ({"peft_type": "IA3"}, dict, "peft_type: 'IA3' is not supported"),
        ({"alora_invocation_tokens": [1]}, dict, "alora_invocation_tokens in adapter_config"),
        ({"use_newer": True}, dict, "use_newer in adapter_config"),
        ({"init_lora_weights": "pissa"}, dict, "init_lora_weights: 'pissa'"),
        ({"lora_alpha": "x"}, dict, "lora_alpha in adapter_config.json must be a number"),
        ({"alpha_pattern": {"(": 1}}, dict, "alpha_pattern in adapter_config.json must map"),
        ({"r": 8}, dict, "has rank 4, but 8 by"),
        ({}, with_pair("model.layers.2.self_attn.q_proj"), "does not fit .* no matrix for tensor"),
        ({}, with_pair("decoder.layers.0.self_attn.q_proj"), "no matrix for tensor .*decoder"),
        ({}, with_pair("model.layers.0.self_attn.k_proj"), r"\[64, 64\], not \[32, 64\]"),
        ({}, with_pair("model.layers.0.mlp.experts.3.up_proj"), "is for an expert"),
        (
            {},
            lambda x: {k: v for k, v in x.items() if k != f"{Q}.lora_A.weight"},
            "lacks the other",
        ),
        ({}, lambda x: x | {f"{Q}.lora_B.bias": np.ones(64)}, "lora_B.bias is no LoRA factor"),
        (
            {},
            lambda x: x | {"lm_head.weight": np.ones((96, 64))},
            "no copy of the model's embedding",
        ),
        ({}, lambda x: x | {f"{Q}.lora_A.weight": np.full((4, 64), np.nan)}, "has a NaN"),
        (
            {"modules_to_save": ["norm"]},
            lambda x: x | {"model.norm.weight": np.ones(64)},
            "norm.weight is of modules_to_save",
        ),
        ({}, lambda x: {}, "it has no pair of LoRA tensors"),
    ],
)
def test_a_folder_is_refused_by_name(llama, adapters, tmp_path, settings, edit, cause):
    with pytest.raises(InputError, match=cause):
        load(llama, edited(adapters[0], tmp_path / "adapter", settings, edit))


def test_other_trainers_names_and_parts_that_do_not_run_are_no_obstacle(llama, adapters, tmp_path):
    def edit(tensors):
        for part in "model.visual.blocks.0.attn.proj", "model.audio_tower.q_proj":
            tensors = with_pair(part)(tensors)
        for old, new in (
            ("model.layers.0", "model.language_model.layers.0"),
            ("model.layers.1", "language_model.model.layers.1"),
            (".weight", ".default.weight"),
        ):
            tensors = {name.replace(old, new): x for name, x in tensors.items()}
        return with_pair("mtp.fc", b=0)(tensors)

    adapter = edited(adapters[0], tmp_path / "a", edit=edit)
    assert np.array_equal(logits(llama, adapter), logits(llama, adapters[0]))


def test_an_adapter_of_a_rerankers_head_is_refused(peft, tmp_path):
    folder = reranker_in(tmp_path, {"tie_word_embeddings": False})
    peft("save_adapter", folder, adapter := tmp_path / "a", {"target_modules": ["lm_head"]})
    with pytest.raises(InputError, match="is for a reranker's head"):
        load(folder, adapter)


@pytest.mark.slow
def test_an_adapter_of_phi3s_copy_as_a_llama_fits_its_fused_matrices(write_gguf, llama, adapters):
    def fuse(tensors):
        tensors = conversion.fuse_qkv(tensors)
        for gate in [name for name in tensors if "ffn_gate" in name]:
            up = gate.replace("gate", "up")
            tensors[up] = np.concatenate([tensors.pop(gate), tensors[up]])
        return tensors

    # Phi-3's GGUF keeps the order of q and k, as Qwen's does.
    _, keys, _ = conversion.convert(LLAMA, tensors := folders.random_tensors(LLAMA))
    _, _, tensors = conversion.convert(LLAMA | {"model_type": "qwen2"}, tensors)
    keys = {f"phi3.{key}": value for key, value in keys.items()}
    phi3 = write_gguf(keys, fuse(tensors), architecture="phi3")
    assert_close(logits(phi3, adapters[0]), logits(llama, adapters[0]))


@pytest.mark.slow
def test_tied_adapters_equal_peft(peft, llama, tmp_path):
    settings = ALL | {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    peft("save_adapter", llama, tmp_path, settings)
    assert_close(logits(llama, tmp_path), peft("adapted", llama, {str(tmp_path): 1}, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_an_adapter_applies_to_the_tokens_of_an_image(peft, tmp_path, name):
    base = seeing.folder_of(tmp_path / "base", seeing.CONFIGS[name])
    loader = "AutoModelForImageTextToText"
    targets = r".*language_model.*(_proj|in_proj_\w+|projection|input_gate|embed_tokens)"
    peft("save_adapter", base, adapter := tmp_path / "a", ALL | {"target_modules": targets}, loader)
    seeing.picture(0).save(picture := tmp_path / "picture.png")
    opening, closing = [5, seeing.OPENING], [seeing.CLOSING, 6, 7]
    with load(base, adapter, **seeing.sizes(name)) as model:
        prompt = [*opening, model.image(picture), *closing]
        expected = peft("seen_logits", base, [*opening, str(picture), *closing], adapter)
        assert_close(model.logits(prompt), expected)
        for lora, is_cached in ([1], False), ([0.5], False), ([1], True):
            request, rows = rows_of(model.engine, prompt, lora=lora)
            list(request)
            assert np.array_equal(rows[0], model.logits(prompt, lora=lora)[-1])
            assert bool(request.cached_tokens) == is_cached
    both = edited(adapter, tmp_path / "both", edit=with_pair("model.vision_tower.q_proj"))
    with pytest.raises(InputError, match=r"is for the vision tower.*--no-mmproj"):
        load(base, both)
    assert np.array_equal(logits(base, both, mmproj=False), logits(base, adapter))


def test_other_bad_adapters_and_choices_name_their_cause(write_gguf, llama, adapters, tmp_path):
    adapter, base = as_gguf(write_gguf, adapters[0]), cases.gguf_of(write_gguf, LLAMA)
    (cut := tmp_path / "cut.gguf").write_bytes(adapter.read_bytes()[:-100])
    qwen = cases.gguf_of(write_gguf, cases.FAMILIES["qwen2"])
    activated = as_gguf(write_gguf, adapters[0], **{"adapter.alora.invocation_tokens": [1]})
    gemma = cases.folder_of(tmp_path / "gemma", cases.FAMILIES["gemma4"])
    sides = {"a": np.ones((2, 160), np.float32), "b": np.ones((96, 2), np.float32)}
    table = {f"per_layer_token_embd.weight.lora_{k}": x for k, x in sides.items()}
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    with load(llama, adapters[0]) as model:
        calls = {
            "does not fit .* it is for llama, not qwen2": lambda: load(qwen, adapter),
            "its general.type is 'model'": lambda: load(llama, base),
            "adapter_config.json is missing": lambda: load(llama, llama),
            "this is a LoRA adapter.*--lora": lambda: load(adapter),
            "is a LoRA adapter.*--lora": lambda: load(adapters[0]),
            "cut short": lambda: load(llama, cut),
            "activated LoRA": lambda: load(llama, activated),
            "cannot adapt": lambda: load(gemma, write_gguf(keys, table, architecture="gemma4")),
            "lora is a path, or a list": lambda: load(llama, 3),
            "no LoRA adapter 1; the ids are 0 to 0": lambda: model.logits([1], lora={1: 1}),
            "scale must be a number": lambda: model.engine.submit([1], lora=[np.nan]),
            "lora must give scales": lambda: model.engine.submit([1], lora="a"),
        }
        for cause, call in calls.items():
            with pytest.raises(InputError, match=cause):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_llama_cpps_converter_gives_the_same_adapter(
    peft, write_gguf, llama_cpp_source, tmp_path, family
):
    config = cases.FAMILIES[family] | {"tie_word_embeddings": False}
    kind = {"llama": "LlamaForCausalLM", "qwen35": "Qwen3_5ForCausalLM"}[family]
    published = {"architectures": [kind], "mtp_num_hidden_layers": 1}
    base = cases.folder_of(tmp_path / "base", config, published)
    targets = {"target_modules": r".*(proj\w*|lm_head|embed_tokens)"}
    peft("save_adapter", base, adapter := tmp_path / "adapter", ALL | targets)
    converted, script = tmp_path / "adapter.gguf", llama_cpp_source / "convert_lora_to_gguf.py"
    subprocess.run(
        [sys.executable, script, adapter, "--base", base, "--outfile", converted], check=True
    )
    expected = peft("adapted", base, {str(adapter): 1}, TOKENS)
    for model in base, cases.gguf_of(write_gguf, config):
        assert_close(logits(model, converted), expected)
