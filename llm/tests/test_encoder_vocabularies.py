"""WordPiece and Unigram, and pairs of texts."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

from opdock import InputError
from opdock_llm.files import open_model
from opdock_llm.tokenizer import Tokenizer
from opdock_llm.tokenizer.to_gguf import tokenizer_keys

from .test_vocabularies import CONTROL, NORMAL, UNKNOWN, drawn, ggml
from .test_vocabulary_labels import load

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "the", "cafe", "##s", "un", "##do", "!", "中", "[", "]", "sep"]
PIECES = {"▁": -2.0, "▁a": -1.0, "a": -3.0, "b": -3.0, "ab": -1.5, "<": -4, "/s": -4, ">": -4}
ROBERTAS = ["<s>", "<pad>", "</s>", "<unk>"]


def bert_gguf(words=WORDS, **keys):
    kinds = dict.fromkeys(SPECIAL, CONTROL)
    kinds |= {x[2:] if x.startswith("##") else "▁" + x: NORMAL for x in words[len(SPECIAL) :]}
    ids = {"unknown_token_id": 1, "cls_token_id": 2, "seperator_token_id": 3}
    return load(ggml(kinds, **{"model": "bert", **ids} | keys), "bert")


def bert_folder(path, words=WORDS, **settings):
    (path / "vocab.txt").write_text("\n".join(words) + "\n", "utf-8")
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer.load(path)


def unigram_gguf(**keys):
    kinds = dict.fromkeys(ROBERTAS, CONTROL) | {"<unk>": UNKNOWN} | dict.fromkeys(PIECES, NORMAL)
    defaults = {"model": "t5", "scores": [0.0] * 4 + list(PIECES.values()), "add_bos_token": True}
    defaults |= {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2}
    defaults |= {"unknown_token_id": 3, "remove_extra_whitespaces": True}
    return load(ggml(kinds, **defaults | keys), "bert")


def unigram_folder(path):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ends = {"sep": ["</s>", 2], "cls": ["<s>", 0], "trim_offsets": True, "add_prefix_space": True}
    vocab = [*((token, 0.0) for token in ROBERTAS), *PIECES.items()]
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": x, "special": True, **flags} for id, x in enumerate(ROBERTAS)
        ],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": {"type": "RobertaProcessing", **ends},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocab},
    }
    (path / "tokenizer.json").write_text(json.dumps(spec))
    return Tokenizer.load(path)


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_word_piece(form, tmp_path):
    tokenizer = bert_gguf() if form == "gguf" else bert_folder(tmp_path)
    ids = tokenizer.encode("The Cafés\tundo!中 undone")
    expected = "[CLS] the cafe ##s un ##do ! 中 [UNK] [SEP]"
    assert " ".join(WORDS[id] for id in ids) == expected
    assert tokenizer.decode(ids) == "the cafes undo ! 中"
    assert tokenizer.encode("[SEP]", add_special=False) == [12, 14, 13]
    assert tokenizer.encode("the[MASK]", parse_special=True) == [2, 5, 4, 3]
    assert tokenizer.encode_pair("the", "undo") == ([2, 5, 3, 8, 9, 3], [0, 0, 0, 1, 1, 1])


def test_case_counts_where_the_file_or_its_words_say_so(tmp_path):
    words = [*WORDS, "The"]
    for cased in bert_gguf(words), bert_folder(tmp_path, words, do_lower_case=False):
        assert cased.encode("The the café") == [2, 15, 5, 1, 3]
    assert bert_gguf(**{"normalizer.lowercase": False}).encode("The") == [2, 1, 3]
    assert bert_gguf(**{"normalizer.strip_accents": False}).encode("The café") == [2, 5, 1, 3]


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_unigram(form, tmp_path):
    tokenizer = unigram_gguf() if form == "gguf" else unigram_folder(tmp_path)
    tokens = [*ROBERTAS, *PIECES]
    ids = tokenizer.encode("ab a??a</s>")
    assert " ".join(tokens[id] for id in ids) == "<s> ▁ ab ▁a <unk> a < /s > </s>"
    assert tokenizer.decode(ids) == "ab aa</s>"
    assert tokenizer.encode_pair("a", "a") == ([0, 5, 2, 2, 5, 2], [0] * 6)


def test_unigram_drops_extra_spaces_only_if_the_file_says_so():
    assert unigram_gguf().encode("  a   a ") == [0, 5, 5, 2]
    kept = unigram_gguf(remove_extra_whitespaces=False, add_space_prefix=True)
    assert kept.encode("a  a ") == [0, 5, 4, 5, 4, 2]


def test_damaged_vocabularies_are_refused(tmp_path):
    for make, message in [
        (lambda: bert_gguf(unknown_token_id=99), "its unknown token, 99, is not among"),
        (lambda: unigram_gguf(scores=None), "has no scores"),
        (lambda: unigram_gguf(precompiled_charsmap=[9, 9, 0, 0, 1]), "charsmap is cut short"),
        (lambda: bert_folder(tmp_path, WORDS[2:]), r"vocab\.txt: .*lacks the unk_token"),
        (lambda: bert_folder(tmp_path, tokenizer_class="BertJapaneseTokenizer"), "BertJapanese"),
    ]:
        with pytest.raises(InputError, match=message):
            make()


@pytest.mark.slow
def test_a_published_word_piece_is_the_same_in_every_form(published, tmp_path):
    folder = published("cross-encoder/ms-marco-MiniLM-L6-v2")
    words = list(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"])
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words), "utf-8")
    forms = Tokenizer.load(folder), Tokenizer.load(tmp_path)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    for pair in zip(drawn(0, 300), drawn(1, 300), strict=True):
        (expected,) = library.encode_batch([pair])
        for tokenizer in forms:
            assert tokenizer.encode_pair(*pair) == (expected.ids, expected.type_ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"],
)
def test_a_published_tokenizer_is_the_same_after_conversion(lacking, name):
    try:
        folder = open_model(name, weights=False)
    except InputError as error:
        lacking(str(error))
    original = Tokenizer.load(folder.path)
    keys = tokenizer_keys(folder, "bert", "model", original.vocab_size)
    keys = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in keys.items()}
    forms = original, load(keys, "bert")
    library = tokenizers.Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    for text in drawn(0, 300):
        text = text.replace("\x85", " ")  # SentencePiece does not take it for white space.
        text = f"a {text} b"  # At either end, `encode` would not repeat a BOS or an EOS.
        for tokenizer in forms:
            assert tokenizer.encode(text, parse_special=True) == library.encode(text).ids
