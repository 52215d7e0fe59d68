"""`opdock quantize` on folders: the file has the folder's logits, here and in llama.cpp."""

# ruff: noqa: F811 - Some fixtures are imported.

import contextlib
import json
import subprocess
import warnings

import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Model, Tokenizer
from opdock_llm.files import GgufFile, read_folder, read_gguf
from opdock_llm.tokenizer import read_vocabulary
from opdock_llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from opdock_llm.tokenizer.schemes import pre_tokenizer_spec
from opdock_llm.tokenizer.to_gguf import tokenizer_keys
from opdock_testing import cases
from opdock_testing.cases import FAMILIES, MODELS, folder_of
from opdock_testing.folders import in_mxfp4
from opdock_testing.running import TOKENS, TOLERANCE, distance, whole

from . import test_mtp as mtp
from . import test_vocabularies as vocabularies
from .test_encoder_vocabularies import unigram_folder
from .test_perplexity import ENGLISH, figure, llama_perplexity, perplexity, text  # noqa: F401
from .test_quantize import quantize, types_in

pytestmark = [
    pytest.mark.usefixtures("needs_cpu"),
    pytest.mark.filterwarnings("ignore:.*has no tokenizer", "ignore:llama.cpp's .* lacks"),
]

UNSTATABLE = {
    "qwen2, window": "window",
    "qwen3moe, window": "window",
    "gemma3, own scale": "scale",
    "gptoss, own clamp": "alpha",
    "gpt2, own scales": "scale",
    "smollm3, own layers": "rotates",
}
"""The models for whose settings GGUF has no key."""


def quick_or_slow(names, quick=FAMILIES):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


def written(folder, kind="F32"):
    quantize(folder, kind, 1)
    return folder / f"ggml-model-{kind}.gguf"


def byte_level_json(byte_level_metadata):
    return vocabularies.tokenizer_json("phi2", byte_level_metadata())


@pytest.mark.parametrize("name", quick_or_slow(x for x in MODELS if x not in UNSTATABLE))
def test_the_file_gives_the_logits_of_transformers(tmp_path, name):
    logits = whole(written(folder_of(tmp_path, MODELS[name])))
    assert distance(cases.summary(logits), cases.recorded(name)) < TOLERANCE


@pytest.mark.parametrize("name", UNSTATABLE)
def test_a_setting_that_gguf_cannot_state_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=rf"cannot state its settings: .*{UNSTATABLE[name]}"):
        written(folder_of(tmp_path, MODELS[name]))
    assert not list(tmp_path.glob("*.gguf"))


NO_WINDOW = {"sliding_window": None}
ROOMY = {"original_max_position_embeddings": 256}
FOR_LLAMA_CPP = cases.BOTH_FORMS | {
    "phi3": FAMILIES["phi3"] | NO_WINDOW,
    # Its context is never under 256 tokens, and that picks LongRoPE's factors.
    "phi3, short": cases.scaled(FAMILIES["phi3"] | NO_WINDOW | ROOMY, ROOMY),
    # It always rounds the ends of YaRN's ramp.
    "gptoss": cases.scaled(FAMILIES["gptoss"], {"truncate": True}),
    "llama, yarn by mscale": cases.scaled(MODELS["llama, yarn by mscale"], {"truncate": True}),
}
BEYOND_LLAMA_CPP = ["llama, tuned yarn", "lfm2, biases", "phi2, normed heads", "mistral, window"]
BEYOND_LLAMA_CPP += ["qwen35, no attention", "qwen35, wider values"]


@pytest.mark.parametrize(
    "name", quick_or_slow([x for x in FOR_LLAMA_CPP if x not in BEYOND_LLAMA_CPP], ["llama"])
)
def test_llama_cpp_gives_the_folders_logits(
    tmp_path,
    byte_level_metadata,
    llama_perplexity,
    perplexity,
    text,
    name,
):
    config = FOR_LLAMA_CPP[name] | {"vocab_size": 264}
    config |= {"vocab_size_per_layer_input": 264} if "gemma4" in name else {}
    folder, logits = folder_of(tmp_path, config), tmp_path / "logits"
    (folder / "tokenizer.json").write_text(byte_level_json(byte_level_metadata))
    work = "-c", 32, "-b", 32, "--chunks", 2, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    with warnings.catch_warnings(action="error"):
        path = written(folder)
    llama_perplexity("-m", path, "-f", text, *work, "--kl-divergence-base", logits)
    output = perplexity(
        folder, "--kv-type", "f32", "--kl-divergence", "--kl-divergence-base", logits
    )
    assert abs(figure(output, "Maximum KLD")) < 2e-4


