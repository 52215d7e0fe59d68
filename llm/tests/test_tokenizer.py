import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import InputError
from opdock_llm.files import GgufFile
from opdock_llm.tokenizer import Tokenizer, read_vocabulary
from opdock_llm.tokenizer.scored_merges import scored_merges

BOS, EOS = 259, 260  # In `byte_level_metadata`'s default vocabulary.
WORDS = ["▁", "a", "b", "▁▁", "▁▁▁", "ab", "▁a", "▁ab", "ba"]
PIECES = ["<unk>", "<s>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3] + [1] * len(WORDS) + [6] * 256,
    "tokenizer.ggml.scores": [{"ba": 1.0, "▁▁": -9.0, "▁▁▁": -9.0}.get(p, 0.0) for p in PIECES],
}

FRAGMENTS = [" ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "the", "123", "é", "<|im_end|>", "<s>"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4)).map("".join)
examples = settings(max_examples=200, deadline=None, derandomize=True)


def spelled(ids):
    return [PIECES[id] for id in ids]


@pytest.fixture(scope="module")
def byte_level(write_gguf, byte_level_metadata):
    return lambda **keys: Tokenizer.load(write_gguf(byte_level_metadata(**keys)))


@pytest.fixture(scope="module")
def sentencepiece(write_gguf):
    return Tokenizer.load(write_gguf(SENTENCEPIECE))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def either(request, byte_level, sentencepiece):
    return byte_level() if request.param == "byte-level" else sentencepiece


@pytest.fixture
def folder(tmp_path):
    """Makes a folder like Mistral's: a space goes before the first text only."""

    def make(rstrip=False, **files):
        flags = {"single_word": False, "lstrip": False, "normalized": False, "special": True}
        bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
        files["tokenizer"] = {
            "version": "1.0",
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "added_tokens": [
                {"id": id, "content": PIECES[id], "rstrip": rstrip, **flags} for id in range(3)
            ],
            "pre_tokenizer": spaces | {"split": False},
            "decoder": spaces,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, {"Sequence": text}],
                "pair": [{"Sequence": text}, {"Sequence": text | {"id": "B"}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "model": {
                "type": "BPE",
                "vocab": {piece: id for id, piece in enumerate(PIECES)},
                "merges": [["▁", "a"]],
                "byte_fallback": True,
            },
        }
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content), "utf-8-sig")
        return Tokenizer.load(tmp_path)

    return make


@examples
@given(text=texts)
def test_decoding_restores_the_text(either, text):
    text = text.replace("▁", "_")  # SentencePiece cannot tell it from a space.
    assert either.decode(either.encode(text)) == text


@examples
@given(ids=st.lists(st.integers(0, 300)))
def test_streaming_any_ids_equals_decoding_their_bytes_at_once(either, ids):
    stream = either.stream()
    text = "".join(map(stream.push, ids)) + stream.flush()
    assert text == b"".join(map(either.piece, ids)).decode(errors="replace")


def test_a_character_over_several_tokens(either):
    ids = either.encode("中")[-3:]
    stream = either.stream()
    assert [stream.push(id) for id in ids] == ["", "", "中"]
    assert stream.push(ids[1]) == "\ufffd"  # A stray continuation byte.
    assert [stream.push(ids[0]), stream.flush(), stream.flush()] == ["", "\ufffd", ""]


def test_control_tokens_and_padding_render_as_nothing(byte_level):
    tokenizer = byte_level()
    assert tokenizer.vocab_size == 261
    assert tokenizer.decode([BOS, ord("a"), EOS, 261, 10**6, -1]) == "a"


def test_lone_surrogates_become_replacement_characters(either):
    assert either.decode(either.encode("a\udce9b")) == "a\ufffdb"


def test_control_tokens_are_parsed_only_on_request(byte_level):
    tokenizer = byte_level(controls=["<s>", "</s>", "<s>>"], user_defined=["<é x>"])
    assert tokenizer.encode("a</s>") == list(b"a</s>")
    assert tokenizer.encode("a</s><s>>b", parse_special=True) == [97, EOS, 261, 98]
    assert tokenizer.encode("<é x>") == [262]
    assert tokenizer.decode([262]) == "<é x>"


def test_bos_and_eos_are_added_as_the_file_asks_and_never_twice(byte_level):
    assert byte_level().encode("a") == [97]
    tokenizer = byte_level(add_bos_token=True, add_eos_token=True)
    assert tokenizer.encode("a") == [BOS, 97, EOS]
    assert tokenizer.encode("a", add_special=False) == [97]
    assert tokenizer.encode("<s>a</s>", parse_special=True) == [BOS, 97, EOS]


