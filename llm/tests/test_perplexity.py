"""`opdock perplexity`, against its definition and against llama-perplexity."""

import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.files import GgufFile, read_gguf
from opdock_llm.measuring.perplexity import chunks
from opdock_llm.measuring.perplexity.figures import Distribution
from opdock_llm.tokenizer import read_vocabulary

from .test_quantize import command, quantize, types_in
from .test_vocabularies import FAMILIES, SAMPLE

pytestmark = pytest.mark.usefixtures("needs_cpu")

ENGLISH = "".join(topics[name] for name in ("execmodel", "naming", "objects", "types"))
"""Prose from Python's manual."""
ONE_THREAD = "--device", "cpu", "-t", 1


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(ENGLISH, "utf-8")
    return path


@pytest.fixture(scope="module")
def model(tiny_llama):
    keys = {"tokenizer.ggml.add_bos_token": True}
    return tiny_llama({"feed_forward_length": 96}, metadata=keys)


@pytest.fixture
def perplexity(capsys):
    def run(*words):
        capsys.readouterr()
        command("perplexity", *words, *ONE_THREAD)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def llama_perplexity(llama_cpp_tool):
    def run(*words):
        words = [llama_cpp_tool("llama-perplexity"), *map(str, words), "-t", "1", "--no-warmup"]
        for _ in range(10):  # It logs from a thread, whose last lines are lost if it exits first.
            result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            assert result.returncode == 0, result.stdout[-2000:]
            if re.search(rb"(Final estimate|Same top p).*\n", result.stdout):
                break
        return result.stdout.decode(errors="replace")

    return run


def figure(output, name):
    return float(re.search(rf"{re.escape(name)} *[:=] *(-?[\d.]+)", output)[1])


def test_the_second_half_of_each_chunk_is_scored_after_a_bos(perplexity, model, text):
    output = perplexity("-m", model, "-f", text, "-c", 33, "--chunks", 2, "-ub", 8)
    with Model.load(model, "cpu", threads=1) as loaded:
        ids, losses = loaded.tokenizer.encode(ENGLISH[:100]), []
        for chunk in ids[:33], [ids[0], *ids[34:66]]:
            logits = loaded.logits(chunk).astype(float)
            losses += [
                np.log(np.exp(logits[at - 1]).sum()) - logits[at - 1, chunk[at]]
                for at in range(17, 33)
            ]
    assert figure(output, "PPL") == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    assert output.startswith("[1]")


@pytest.mark.slow
def test_every_figure_is_llama_perplexitys(perplexity, llama_perplexity, model, text, tmp_path):
    """Each tool reads the other's file of logits, for a model that is far from the base."""
    work = "-f", text, "-c", 128, "--chunks", 4, "--kl-divergence-base"
    ours = perplexity("-m", model, *work, tmp_path / "ours")
    theirs = llama_perplexity("-m", model, *work, tmp_path / "theirs")
    pattern = re.compile(r"PPL = ([\d.]+) \+/- ([\d.]+)")
    estimates = (np.array(pattern.search(each).groups(), float) for each in (ours, theirs))
    np.testing.assert_allclose(*estimates, rtol=5e-3)

    quantize(model, tmp_path / "rough.gguf", "Q4_0")
    quantize("--allow-requantize", tmp_path / "rough.gguf", other := tmp_path / "f32.gguf", "F32")
    work = "-m", other, "-c", 128, "--kl-divergence", "--kl-divergence-base"
    outputs = [
        perplexity(*work, tmp_path / "theirs"),
        perplexity(*work, model, "-f", text, "--chunks", 4),
        llama_perplexity(*work, tmp_path / "ours"),
    ]
    lines = [re.findall(r"^(.+?) *:(.+)", x.partition("======")[2], re.MULTILINE) for x in outputs]
    assert len(lines[0]) == 34
    for *own, (name, expected) in zip(*lines[:2], lines[2][:34], strict=True):
        for label, values in own:
            assert label.split() == name.split()
            numbers = (np.array(re.findall(r"-?\d+\.\d+", x), float) for x in (values, expected))
            np.testing.assert_allclose(*numbers, rtol=0.05, atol=0.02, err_msg=name)


