"""Each family's tokenizer against llama.cpp's, on generated vocabularies and drawn strings."""

import functools
import hashlib
import json
import random
import subprocess
import unicodedata

import gguf
import pytest

from opdock import InputError
from opdock_llm.tokenizer import Tokenizer
from opdock_llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = gguf.vocab.bytes_to_unicode()
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SEPARATOR = "<|next|>"

FRAGMENTS = [
    *(" ", " ", " ", "  ", " " * 7, "\n", "\n", "\n\n", "\n" * 5, "\r\n", "\r", "\t", "\t" * 6),
    *"\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000\u200b\u200d\ufeff\x00\x7f",
    *("'", "'s", "'S", "'t", "'re", "'vE", "'m", "'LL", "'d", "\u2019s", "'\u017f"),
    *("a", "b", "e", "the", "The", "THE", "ing", "x_y", "\xe9", "\xdf", "\u01c5", "\u02b0"),
    *("e\u0301", "\u0301", "\u0915\u093f", "\u0e19\u0e49\u0e33", "\u20dd", "中", "文", "한", "я"),
    *("0", "1", "23", "456", "7890", "\xb2", "\xbd", "\u0663", "\u2167"),
    *".,!?-/(<>|$+=_\"\\", "...", "😀", "❤\ufe0f", "\ufffd", "\u2581",
    *("<think>", "</think>", "<b>", "<|im_end|>", "<|im", "<s>", "<0x41>"),
]  # fmt: skip
# Blocks that are older than either side's Unicode tables.
BLOCKS = [(0x20, 0x377), (0x400, 0x52F), (0x900, 0x97F), (0x2000, 0x2064), (0x1F600, 0x1F64F)]


def drawn(seed, count):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.1:
            return chr(rng.randint(*rng.choice(BLOCKS)))
        return rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 1, 1, 2, 3, 9])

    return ["".join(fragment() for _ in range(rng.randint(0, 12))) for _ in range(count)]


# What drawing seldom finds: words that no merge makes, and text beside every length of run.
CORNERS = ["\ntheing\n", "a THEa\n"]
CORNERS += [f"{word}{space * n}{word}" for word in "a.1" for space in "\n \t" for n in range(40)]
SAMPLE = "".join(drawn(1, 1000) + CORNERS)


def train(text, count, allowed=lambda token: True):
    """Merges of neighbours in `text`, drawn by frequency. They take no notice of words, so that
    a cut in the wrong place changes the ids."""
    rng, spelling, merges = random.Random(0), {}, {}
    while len(merges) < count:
        at = rng.randrange(len(text) - 1)
        left, right = (spelling.get(symbol, symbol) for symbol in text[at : at + 2])
        if left + right not in merges and allowed(left + right):
            symbol = chr(0xF0000 + len(merges))
            spelling[symbol], merges[left + right] = left + right, (left, right)
            text = text.replace(text[at : at + 2], symbol)
    return merges


