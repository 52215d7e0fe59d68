"""Decoders that embed or rerank, laid out as Qwen3-Embedding and Qwen3-Reranker are published."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_testing import cases

from .test_embeddings import RNG, states, unit, with_modules

pytestmark = pytest.mark.usefixtures("needs_cpu")

MERGES = ["y e", "ye s", "n o", "Ġ a"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
YES, NO, END_OF_TEXT, END_OF_TURN = 257, 258, 260, 262
QWEN3 = cases.FAMILIES["qwen3"] | {"vocab_size": 263, "max_position_embeddings": 512}
QWEN3 |= {"architectures": ["Qwen3ForCausalLM"]}
QUERY, TEXTS = "Who is a cat?", ["Tom is a cat.", "a dog\n", "é" * 20]

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
TEMPLATE = (
    "{% macro said(role) %}"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{% endmacro %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ said('system') }}\n<Query>: {{ said('query') }}\n"
    "<Document>: {{ said('document') }}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


def load(path, **options):
    return Model.load(path, "cpu", threads=1, kv_type="f32", **options)


def tokenizer_files(*, closes):
    """The settings name the end of a turn as the EOS, though a text is closed with another."""
    tokens = [*gguf.vocab.bytes_to_unicode().values(), *(x.replace(" ", "") for x in MERGES)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    first, second = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
    end = {"SpecialToken": {"id": CONTROLS[0], "type_id": 0}}
    closing = {"type": "TemplateProcessing", "single": [first, end], "pair": [first, second, end]}
    closing["special_tokens"] = {
        CONTROLS[0]: {"id": CONTROLS[0], "ids": [END_OF_TEXT], "tokens": CONTROLS[:1]}
    }
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": text, "special": True, **flags}
            for id, text in enumerate(CONTROLS, len(tokens))
        ],
        "pre_tokenizer": level,
        "post_processor": {"type": "Sequence", "processors": [level, closing]} if closes else level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {x: id for id, x in enumerate(tokens)}, "merges": MERGES},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 131072}
    settings |= {"add_bos_token": False, "eos_token": CONTROLS[2], "pad_token": CONTROLS[0]}
    return {"tokenizer.json": spec, "tokenizer_config.json": settings}


def embedder_in(path, changes=None):
    def bare(tensors):
        return {name.removeprefix("model."): x for name, x in tensors.items()}

    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
    modules = ("Pooling", pooling | {"pooling_mode_lasttoken": True}), ("Normalize", None)
    weights = cases.folder_of(path / "bare", QWEN3, changes, bare)
    return with_modules(weights, path / "embedder", *modules, files=tokenizer_files(closes=True))


def reranker_in(path, changes=None, files=(), **ids):
    output = {"method": "forward", "method_output_name": "logits"}
    own = {
        "chat_template.jinja": TEMPLATE,
        "sentence_bert_config.json": {
            "transformer_task": "text-generation",
            "modality_config": {"text": output, "message": output | {"format": "flat"}},
            "module_output_name": "causal_logits",
        },
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "prompts": {"query": INSTRUCTION},
            "default_prompt_name": "query",
        },
    }
    kind = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
    return with_modules(
        cases.folder_of(path / "weights", QWEN3 | (changes or {})),
        path / "Qwen3-Reranker",  # llama.cpp's converter goes by this name.
        (kind, {"true_token_id": YES, "false_token_id": NO} | ids),
        files=tokenizer_files(closes=False) | own | dict(files),
    )


def test_a_text_ends_in_the_token_that_the_tokenizer_adds(transformers, tmp_path):
    folder = embedder_in(tmp_path)
    expected = [unit(x[-1]) for x in states(transformers, folder, TEXTS)]
    with load(folder) as model:
        np.testing.assert_allclose(model.embed(TEXTS), expected, atol=2e-5)
        assert model.tokenizer.encode("no") == [NO, END_OF_TEXT]
        assert {END_OF_TEXT, END_OF_TURN} <= model.prompter.vocabulary.end_ids
        cut = model.embed("no" * 600, truncate=True)
        assert np.array_equal(cut, model.embed([NO] * 511 + [END_OF_TEXT]))


@pytest.mark.parametrize("no", [NO, pytest.param(None, marks=pytest.mark.slow)])
def test_a_folder_reranks_by_its_chat_template_and_its_head(transformers, tmp_path, no):
    folder = reranker_in(tmp_path, {"tie_word_embeddings": bool(no)}, false_token_id=no)
    texts = [{"system": INSTRUCTION, "query": QUERY, "document": text} for text in TEXTS]
    chats = [[{"role": role, "content": x} for role, x in each.items()] for each in texts]
    logits = np.array(transformers("next_logits", folder, chats))
    expected = 1 / (1 + np.exp(logits[:, no] - logits[:, YES])) if no else logits[:, YES]
    with load(folder) as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=2e-5)
        encode = model.embedder.encode_pairs
        empty, quoted, cut = encode(QUERY, ["", CONTROLS[2], "no" * 600], truncate=True)
        assert quoted.ids.count(END_OF_TURN) == empty.ids.count(END_OF_TURN) == 2
        assert [cut] == encode(QUERY, ["no" * (512 - len(empty.ids))], truncate=False)


@pytest.mark.slow
def test_llama_cpps_converter_changes_no_vector_and_no_score(llama_cpp_source, tmp_path):
    # The converter knows only published pre-tokenizers, and imports a package that it will not use.
    script = (
        "import sys, unittest.mock, convert_hf_to_gguf, conversion.base as base;"
        "sys.modules['sentencepiece'] = unittest.mock.Mock(__spec__=sys.__spec__);"
        "base.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2';"
        "convert_hf_to_gguf.main()"
    )
    for folder, run in (
        (embedder_in(tmp_path), lambda model: model.embed(TEXTS)),
        (reranker_in(tmp_path), lambda model: model.rerank(QUERY, TEXTS)),
    ):
        path = folder.with_suffix(".gguf")
        command = [sys.executable, "-c", script, folder, "--outtype", "f32", "--outfile", path]
        subprocess.run(command, check=True, cwd=llama_cpp_source)
        with load(path) as model, load(folder) as original:
            np.testing.assert_allclose(run(model), run(original), atol=1e-5)


@pytest.mark.slow
def test_opdocks_converter_keeps_the_end_token_and_drops_no_module(opdock, tmp_path):
    folder, path = embedder_in(tmp_path), tmp_path / "model.gguf"
    assert (result := opdock("quantize", folder, path, "F32")).returncode == 0, result.stderr
    with load(path) as model, load(folder) as original:
        np.testing.assert_allclose(model.embed(TEXTS), original.embed(TEXTS), atol=1e-5)
    result = opdock("quantize", reranker_in(tmp_path), tmp_path / "other.gguf", "F32")
    assert "cannot hold the modules" in result.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention in config.json: True"),
        ({"is_causal": False}, "is_causal in config.json: False"),
        ({"architectures": ["Lfm2BidirectionalModel"]}, "bidirectional attention of .*Lfm2"),
        ({"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}, "code of its own"),
    ],
)
def test_a_folder_that_may_attend_both_ways_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        load(embedder_in(tmp_path, changes))


def test_embedding_gemma_is_refused_in_each_form(write_gguf, tmp_path):
    gemma = cases.FAMILIES["gemma3"]
    paths = {
        "use_bidirectional": cases.folder_of(
            tmp_path, gemma, {"use_bidirectional_attention": True}
        ),
        "unknown architecture 'gemma-embedding'": write_gguf(architecture="gemma-embedding"),
        "ollama's EmbeddingGemma": cases.gguf_of(write_gguf, gemma, {"pooling_type": 1}),
    }
    for cause, path in paths.items():
        with pytest.raises(InputError, match=cause):
            load(path)


def test_an_embedder_that_needs_a_chat_template_is_refused(tmp_path):
    settings = {"modality_config": {"text": {}, "message": {}}}
    ((folder := embedder_in(tmp_path)) / "sentence_bert_config.json").write_text(
        json.dumps(settings)
    )
    with pytest.raises(InputError, match="modality_config must have message for LogitScore, and"):
        load(folder)


def test_a_damaged_reranker_names_its_cause(tmp_path, tmp_path_factory):
    with pytest.raises(InputError, match=r"false_token_id must be tokens, not \[257, 263\]"):
        load(reranker_in(tmp_path_factory.mktemp("other"), false_token_id=263))
    folder = reranker_in(tmp_path, files={"chat_template.jinja": "{{ messages[0].content }}"})
    with load(folder) as model, pytest.raises(InputError, match="take a query and one document"):
        model.rerank(QUERY, TEXTS)


def test_a_ggufs_dense_layers_apply_to_each_token_too(tiny_llama):
    dense = RNG.normal(0, 0.2, (8, 64)).astype(np.float32)
    with load(tiny_llama(), pooling="none") as model:
        expected = model.embed([5, 6, 7]) @ dense.T
    with load(tiny_llama(tensors={"dense_2.weight": dense}), pooling="none") as model:
        np.testing.assert_allclose(model.embed([5, 6, 7]), expected, atol=1e-5)