@pytest.mark.parametrize("name", BEYOND_LLAMA_CPP)
def test_a_setting_that_llama_cpp_lacks_is_said(tmp_path, name):
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        written(folder_of(tmp_path, MODELS[name]))
    assert any("only opdock runs this file" in str(x.message) for x in caught)


def test_an_unknown_family_is_refused_by_name(tmp_path):
    for kind, message in ("mamba", "'mamba'"), ("gemma4_assistant", "drafter.*gemma4_assistant"):
        with pytest.raises(InputError, match=message):
            written(folder_of(tmp_path, FAMILIES["llama"], {"model_type": kind}))


def test_no_file_of_the_folder_is_overwritten(tmp_path):
    folder = folder_of(tmp_path, FAMILIES["llama"])
    with pytest.raises(InputError, match="is a file of the input"):
        quantize("--overwrite", folder, folder / "model.safetensors", "F16")


def test_experts_in_mxfp4_stay_as_they_are(tmp_path):
    config = FAMILIES["gptoss"]
    folder = folder_of(tmp_path, config, edit=lambda tensors: in_mxfp4(tensors)[0])
    path = written(folder)
    assert {x for name, x in types_in(path).items() if name.endswith("exps.weight")} == {"mxfp4"}
    np.testing.assert_array_equal(whole(path), whole(folder))


def test_a_drafting_head_comes_along(tmp_path, write_gguf):
    config = FAMILIES["qwen35"]
    ours = read_gguf(written(mtp.folder_with_head(tmp_path, config)))
    theirs = read_gguf(mtp.gguf_with_head(write_gguf, config))
    assert ours.metadata["qwen35.nextn_predict_layers"] == 1
    assert ours.weights.keys() == theirs.weights.keys()
    for name, weight in ours.weights.items():
        values = (x.dtype.decode(x.read()) for x in (weight, theirs.weights[name]))
        np.testing.assert_allclose(*values, rtol=1e-6, err_msg=name)


def test_the_template_the_ends_and_the_sampling_come_along(tmp_path, byte_level_metadata):
    towers = {"vision_config": {"depth": 1}}
    folder = folder_of(tmp_path, FAMILIES["llama"] | {"vocab_size": 264}, towers)
    templates = [
        {"name": x, "template": f"{x}:{{{{ eos_token }}}}"} for x in ("default", "tool_use")
    ]
    for name, content in {
        "tokenizer": json.loads(byte_level_json(byte_level_metadata)),
        "tokenizer_config": {"chat_template": templates, "eos_token": "</s>"},
        "generation_config": {"eos_token_id": [7, 8, 9], "top_k": 3, "do_sample": False},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="the vision tower is left out"):
        path = written(folder, "Q8_0")
    with Model.load(path, "cpu", threads=1) as model:
        assert model.tokenizer.end_ids == {7, 8, 9, 260}
        assert model.encode_chat([{"role": "user", "content": "a"}]) == [*b"default:", 260]
        assert model.prompter.template.tool_source.startswith("tool_use")
        sampling = model.planned.sampling_defaults.under()
        assert (sampling.top_k, sampling.temperature) == (3, 0)


def through_gguf(folder, architecture="llama", name="tiny"):
    original = Tokenizer.load(folder)
    keys = tokenizer_keys(
        read_folder(folder, weights=False), architecture, name, original.vocab_size
    )
    keys["general.architecture"] = architecture
    return original, Tokenizer(read_vocabulary(GgufFile(folder, keys, {}))), keys


@pytest.mark.parametrize("name", quick_or_slow(vocabularies.PIPELINES, ["llama2", "phi2"]))
def test_each_kind_of_vocabulary_keeps_its_ids(tmp_path, name):
    metadata = vocabularies.FAMILIES[name]()
    (tmp_path / "tokenizer.json").write_text(vocabularies.tokenizer_json(name, metadata))
    with warnings.catch_warnings(action="ignore" if name == "gemma4" else "error"):
        original, stored, keys = through_gguf(tmp_path, name)  # Gemma 4 has a merge across lines.
    assert all(original.piece(id) == stored.piece(id) for id in range(stored.vocab_size))
    expected = vocabularies.RECORDED[name]
    ids = stored.encode(vocabularies.SAMPLE, add_special=False)
    bos = [metadata["tokenizer.ggml.bos_token_id"]] * (not name.startswith(("qwen", "phi")))
    assert vocabularies.digest(bos + ids) == expected
    assert keys["tokenizer.ggml.model"] == metadata["tokenizer.ggml.model"]


