"""`opdock quantize` on GGUF files: its types against llama-quantize's, and its care of files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy

from opdock import InputError, dtypes
from opdock.cli import application
from opdock_llm.files import read_gguf
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.quantizing import quantize as quantizing
from opdock_llm.quantizing.mixes import FILE_TYPES


def command(*words):
    application()([*map(str, words)], standalone_mode=False)


def quantize(*words):
    command("quantize", *words)


def types_in(path):
    return {name: x.dtype.name for name, x in read_gguf(path).weights.items()}


def deep_llama(write_gguf, metadata, layers, experts=0, width=256, tied=False):
    """Tensors with a Llama's names and rows, but only two rows each."""
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output"]
    shapes = dict.fromkeys(matrices, (2, width)) | {"attn_norm": (width,)}
    for part, row in ("gate", width), ("up", width), ("down", 512):
        shapes |= {f"ffn_{part}_exps": (experts, 2, row)} if experts else {f"ffn_{part}": (2, row)}
    shapes |= {"ffn_gate_inp": (experts, width)} if experts else {}
    shapes = {f"blk.{at}.{name}": x for at in range(layers) for name, x in shapes.items()}
    shapes |= dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (2, width))
    keys = {"block_count": layers, "context_length": 64, "embedding_length": width}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": 4 if tied else 2}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    tensors = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    return write_gguf({f"llama.{key}": x for key, x in keys.items()} | metadata, tensors)


LAYOUTS = {
    "dense": {"layers": 17},
    "narrow and tied": {"layers": 9, "width": 96, "tied": True},
    "eight experts": {"layers": 9, "experts": 8},
    "70B": {"layers": 80},
}