def ggml(kinds, **keys):
    keys |= {"tokens": list(kinds), "token_type": list(kinds.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def byte_merges():
    text = "".join(ALPHABET[byte] for byte in "".join(drawn(0, 2000)).encode())
    return train(text, 3000, lambda token: token not in ("<think>", "</think>", "<|im_end|>"))


def byte_level(pre, user_defined=("<think>", "</think>")):
    merges = byte_merges()
    kinds = dict.fromkeys([*ALPHABET.values(), *merges], NORMAL)
    kinds |= dict.fromkeys(["theing", "ĠTHEa", "456"], NORMAL)  # Words that no merge makes.
    kinds |= dict.fromkeys(["<|endoftext|>", "<|im_end|>", SEPARATOR], CONTROL)
    kinds |= dict.fromkeys(user_defined, USER_DEFINED) | {"[PAD1]": UNUSED}
    end = list(kinds).index("<|endoftext|>")
    merges = [" ".join(pair) for pair in merges.values()]
    return ggml(kinds, model="gpt2", pre=pre, merges=merges, bos_token_id=end, eos_token_id=end)


@functools.cache
def character_merges():
    text = "".join(drawn(0, 2000)).replace(" ", "▁")
    text = "".join(c for c in text if c in "▁" + "".join(FRAGMENTS) and c not in "\0\r文😀")
    # Given its two halves, llama.cpp would make a control token out of plain text.
    return sorted(set(text)), train(text, 3000, {"<", ">"}.isdisjoint)


def pieces(model, controls, user_defined=(), normal=(), **keys):
    characters, merges = character_merges()
    kinds = {"<unk>": UNKNOWN} | dict.fromkeys([*controls, "<|im_end|>", SEPARATOR], CONTROL)
    kinds |= dict.fromkeys(BYTES, BYTE) | dict.fromkeys([*merges, *characters, *normal], NORMAL)
    kinds |= dict.fromkeys(user_defined, USER_DEFINED)
    if model == "gemma4":
        kinds["a\n"] = NORMAL  # The best merge of all, were it not across the end of a line.
        keys["merges"] = ["a \n", *(" ".join(pair) for t, pair in merges.items() if t != "a\n")]
    scores = [-float(id) for id in range(len(kinds))]
    return ggml(kinds, model=model, scores=scores, bos_token_id=1, eos_token_id=2, **keys)


def runs(characters, shortest):
    return [character * length for character in characters for length in range(shortest, 12)]


FAMILIES = {
    "llama2": lambda: pieces("llama", ["<s>", "</s>"], ["<b>"]),
    "llama3": lambda: byte_level("llama-bpe"),
    "qwen2": lambda: byte_level("qwen2"),
    "qwen35": lambda: byte_level("qwen35"),
    "lfm2": lambda: byte_level("lfm2"),
    "phi2": lambda: byte_level("phi-2", runs(" \t", 2)),
    "smollm": lambda: byte_level("smollm"),
    "gemma3": lambda: pieces(
        "llama",
        ["<bos>", "<eos>", "<end_of_turn>"],
        ["<b>", "<s>", *runs(" ", 2), *runs("\n\t", 1)],
        add_space_prefix=False,
    ),
    "gemma4": lambda: pieces(
        "gemma4",
        ["<bos>", "<eos>", "<turn|>"],
        ["<b>"],
        normal=[*runs("\n", 2), "theing"],
        add_space_prefix=False,
    ),
}

RECORDED = {
    "llama2": "de9d2f289c8a5650",
    "llama3": "e4279466ed161c1e",
    "qwen2": "03a9c25913fb6743",
    "qwen35": "731bdc86a40f1d7f",
    "lfm2": "e4279466ed161c1e",
    "phi2": "ae25c0109fc0f605",
    "smollm": "43e6ad0ea4b2215a",
    "gemma3": "8c2f5b7b339a9ea5",
    "gemma4": "e44c790a0b0ed7bb",
}
"""Digests of the ids that llama.cpp build 9222 gives for `SAMPLE`."""


def write(path, metadata):
    """llama.cpp wants ids unsigned, which the `write_gguf` fixture's are not."""
    writer, types = gguf.GGUFWriter(path, "llama"), gguf.GGUFValueType
    for key, value in metadata.items():
        writer.add_key_value(key, value, types.UINT32 if "_id" in key else types.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("vocabulary") / "model.gguf", FAMILIES[request.param]())
    return request.param, path, Tokenizer.load(path)


@pytest.fixture(scope="module")
def llama_tokenize(llama_cpp_tool):
    tool = llama_cpp_tool("llama-tokenize")

    def run(path, text, *flags):
        command = [tool, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", *flags]
        return json.loads(subprocess.check_output(command, input=text.encode()))

    return run


def digest(ids):
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


def test_equals_llama_cpp(family, llama_tokenize):
    _, path, tokenizer = family
    texts = drawn(2, 5000) + CORNERS
    # A control token between the strings makes each an input of its own, in one run of the tool.
    (separator,) = tokenizer.encode(SEPARATOR, add_special=False, parse_special=True)
    answers = [[]]
    for id in llama_tokenize(path, SEPARATOR.join(texts), "--no-bos"):
        answers.append([]) if id == separator else answers[-1].append(id)
    for text, ids in zip(texts, answers, strict=True):
        assert tokenizer.encode(text, add_special=False, parse_special=True) == ids, ascii(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pre", {pre: name for name, pre in reversed(PRE_TOKENIZERS.items())}.values()
)
def test_each_pre_tokenizer_equals_llama_cpps(tmp_path, llama_tokenize, pre):
    path = write(tmp_path / "model.gguf", byte_level(pre))
    text = SAMPLE
    if pre in ("tekken", "gpt-4o"):  # llama.cpp knows only the case of ASCII letters, and no marks.
        kinds = ("Lu", "Ll", "Lt", "Mn", "Mc", "Me")
        text = "".join(c for c in text if c.isascii() or unicodedata.category(c) not in kinds)
    if pre.startswith("deepseek"):  # It leaves other white space out of these ranges of scripts.
        text = "".join(c for c in text if c.isascii() or not c.isspace())
    tokenizer = Tokenizer.load(path)
    if pre != "minicpm5":  # The recorded build is older than that label.
        assert tokenizer.encode(text) == llama_tokenize(path, text, "--no-parse-special")
    for unit in " ", "A", "1":
        assert tokenizer.decode(tokenizer.encode(unit * 200_000 + "1")) == unit * 200_000 + "1"


def test_the_recorded_ids_are_llama_cpps(family, llama_tokenize):
    name, path, tokenizer = family
    ids = llama_tokenize(path, SAMPLE, "--no-parse-special")
    assert tokenizer.encode(SAMPLE) == ids
    assert digest(ids) == RECORDED[name]


def test_gives_the_recorded_ids(family):
    name, _, tokenizer = family
    assert digest(tokenizer.encode(SAMPLE)) == RECORDED[name]


def test_decoding_restores_the_text(family):
    name, _, tokenizer = family
    for text in drawn(3, 300):
        text = text.replace("▁", "_")  # SentencePiece cannot tell it from a space.
        if name != "llama2" or "<b>" not in text:  # A space goes in after an added token.
            assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.slow
@pytest.mark.parametrize("unit", [" ", "a", "\n", " \n", "1", "<|"])
def test_a_long_run_of_one_character_is_encoded(family, unit):
    """It would take minutes if the time were quadratic."""
    tokenizer, text = family[2], unit * (160_000 // len(unit)) + "x"
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text


@pytest.mark.parametrize("name", ["qwen35", pytest.param("llama3", marks=pytest.mark.slow)])
def test_more_spaces_than_the_regex_engine_has_stack(tmp_path, name):
    tokenizer = Tokenizer.load(write(tmp_path / "model.gguf", FAMILIES[name]()))
    text = " " * 1_100_000 + "a"
    ids = tokenizer.encode(text, add_special=False)
    assert b"".join(map(tokenizer.piece, ids)) == text.encode()


@functools.cache
def many_merges():
    rng, merges = random.Random(0), {}
    short = [character for character in ALPHABET.values() if character.islower()][:40]
    while len(merges) < 255_632:
        left, right = rng.choice(short), short[rng.randrange(min(len(short), 2000))]
        if len(left + right) < 7 and left + right not in merges:
            short.append(left + right)
        merges[left + right] = f"{left} {right}"
    return merges


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "gemma4", "gpt2"])
def test_a_vocabulary_of_gemmas_size_loads(write_gguf, model):
    merges = many_merges()
    kinds = {f"<unused{n}>": CONTROL for n in range(6000)} | dict.fromkeys(BYTES, BYTE)
    kinds |= dict.fromkeys([*ALPHABET.values(), *merges], NORMAL)
    scores = [-float(id) for id in range(len(kinds))]
    keys = {"scores": scores} if model == "llama" else {"merges": list(merges.values())}
    path = write_gguf(ggml(kinds, model=model, pre="qwen35", **keys))
    tokenizer = Tokenizer.load(path)
    ids = tokenizer.encode("<unused5999>" * 20_000, add_special=False, parse_special=True)
    assert ids == [5999] * 20_000


# The same vocabularies as each family's tokenizer.json has them.

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARKED_WORDS = WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
UNSPELL = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


def split(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def by_regex(pattern, **parts):
    steps = [split({"Regex": pattern}), BYTE_LEVEL | {"use_regex": False}]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return {"pre_tokenizer": pre_tokenizer, "decoder": BYTE_LEVEL, **parts}


GEMMA = {
    "normalizer": SPACES,
    "pre_tokenizer": split({"String": " "}, "MergedWithPrevious"),
    "decoder": {"type": "Sequence", "decoders": UNSPELL},
}
PIPELINES = {
    "llama2": {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [*UNSPELL, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
        },
    },
    "llama3": by_regex(WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "lfm2": by_regex(WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "qwen2": by_regex(WORDS, normalizer={"type": "NFC"}),
    "qwen35": by_regex(MARKED_WORDS, normalizer={"type": "NFC"}),
    "phi2": {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL},
    "gemma3": GEMMA,
    "gemma4": GEMMA,
}


def tokenizer_json(name, metadata):
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    vocab = {token: id for id, token in enumerate(tokens)}
    merges = [merge.split(" ") for merge in metadata.get("tokenizer.ggml.merges", [])] or [
        [token[:cut], token[cut:]]
        for token, kind in zip(tokens, kinds, strict=True)
        for cut in reversed(range(1, len(token)))
        if kind == NORMAL and token[:cut] in vocab and token[cut:] in vocab
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": id, "content": tokens[id], "special": kind != USER_DEFINED, **flags}
        for id, kind in enumerate(kinds)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": BYTES[0] in vocab}
    model["ignore_merges"] = name in ("llama3", "lfm2")
    return json.dumps({"version": "1.0", "added_tokens": added, "model": model, **PIPELINES[name]})


def both_forms(folder, name, metadata):
    (folder / "tokenizer.json").write_text(tokenizer_json(name, metadata))
    return Tokenizer.load(write(folder / "model.gguf", metadata)), Tokenizer.load(folder)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_folder_gives_the_ids_and_the_text_of_its_gguf(tmp_path, name):
    ours, theirs = both_forms(tmp_path, name, FAMILIES[name]())
    assert ours.end_ids == theirs.end_ids
    for text in drawn(4, 500):
        # Leave out the differences that docs/files.md lists.
        text = unicodedata.normalize("NFC", text.replace("\u017f", "s"))
        text = text.replace("\n", "") if name == "gemma4" else text
        for parse in False, True:
            ids = ours.encode(text, add_special=False, parse_special=parse)
            assert theirs.encode(text, add_special=False, parse_special=parse) == ids, ascii(text)
            assert theirs.decode(ids) == ours.decode(ids)


def test_gemma4_ends_at_a_tool_response_and_shows_its_markup(tmp_path):
    markup = ["<|channel>", "<channel|>", "<|tool_call>", '<|"|>', "<tool_call|>"]
    added = [*markup, "<|tool_response>"]
    ends = ["<eos>", "<turn|>", "<|tool_response>", "<|im_end|>"]
    # The converter marks these as user-defined, where tokenizer.json has them as special.
    converted = pieces("gemma4", ["<bos>", "<eos>", "<turn|>"], added, ["</s>"])
    original = pieces("gemma4", ["<bos>", "<eos>", "<turn|>", *added], normal=["</s>"])
    for metadata, form in (converted, 0), (original, 1):
        tokenizer = both_forms(tmp_path, "gemma4", metadata)[form]
        tokens = metadata["tokenizer.ggml.tokens"]
        assert tokenizer.end_ids == set(map(tokens.index, ends))
        assert tokenizer.decode(map(tokens.index, ["<bos>", *markup, *ends])) == "".join(markup)
        ids = tokenizer.encode("".join(markup), add_special=False)
        assert ids == list(map(tokens.index, markup))


def test_gemma4_gets_its_bos_whatever_the_file_says(tmp_path):
    metadata = FAMILIES["gemma4"]() | {"tokenizer.ggml.add_bos_token": False}
    assert Tokenizer.load(write(tmp_path / "model.gguf", metadata)).encode("") == [1]


def test_an_end_of_turn_token_that_is_not_marked_special(tmp_path):
    metadata = byte_level("qwen2", ["<|eot_id|>"])
    id = metadata["tokenizer.ggml.tokens"].index("<|eot_id|>")
    for tokenizer in both_forms(tmp_path, "qwen2", metadata):
        assert id in tokenizer.end_ids
        assert id not in tokenizer.encode("<|eot_id|>")
        assert tokenizer.encode("<|eot_id|>", parse_special=True) == [id]


def test_a_regex_that_gives_up_is_an_input_error(tmp_path):
    saved = json.loads(tokenizer_json("qwen35", FAMILIES["qwen35"]()))
    saved["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"(a|aa)+\1(?=b)|."}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    tokenizer = Tokenizer.load(tmp_path)
    with pytest.raises(InputError, match="cannot encode this text"):
        tokenizer.encode("a" * 100)


def test_a_gguf_may_hold_a_whole_tokenizer_json(tmp_path):
    metadata = FAMILIES["llama3"]()
    expected = Tokenizer.load(write(tmp_path / "digest.gguf", metadata))
    keys = {key: value for key, value in metadata.items() if key.endswith("_id")}
    keys["tokenizer.ggml.add_bos_token"] = True
    keys["tokenizer.huggingface.json"] = tokenizer_json("llama3", metadata)
    tokenizer = Tokenizer.load(write(tmp_path / "whole.gguf", keys))
    assert tokenizer.encode("the 12345 中") == expected.encode("the 12345 中")
    assert tokenizer.end_ids == expected.end_ids
    with pytest.raises(InputError, match=r"huggingface\.json is not text"):
        Tokenizer.load(write(tmp_path / "bad.gguf", {"tokenizer.huggingface.json": 1}))
