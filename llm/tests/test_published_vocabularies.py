"""The real vocabularies in llama.cpp's source, with the ids that it records for them."""

import json
import subprocess

import pytest

from opdock_llm.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

RECORDED = ["bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"]
RECORDED += ["llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
UNRECORDED = ["aquila", "baichuan", "gpt-neox", "nomic-bert-moe"]
SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.fixture(scope="module")
def models(llama_cpp_source):
    return llama_cpp_source / "models"


def texts_of(models, name):
    text = (models / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    return text.removesuffix(SEPARATOR).split(SEPARATOR)


def test_none_is_left_out(models):
    names = {path.stem.removeprefix("ggml-vocab-") for path in models.glob("ggml-vocab-*.gguf")}
    assert names == {*RECORDED, *UNRECORDED}


@pytest.mark.parametrize("name", RECORDED)
def test_gives_the_recorded_ids(models, name):
    tokenizer = Tokenizer.load(models / f"ggml-vocab-{name}.gguf")
    lines = (models / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    for text, line in zip(texts_of(models, name), lines, strict=True):
        ids = tokenizer.encode(text, add_special=False)
        assert ids == [int(id) for id in line.split()], ascii(text)
        assert name == "bert-bge" or tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["aquila", "baichuan", "gpt-neox"])
def test_one_without_recorded_ids_restores_the_text(models, name):
    tokenizer = Tokenizer.load(models / f"ggml-vocab-{name}.gguf")
    for text in texts_of(models, "gpt-2"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["nomic-bert-moe", "phi-3"])
def test_equals_llama_tokenize_with_control_tokens(models, llama_cpp_tool, name):
    path = models / f"ggml-vocab-{name}.gguf"
    text = "|".join(texts_of(models, "gpt-2")) + " \ufb01 \u2460<|user|>\n Hi</s> a<s> b "
    command = [llama_cpp_tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
    ids = json.loads(subprocess.check_output([*command, "--log-disable"], input=text.encode()))
    assert Tokenizer.load(path).encode(text, parse_special=True) == ids