@pytest.mark.parametrize("layout", [*[*LAYOUTS][:-1], pytest.param("70B", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(x, marks=() if x == "Q4_K_M" else pytest.mark.slow)
        for x in FILE_TYPES
        if x != "Q2_K_S"  # llama-quantize wants an importance matrix for it.
    ],
)
def test_each_tensor_gets_llama_cpps_type(
    write_gguf, byte_level_metadata, llama_cpp_tool, tmp_path, layout, kind
):
    source = deep_llama(write_gguf, byte_level_metadata(), **LAYOUTS[layout])
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    quantize(source, ours, kind.lower(), 1)
    words = [llama_cpp_tool("llama-quantize"), source, theirs, kind, "1"]
    subprocess.run(words, check=True, capture_output=True)
    assert types_in(ours) == types_in(theirs)
    assert read_gguf(ours).metadata == read_gguf(theirs).metadata


def test_the_flags_choose_types(write_gguf, tmp_path):
    source, path = deep_llama(write_gguf, {}, layers=1), tmp_path / "out.gguf"

    def chosen(*flags):
        quantize(*flags, "--overwrite", source, path, "Q4_K")
        names = "output", "token_embd", "blk.0.attn_v", "blk.0.attn_q"
        return " ".join(types_in(path)[f"{name}.weight"] for name in names)

    assert chosen() == "q6_k q4_k q6_k q4_k"
    assert chosen("--pure") == "q4_k q4_k q4_k q4_k"
    assert chosen("--leave-output-tensor", "--tensor-type", "attn_q=q8_0") == "f32 q4_k q6_k q8_0"
    flags = "--output-tensor-type", "F16", "--token-embedding-type", "iq4_xs"
    assert chosen(*flags) == "f16 iq4_xs q6_k q4_k"


@pytest.mark.parametrize(
    "options",
    [{"split_max_tensors": 8}, {"alignment": 128}, {"endianess": gguf.GGUFEndian.BIG}],
    ids=["split", "aligned", "big-endian"],
)
def test_any_form_of_input_gives_the_same_file(tiny_llama, tmp_path, options):
    extras = {"metadata": {"odd.nested": [[1, 2], [3]], "odd.negative": -4}}
    quantize(tiny_llama(**extras), tmp_path / "plain.gguf", "Q8_0")
    quantize(tiny_llama(**extras, **options), tmp_path / "other.gguf", "Q8_0")
    assert (tmp_path / "other.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
    assert read_gguf(tmp_path / "plain.gguf").metadata["odd.nested"] == [[1, 2], [3]]


def test_quant_at_load_has_the_same_bytes(write_gguf, tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)
    source = write_gguf({}, {"a.weight": values, "b.weight": values[:, :96].copy()})
    quantize("--pure", source, tmp_path / "out.gguf", "Q4_K_M")
    file = ModelFile(read_gguf(source), dtypes.named("q4_k"))
    for name, stored in read_gguf(tmp_path / "out.gguf").weights.items():
        np.testing.assert_array_equal(file.weight(name, 4, None).read(), stored.read())


def test_the_output_goes_beside_the_input_and_replaces_nothing_unasked(tiny_llama):
    source = tiny_llama()
    quantize("--dry-run", source, "Q8_0")
    assert list(source.parent.iterdir()) == [source]
    quantize(source, "7")
    path = source.with_name("ggml-model-Q8_0.gguf")
    with pytest.raises(InputError, match="exists already; --overwrite"):
        quantize(source, path, "F16")
    with pytest.raises(InputError, match=r"is q8_0 already.*--allow-requantize"):
        quantize(path, "Q4_0")
    quantize("--allow-requantize", path, "Q4_0")
    assert types_in(path.with_name("ggml-model-Q4_0.gguf"))["blk.0.attn_q.weight"] == "q4_0"


def test_no_name_of_an_input_is_overwritten(tiny_llama, tmp_path):
    first = tiny_llama(split_max_tensors=8)
    last = max(first.parent.iterdir())
    (tmp_path / "soft").symlink_to(last)
    (tmp_path / "hard").hardlink_to(first)
    (tmp_path / "folder").symlink_to(first.parent)
    for output in first, last, *(tmp_path / x for x in ("soft", "hard", f"folder/{last.name}")):
        with pytest.raises(InputError, match="is a file of the input"):
            quantize("--overwrite", first, output, "Q8_0")
    with pytest.raises(InputError, match="it is a folder"):
        quantize("--overwrite", first, tmp_path, "Q8_0")


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_the_old_file_and_no_other(
    tiny_llama, tmp_path, monkeypatch, fault, nameless
):
    def fail(*_):
        raise fault

    source, path = tiny_llama(), tmp_path / "out.gguf"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    try:
        quantize("--overwrite", source, path, "Q8_0")
    except InputError as error:
        assert "No space left" in str(error)  # noqa: PT017 - Typer turns Ctrl-C into a status.
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_a_killed_run_leaves_nothing(write_gguf, tmp_path):
    tensors = {f"blk.{at}.a.weight": np.ones((1024, 1024), np.float16) for at in range(16)}
    words = "-m", "opdock", "quantize", write_gguf({}, tensors), tmp_path / "out.gguf", "IQ4_XS"
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE) as process:
        assert b"blk.0.a.weight" in process.stderr.readline()
        process.kill()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing_where_every_file_has_a_name(tmp_path, name):
    code = f"""
import os, pathlib, signal
from opdock_llm.files.new_file import new_file
vars(os).pop("O_TMPFILE", None)
signal.signal(signal.{name}, signal.SIG_DFL)
with new_file(pathlib.Path("out.gguf"), 1, replace=False):
    signal.raise_signal(signal.{name})
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False)
    assert result.returncode == -getattr(signal, name)
    assert not list(tmp_path.iterdir())


def test_no_file_of_a_folder_is_overwritten(tmp_path):
    folder, blob = tmp_path / "model", tmp_path / "blob"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    safetensors.numpy.save_file({"a.weight": np.ones(2, np.float32)}, blob)
    (folder / "model.safetensors").symlink_to(blob)
    for output in blob, *folder.iterdir():
        with pytest.raises(InputError, match="is a file of the input"):
            quantize("--overwrite", folder, output, "Q8_0")


def test_a_disk_that_is_too_small_is_refused_at_once(tiny_llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"its disk has .* free"):
        quantize(tiny_llama(), tmp_path / "out.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("value", "words", "message"),
    [
        (np.nan, ["Q8_0"], r"'blk.1.ffn_up.weight' has a NaN"),
        (1e30, ["IQ4_NL"], r"'blk.1.ffn_up.weight' has values too large for iq4_nl"),
        (1, ["IQ2_XS"], "cannot write the type 'IQ2_XS'"),
        (1, ["Q8_0", "many"], "no number of threads"),
        (1, ["Q8_0", "--output-tensor-type", "q9"], "--output-tensor-type must be one of"),
        (1, ["Q8_0", "--tensor-type", "absent=q4_0"], "'absent' matches no matrix"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tiny_llama, tmp_path, value, words, message):
    source = tiny_llama(tensors={"blk.1.ffn_up.weight": np.full((96, 64), value, np.float32)})
    with pytest.raises(InputError, match=message):
        quantize(source, tmp_path / "out.gguf", *words)
    assert not list(tmp_path.iterdir())


def test_a_tensor_is_never_whole_in_memory(write_gguf, tmp_path, monkeypatch):
    values = np.ones((16384, 256), np.float32)
    source = write_gguf({}, {"a.weight": values})
    monkeypatch.setattr(quantizing, "_VALUES_AT_ONCE", 1 << 15)
    quantize("--dry-run", source, "F16")  # It imports what it needs.
    tracemalloc.start()
    quantize(source, tmp_path / "out.gguf", "F16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4
