"""Vocabularies whose labels and contents disagree, as converters have written them."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

from opdock import InputError
from opdock_llm.files import GgufFile, read_gguf
from opdock_llm.tokenizer import Tokenizer, read_vocabulary

from .test_vocabularies import (
    BYTES,
    CONTROL,
    FAMILIES,
    NORMAL,
    RECORDED,
    SAMPLE,
    digest,
    ggml,
    tokenizer_json,
)

WORDS = ["a", "b", "c", "▁", "ab", "bc", "▁a", "▁▁"]
KINDS = dict.fromkeys(["<pad>", "<bos>", "<eos>", "<|tool_call>"], CONTROL)
KINDS |= dict.fromkeys([*WORDS, *BYTES], NORMAL)
TOKENS = list(KINDS)
RISING = [float(id) for id in range(len(TOKENS))]
MERGES = ["a b", "b c"]


def load(metadata, architecture="llama"):
    metadata = {key: value for key, value in metadata.items() if value is not None}
    metadata["general.architecture"] = architecture
    return Tokenizer(read_vocabulary(GgufFile(Path("model.gguf"), metadata, {})))


def small(architecture="llama", kinds=KINDS, **keys):
    return load(ggml(kinds, **{"model": "llama", "bos_token_id": 1} | keys), architecture)


def spelled(tokenizer, text):
    return [TOKENS[id] for id in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("gemma4", {"pre": "gemma4", "add_bos_token": False}),
        ("llama", {"pre": "gemma4"}),
        ("gemma4", {"pre": "default"}),
        ("gemma4", {"model": "gpt2", "pre": "gemma4"}),
        ("gemma3", {"pre": "default"}),
        ("llama", {"add_space_prefix": False}),
    ],
)
@pytest.mark.parametrize("scores", [RISING, [-1000.0] * len(TOKENS), None])
def test_merges_count_where_the_scores_are_placeholders(architecture, keys, scores):
    for merges, words in (MERGES, ["ab", "c"]), (MERGES[::-1], ["a", "bc"]):
        tokenizer = small(architecture, merges=merges, scores=scores, **keys)
        assert spelled(tokenizer, "abc") == ["<bos>", *words]


def test_real_scores_count_whatever_merges_lie_beside_them():
    falling = [-score for score in RISING]
    for merges in MERGES[::-1], ["x y"]:
        tokenizer = small(scores=falling, merges=merges, add_space_prefix=False)
        assert spelled(tokenizer, "abc") == ["<bos>", "ab", "c"]


def test_gemma4_as_ollama_labels_it_gives_the_recorded_ids():
    metadata = FAMILIES["gemma4"]()
    ids = [float(id) for id in range(len(metadata["tokenizer.ggml.tokens"]))]
    keys = {"model": "llama", "pre": "gemma4", "scores": ids, "add_space_prefix": None}
    tokenizer = load(metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert digest(tokenizer.encode(SAMPLE)) == RECORDED["gemma4"]


def test_ollamas_markup_is_text_and_its_listed_ends_end_a_reply():
    tokenizer = small(pre="gemma4", merges=MERGES, eos_token_ids=[2, 0])
    assert tokenizer.decode([3]) == "<|tool_call>"
    assert tokenizer.end_ids == {0, 2}


def test_constant_scores_without_merges_go_by_id_with_spaces_last():
    words = ["▁▁", "bc", "ab", "▁a", "a", "b", "c", "▁"]
    kinds = dict.fromkeys(["<unk>", "<s>", "</s>"], CONTROL) | dict.fromkeys(words, NORMAL)
    tokenizer = small(kinds=kinds, scores=[-1000.0] * len(kinds))
    ids = tokenizer.encode(" abc", add_special=False)
    assert [list(kinds)[id] for id in ids] == ["▁", "▁a", "bc"]


def test_llamas_vocabulary_without_its_scores_gives_the_same_ids(shared):
    file = read_gguf(shared / "tokenizers" / "ggml-vocab-llama-spm.gguf")
    flat = {"tokenizer.ggml.scores": [-1000.0] * len(file.metadata["tokenizer.ggml.tokens"])}
    stripped = dataclasses.replace(file, metadata=file.metadata | flat)
    original, tokenizer = (Tokenizer(read_vocabulary(each)) for each in (file, stripped))
    text = Path(__file__).read_text("utf-8")
    assert tokenizer.encode(text) == original.encode(text)


def test_a_byte_token_that_a_character_makes_needless_may_be_missing():
    kinds = {"\t" if token == "<0x09>" else token: kind for token, kind in KINDS.items()}
    tokenizer = small(kinds=kinds)
    assert tokenizer.decode(tokenizer.encode("é\t中")) == "é\t中"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "gpt2", "pre": "qwen2", "merges": MERGES}, "its tokens are SentencePiece's"),
        ({"pre": "gemma4", "scores": RISING}, "has no merges"),
        ({"scores": RISING}, "its scores are only its ids"),
        ({"model": "gemma4", "merges": ["a b", "x y", "y z"]}, "only 1 of its 3 merges fit"),
        ({"scores": [math.nan, *RISING[1:]]}, "scores has a NaN"),
    ],
)
def test_contents_that_cannot_be_followed_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small(**keys)


@pytest.mark.parametrize("kind", [0, 7])
def test_a_token_of_an_undefined_type_decodes_to_nothing(kind):
    tokenizer = small(kinds=KINDS | {"[PAD1]": kind})
    assert tokenizer.decode([*tokenizer.encode("ab"), len(TOKENS)]) == "ab"


@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_byte_level_tokens_under_another_label_are_refused(byte_level_metadata, model):
    with pytest.raises(InputError, match="its tokens are byte-level"):
        load(byte_level_metadata(model=model))


def test_tokens_that_are_not_utf8_keep_their_bytes(write_gguf):
    path = write_gguf(ggml(KINDS | {"▁@@": NORMAL, "@": NORMAL}, model="llama"))
    halves = {"▁@@": b"\xe2\x96\x81\xe4\xb8", "\1\0\0\0\0\0\0\0@": b"\1\0\0\0\0\0\0\0\xad"}
    for text, data in halves.items():
        path.write_bytes(path.read_bytes().replace(text.encode(), data))
    tokenizer, ids = Tokenizer.load(path), [len(TOKENS), len(TOKENS) + 1]
    assert tokenizer.decode(ids) == "中"
    assert not set(ids) & set(tokenizer.encode("\ufffd"))


def test_a_folder_has_the_tokens_that_only_its_settings_add(tmp_path):
    metadata = FAMILIES["qwen2"]()
    (tmp_path / "tokenizer.json").write_text(tokenizer_json("qwen2", metadata))
    size = len(metadata["tokenizer.ggml.tokens"])

    def adding(id):
        added = {id: {"content": "<|turn|>", "special": True}, 0: {"content": "!"}}
        settings = {"added_tokens_decoder": added, "eos_token": "<|turn|>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return Tokenizer.load(tmp_path)

    for id in size, size + 44:
        tokenizer = adding(id)
        assert tokenizer.encode("<|turn|>", parse_special=True) == [id]
        assert (tokenizer.vocab_size, id in tokenizer.end_ids) == (id + 1, True)
        assert tokenizer.decode(range(size, id + 1)) == ""
    with pytest.raises(InputError, match="its settings add id 1,000,000,000"):
        adding(10**9)


def pieces_of(tokenizer, text):
    return [tokenizer.decode([id]) for id in tokenizer.encode(text, add_special=False)]


@pytest.mark.parametrize(
    ("architecture", "pre", "words"),
    [
        ("llama", "tekken", "1 2 a B 1 ab"),
        ("mistral3", "default", "1 2 a B 1 ab"),
        ("gptoss", "default", "12 a B 1 ab"),
        ("phi2", None, "12 aB 1 ab"),
        ("qwen3moe", None, "1 2 aB 1 ab"),
    ],
)
def test_a_family_with_one_pre_tokenizer_need_not_name_it(
    byte_level_metadata, architecture, pre, words
):
    tokenizer = load(byte_level_metadata(merges=["1 2", "a B", "a b"], pre=pre), architecture)
    assert pieces_of(tokenizer, "12aB1ab") == words.split()


def test_smollm_is_known_by_its_merges_as_ollama_leaves_it(smollm):
    model = json.loads((smollm / "tokenizer.json").read_bytes())["model"]
    keys = {"model": "gpt2", "pre": "default", "merges": model["merges"]}
    with pytest.warns(UserWarning, match="its 48,900 merges suggest smollm; --override-kv"):
        tokenizer = load(ggml(dict.fromkeys(model["vocab"], NORMAL), **keys))
    assert pieces_of(tokenizer, "in  1984") == ["in", "  ", "1", "9", "8", "4"]


def test_the_end_of_a_thought_does_not_end_a_reply_of_gpt_oss(byte_level_metadata):
    controls = ["<s>", "<|return|>", "<|end|>", "<|call|>"]
    assert load(byte_level_metadata(controls=controls)).end_ids == {260, 262}
    assert load(byte_level_metadata(controls=controls[:3])).end_ids == {260, 261}