def test_end_ids_include_end_of_turn_tokens_however_they_are_marked(byte_level):
    tokenizer = byte_level(
        controls=["<s>", "</s>", "<stop>", "<|im_start|>", "<|im_end|>"],
        user_defined=["<end_of_turn>"],
        eot_token_id=261,
    )
    assert tokenizer.end_ids == {EOS, 261, 263, 264}
    assert tokenizer.decode(tokenizer.end_ids) == ""


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["1234", "(", "a", "'", "S"]),
        ("smollm", ["1", "2", "3", "4", "(", "a", "'", "S"]),
        ("llama-bpe", ["123", "4", "(a", "'S"]),
        ("qwen2", ["1", "2", "3", "4", "(a", "'S"]),
        ("qwen35", ["1", "2", "3", "4", "(a", "'S"]),
    ],
)
def test_pre_tokenizers_cut_where_they_should(byte_level, pre, words):
    tokenizer = byte_level(pre=pre, merges=["1 2", "12 3", "123 4", "( a", "' S"])
    ids = tokenizer.encode("1234(a'S", add_special=False)
    assert [tokenizer.decode([id]) for id in ids] == words


def test_only_qwen35_keeps_a_combining_mark_with_its_letter(byte_level):
    merges = ["Ì ģ", "e Ìģ"]  # U+0301, and then an e with it.
    assert byte_level(pre="qwen35", merges=merges).encode("e\u0301") == [257]
    assert byte_level(pre="qwen2", merges=merges).encode("e\u0301") == [ord("e"), 256]


def test_a_merge_that_is_listed_twice_has_its_first_rank(byte_level):
    tokenizer = byte_level(merges=["a b", "b c", "a b"])
    assert list(map(tokenizer.piece, tokenizer.encode("abc"))) == [b"ab", b"c"]


def test_whole_number_scores_and_the_halves_of_a_control_token(write_gguf):
    tokens = [*PIECES, "<", "s", ">", "<s"]
    keys = {"tokens": tokens, "scores": [int(token == "ba") for token in tokens]}
    keys["token_type"] = SENTENCEPIECE["tokenizer.ggml.token_type"] + [1] * 4
    metadata = SENTENCEPIECE | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    ids = Tokenizer.load(write_gguf(metadata)).encode("aba<s>", add_special=False)
    assert [tokens[id] for id in ids] == ["▁a", "ba", "<s", ">"]


def test_sentencepiece_joins_by_score_then_from_the_left(sentencepiece):
    assert spelled(sentencepiece.encode("ab aba")) == ["<s>", "▁ab", "▁a", "ba"]
    assert spelled(sentencepiece.encode("   \t")) == ["<s>", "▁▁▁", "▁", "<0x09>"]


@examples
@given(st.dictionaries(st.text("a▁\0😀", min_size=1, max_size=4), st.integers(-2, 2), max_size=40))
def test_every_cut_into_two_tokens_is_a_merge(scores):
    cuts = [(token[:cut], token[cut:]) for token in scores for cut in range(1, len(token))]
    expected = [(left, right) for left, right in cuts if left in scores and right in scores]
    expected.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
    assert scored_merges(list(scores), list(scores.values())) == expected


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    id = PIECES.index("▁a")
    assert (sentencepiece.stream().push(id), sentencepiece.decode([1, id])) == (" a", "a")


def test_sentencepiece_without_space_prefix_or_byte_tokens(write_gguf):
    keys = {key: value[:-256] for key, value in SENTENCEPIECE.items() if isinstance(value, list)}
    keys["tokenizer.ggml.add_space_prefix"] = False
    tokenizer = Tokenizer.load(write_gguf(SENTENCEPIECE | keys))
    assert spelled(tokenizer.encode("a? a")) == ["<s>", "a", "<unk>", "▁a"]
    assert tokenizer.decode(tokenizer.encode(" a")) == " a"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "martian"}, "unknown pre-tokenizer 'martian'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"pre": "default"}, "names no pre-tokenizer"),
        ({"model": "rwkv"}, "unknown tokenizer model 'rwkv'"),
        ({"tokens": None}, "no vocabulary"),
        ({"tokens": [1, 2]}, "tokens is not an array of str"),
        ({"token_type": [1]}, "token_type has 1 entries for 261 tokens"),
        ({"eos_token_id": "2"}, "eos_token_id is '2'"),
    ],
)
def test_unusable_metadata(byte_level, keys, message):
    with pytest.raises(InputError, match=rf"model\.gguf: .*{message}"):
        byte_level(**keys)