def test_added_runs_of_white_space_keep_their_ids(tmp_path, byte_level_metadata):
    """Phi-2's lie beyond its model's vocabulary."""
    spec = json.loads(byte_level_json(byte_level_metadata))
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 261, "content": "\t\t"})
    spec["added_tokens"][-1]["special"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    for tokenizer in through_gguf(tmp_path)[:2]:
        assert (tokenizer.encode("a\t\t"), tokenizer.decode([261])) == ([97, 261], "\t\t")


def test_each_pre_tokenizer_gets_its_own_label(tmp_path, byte_level_metadata):
    spec = json.loads(byte_level_json(byte_level_metadata))

    def label(pre_tokenizer, whole_words=False):
        spec["model"]["ignore_merges"], spec["pre_tokenizer"] = whole_words, pre_tokenizer
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        return through_gguf(tmp_path)[2]["tokenizer.ggml.pre"]

    for pre in set(PRE_TOKENIZERS.values()):
        assert PRE_TOKENIZERS[label(pre_tokenizer_spec(pre), pre.whole_words)] == pre
    with pytest.raises(InputError, match="its pre-tokenizer is none of those"):
        label(vocabularies.by_regex(r"\S+")["pre_tokenizer"])


def test_a_unigram_keeps_its_ids_and_its_pairs(tmp_path):
    unigram_folder(tmp_path)
    original, stored, _ = through_gguf(tmp_path, "bert")
    assert stored.encode_pair("ab a??a", "b</s>") == original.encode_pair("ab a??a", "b</s>")


def test_only_a_vocabulary_like_phi3s_is_named_so(tmp_path):
    metadata = vocabularies.pieces("llama", ["<s>", "</s>", "<|endoftext|>"])
    spec = json.loads(vocabularies.tokenizer_json("llama2", metadata))
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert through_gguf(tmp_path, name="my-Phi-3")[2]["general.name"] == "my-Phi_3"
    spec["added_tokens"][2]["rstrip"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    ids = (x.encode("</s>\n a", parse_special=True) for x in through_gguf(tmp_path)[:2])
    assert next(ids) == next(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"])
@pytest.mark.filterwarnings("ignore:the vision tower")
def test_a_published_model_keeps_its_tokens_and_logits(published, llama_cpp_tool, tmp_path, name):
    folder, path = published(name), tmp_path / "model.gguf"
    quantize(name, path, "F16")
    assert distance(whole(path), whole(folder, tokens=TOKENS, mmproj=False)) < 5e-3
    command = [llama_cpp_tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
    ids = json.loads(subprocess.check_output([*command, "--log-disable"], input=ENGLISH.encode()))
    assert ids == Tokenizer.load(folder).encode(ENGLISH)


@pytest.mark.slow
def test_published_encoders_keep_their_results(published, llama_cpp_tool, tmp_path):
    texts, paths = ["How do owls hunt?", "Owls hunt at night, by ear."], {}
    for name in "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2":
        paths[name] = published(name), tmp_path / f"{len(paths)}.gguf"
        with pytest.warns(match="token type") if "marco" in name else contextlib.nullcontext():
            quantize(*paths[name], "F32")
    embedders, rerankers = paths.values()
    with Model.load(embedders[0], "cpu") as first, Model.load(embedders[1], "cpu") as second:
        np.testing.assert_allclose(second.embed(texts), expected := first.embed(texts), atol=1e-6)
    with Model.load(rerankers[0], "cpu") as first, Model.load(rerankers[1], "cpu") as second:
        np.testing.assert_allclose(second.rerank(texts[0], texts), first.rerank(texts[0], texts))
    command = [llama_cpp_tool("llama-embedding"), "-m", embedders[1], "-t", "1", "-p", texts[0]]
    output = subprocess.check_output([*command, "--embd-output-format", "array"])
    np.testing.assert_allclose(json.loads(output)[0], expected[0], atol=2e-3)