@pytest.mark.parametrize("family", ["llama2", "llama3", "gemma4"])
def test_a_text_in_pieces_has_the_ids_of_the_whole(monkeypatch, tmp_path, family):
    vocabulary = read_vocabulary(GgufFile(tmp_path, FAMILIES[family](), {}))
    monkeypatch.setattr(chunks, "_PIECE", 3000)
    whole, sizes, encode = SAMPLE + "e" * 5001 + ENGLISH[:9000], [], vocabulary.encoder._encode
    expected = vocabulary.encode([whole], add_bos=True, add_eos=False)
    monkeypatch.setattr(vocabulary.encoder, "_encode", lambda x: sizes.append(len(x)) or encode(x))
    pieces = (f"{whole}\n"[at : at + 700] for at in range(0, len(whole) + 1, 700))
    assert [id for (id,) in chunks.chunks_of(pieces, vocabulary, 1)] == expected
    assert max(sizes) < 14_000 < len(whole) / 3


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_how_a_text_was_saved_does_not_count(perplexity, model, tmp_path, encoding, end):
    path, lines = tmp_path / "text.txt", "O\xf9 est\nle caf\xe9?\n\n" * 4
    path.write_bytes(lines.encode())
    expected = perplexity(model, "-f", path, "-c", 16)
    path.write_bytes(lines.replace("\n", end).encode(encoding))
    assert perplexity(model, "-f", path, "-c", 16) == expected


def test_percentiles_need_no_list_of_the_values():
    values, distribution = np.random.default_rng(0).standard_t(3, 500), Distribution()
    for value in values:
        distribution.add(value)
    found = [value for _, value in distribution.ranked([99.9, 50, 5])]
    np.testing.assert_allclose(found, np.percentile(values, [100, 99.9, 50, 5, 0]), rtol=5e-4)


def test_bad_input_is_refused(perplexity, model, tiny_llama, byte_level_metadata, text, tmp_path):
    logits, short = tmp_path / "logits", tmp_path / "short.txt"
    work = model, "-f", text, "-c", 16, "--chunks", 1, "--kl-divergence-base"
    perplexity(*work, logits)
    short.write_text("Too short.")
    (tmp_path / "cut").write_bytes(logits.read_bytes()[:-1])
    other = tiny_llama(metadata=byte_level_metadata(merges=["a b", "b c", "c d"]))
    for words, message in [
        ([model], "name a file of text"),
        ([model, "-f", tmp_path / "absent"], "absent: cannot be read"),
        ([model, "-f", model], "not text"),
        ([model, "-f", short], "fewer tokens than a chunk of 512"),
        ([model, "-f", text, "-c", 4096], "exceeds the context of 2,048"),
        ([*work, logits], "exists already"),
        ([*work, short], "not a GGUF file"),
        ([*work, tmp_path / "mistyped.gguf"], "mistyped.gguf: no such file"),
        ([*work, other], "its vocabulary is not the model's"),
        ([*work, tmp_path / "cut", "--kl-divergence"], "cut short"),
        ([*work, logits, "--kl-divergence", "-c", 32], "its chunks have 16 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            perplexity(*words)


@pytest.mark.slow
def test_smollm_in_q4_k_m_is_as_good_as_llama_cpps(
    smollm, perplexity, llama_perplexity, llama_cpp_tool, text, tmp_path
):
    wide, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("f16", "ours", "theirs"))
    quantize(smollm, wide, "F16")
    quantize(smollm, ours, "Q4_K_M")
    words = [llama_cpp_tool("llama-quantize"), wide, theirs, "Q4_K_M"]
    subprocess.run(words, check=True, capture_output=True)
    assert types_in(ours) == types_in(theirs)
    assert read_gguf(ours).metadata["tokenizer.ggml.pre"] == "smollm"
    work = "-f", text, "--chunks", 8
    own, peer = (figure(perplexity("-m", path, *work), "PPL") for path in (ours, theirs))
    measured_there = figure(llama_perplexity("-m", ours, *work), "PPL")
    assert own == pytest.approx(peer, rel=0.01)
    assert own == pytest.approx(measured_there, rel=0.01)