def test_any_metadata_gives_a_working_tokenizer_or_an_input_error(byte_level_metadata):
    words = st.sampled_from(["", "a", "a b", " ", "\n", "<eos>", "gemma4", "llama", "gpt2", "▁"])
    words |= st.sampled_from(["bert", "t5"])
    scalars = words, st.integers(-1, 7), st.integers(), st.floats(), st.booleans()
    arrays = [st.lists(items, max_size=4) for items in (*scalars, st.just([]))]
    names = ["model", "pre", "tokens", "token_type", "scores", "merges", "add_space_prefix"]
    names += ["bos_token_id", "eot_token_id", "unknown_token_id", "add_bos_token"]
    keys = st.sampled_from([f"tokenizer.ggml.{name}" for name in names])
    bare = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a b"]}
    bases = [SENTENCEPIECE, byte_level_metadata(), SENTENCEPIECE | bare]
    bases.append({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"]})

    @settings(examples, max_examples=500)
    @given(st.sampled_from(bases), st.dictionaries(keys, st.one_of(*scalars, *arrays), max_size=2))
    def check(base, changes):
        try:
            tokenizer = Tokenizer(read_vocabulary(GgufFile(Path("model.gguf"), base | changes, {})))
            ids = tokenizer.encode("ab é\n\n<eos>", parse_special=True)
        except InputError:
            return
        assert all(0 <= id < tokenizer.vocab_size for id in ids)

    check()


def test_a_folder_follows_its_tokenizer_json(folder):
    tokenizer = folder()
    assert spelled(tokenizer.encode("a</s>a", parse_special=True)) == ["<s>", "▁a", "</s>", "a"]
    assert tokenizer.decode(tokenizer.encode("a</s> é\n")) == "a</s> é\n"
    assert spelled(folder(rstrip=True).encode("<s> \na", parse_special=True)) == ["<s>", "a"]


def test_a_folder_follows_its_settings(folder):
    tokenizer = folder(
        tokenizer_config={"add_bos_token": False, "eos_token": {"content": "</s>"}},
        generation_config={"eos_token_id": [0, 7]},
    )
    assert spelled(tokenizer.encode("a")) == ["▁a"]
    assert tokenizer.end_ids == {0, 2, 7}


def test_a_folder_that_the_installed_library_saved_is_the_same(folder, tmp_path):
    """From version 1.0 on, it writes a newer format."""
    original, path = folder(), tmp_path / "tokenizer.json"
    saved = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).to_str()
    path.write_text(saved, "utf-8")
    tokenizer, text = Tokenizer.load(tmp_path), "a</s>a é"
    ids = tokenizer.encode(text, parse_special=True)
    assert ids == original.encode(text, parse_special=True)
    assert tokenizer.decode(ids) == "aa é"


def test_a_multimodal_folder_has_its_end_ids_in_its_text_part(folder):
    assert 7 in folder(config={"text_config": {"eos_token_id": 7}}).end_ids


def test_a_folder_with_no_usable_tokenizer(tmp_path):
    with pytest.raises(InputError, match=r"there is no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    for text in '{"model": ', "[]", "{}", '{"model": {"type": "BPE", "vocab": {"a": "b"}}}':
        (tmp_path / "tokenizer.json").write_text(text)
        with pytest.raises(InputError, match=r"tokenizer\.json: cannot use it"):
            Tokenizer.load(tmp_path)


def test_smollm_is_the_same_from_gguf_from_its_folder_and_in_the_library(smollm, write_gguf):
    source = json.loads((smollm / "tokenizer.json").read_bytes())
    vocab, special = source["model"]["vocab"], {token["id"] for token in source["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(vocab, key=vocab.get),
        "token_type": [3 if id in special else 1 for id in range(len(vocab))],
        "merges": source["model"]["merges"],
    }
    path = write_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    forms = Tokenizer.load(path), Tokenizer.load(smollm)
    library = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    assert forms[0]._vocabulary.pieces == forms[1]._vocabulary.pieces
    assert forms[0].end_ids == forms[1].end_ids == {0, 2}

    @examples
    @given(texts, st.booleans())
    def check(text, parse):
        if isinstance(library, tokenizers.Tokenizer):  # Before version 1.0.
            library.encode_special_tokens = not parse
            ids = library.encode(text).ids
        else:
            ids = library.encode(text, encode_special_tokens=not parse).ids
        for tokenizer in forms:
            assert tokenizer.encode(text, parse_special=parse) == ids
            assert tokenizer.decode(ids) == library.decode(ids)

    check()


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_outside_vocabularies_give_their_recorded_ids(shared, name):
    path = shared / "tokenizers" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.load(path)
    strings = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(strings[:-1], lines, strict=True):
        ids = [int(id) for id in line.split()]
        assert tokenizer.encode(text, add_special=False) == ids
        assert tokenizer.decode(ids) == text


def test_a_merge_that_makes_no_token_is_an_input_error(tmp_path):
    """Version 0.23 of the library panics if it is longer than every token."""
    model = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["aa aa"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    with pytest.raises(InputError, match=r"tokenizer\.json: cannot use it"):
        Tokenizer.load(tmp_path)
