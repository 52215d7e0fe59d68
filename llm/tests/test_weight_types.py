"""Every weight type, from a GGUF file to a model's logits."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from opdock import InputError, dtypes
from opdock_llm import Model
from opdock_llm.files import read_gguf

Kind = gguf.GGMLQuantizationType
BIG = gguf.GGUFEndian.BIG
WIDTH, VOCAB, TOKENS = 256, 32, [3, 1, 4, 1, 5]
MATRICES = {"token_embd.weight": VOCAB, "output.weight": VOCAB} | {
    f"blk.0.{name}.weight": WIDTH
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
}


def can_dequantize(kind):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


KINDS = [kind for kind in Kind if can_dequantize(kind)]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


def values(weight, *rows):
    return weight.dtype.decode(weight.read(*rows))


def random_rows(kind, rows, rng):
    """Bytes for weights of a useful size. The package cannot quantize to most types."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    candidates = rng.integers(0, 256, (1 << 15 if block < 256 else 1 << 11, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(candidates.reshape(1, -1), kind)).reshape(-1, block).max(1)
        usable = candidates[(peaks > 0.01) & (peaks < 0.5)]
    return rng.choice(usable, rows * WIDTH // block).reshape(rows, -1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(path, matrices, kind=None):
    """A model of one layer, with the value types that llama.cpp insists on."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("none")
    # Small norms keep attention from magnifying rounding errors.
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.full(WIDTH, 0.25, np.float32))
    for name, matrix in matrices.items():
        writer.add_tensor(name, matrix, raw_dtype=kind)
    finish(writer)
    return path


def logits(path, device):
    with Model.load(path, device, kv_type="f32") as model:
        return model.logits(TOKENS)


def assert_runs_as_the_package_has_it(path):
    """The file's weights are the package's, and give the logits of an F32 file of those."""
    theirs = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(path).tensors
    }
    ours = read_gguf(path).weights
    for name in MATRICES:
        np.testing.assert_array_equal(values(ours[name]), theirs[name])
    twin = write_llama(path.with_name("twin.gguf"), {name: theirs[name] for name in MATRICES})
    expected = logits(twin, "reference")
    # `cpu` may round activations to 8 bits. Other weights altogether would be 1.4 away.
    for device, bound in ("reference", 1e-5), ("cpu", 0.05):
        error = np.linalg.norm(logits(path, device) - expected) / np.linalg.norm(expected)
        assert error < bound, device


def test_opdock_has_the_types_that_the_package_can_dequantize():
    assert {kind.name.lower() for kind in KINDS} == {t.name for t in dtypes.ALL} - {"i32"}


@every_kind
@pytest.mark.slow
def test_a_model_of_one_type(needs_cpu, tmp_path, kind):
    rows = random_rows(kind, sum(MATRICES.values()), np.random.default_rng(0))
    matrices = dict(
        zip(MATRICES, np.split(rows, np.cumsum([*MATRICES.values()])[:-1]), strict=True)
    )
    assert_runs_as_the_package_has_it(write_llama(tmp_path / "model.gguf", matrices, kind))


@pytest.fixture(scope="module")
def llama_quantize(tmp_path_factory, llama_cpp_tool):
    tool = llama_cpp_tool("llama-quantize")
    folder, rng = tmp_path_factory.mktemp("source"), np.random.default_rng(0)
    matrices = {n: rng.normal(0, 0.06, (r, WIDTH)).astype(np.float32) for n, r in MATRICES.items()}
    source = write_llama(folder / "source.gguf", matrices)

    # The smallest types need to know how much each column matters.
    writer = gguf.GGUFWriter(folder / "imatrix.gguf", "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name in MATRICES:
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, WIDTH), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    finish(writer)

    def run(target, recipe, *flags):
        command = [tool, "--imatrix", folder / "imatrix.gguf", *flags, source, target, recipe, "1"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stderr[-1000:]
        return target

    return run


@pytest.mark.parametrize(
    "kind",
    # llama.cpp takes seconds to build the tables of its smallest types.
    [pytest.param(x, marks=[pytest.mark.slow] * (x.name[:3] in ("IQ1", "IQ2"))) for x in KINDS],
    ids=lambda kind: kind.name,
)
def test_a_type_as_llama_cpp_writes_it(needs_cpu, llama_quantize, tmp_path, kind):
    name = kind.name.lower()
    path = llama_quantize(tmp_path / "model.gguf", "Q8_0", "--tensor-type", f"ffn_up={name}")
    assert read_gguf(path).weights["blk.0.ffn_up.weight"].dtype.name == name
    assert_runs_as_the_package_has_it(path)


@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_L", "Q4_K_M", "IQ3_M"])
def test_a_mixture_as_llama_cpp_writes_it(needs_cpu, llama_quantize, tmp_path, recipe):
    path = llama_quantize(tmp_path / "model.gguf", recipe)
    weights = read_gguf(path).weights
    assert len({weights[name].dtype for name in MATRICES}) > 1
    assert_runs_as_the_package_has_it(path)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("stored", ["f2", "f4", "f8", "i1", "i2", "i4", "i8"])
def test_plain_types_become_the_nearest_that_opdock_has(write_gguf, stored, order):
    tensor = np.arange(-6, 6).reshape(4, 3).astype(stored)
    weight = read_gguf(write_gguf(tensors={"t": tensor}, endianess=order)).weights["t"]
    assert weight.dtype.name == {"f2": "f16", "f4": "f32", "f8": "f32"}.get(stored, "i32")
    np.testing.assert_array_equal(values(weight, 1, 3), tensor[1:3])


def test_integers_that_do_not_fit(write_gguf):
    weight = read_gguf(write_gguf(tensors={"t": np.array([1, 2**31], np.int64)})).weights["t"]
    with pytest.raises(InputError, match=r"model\.gguf: tensor 't' .* do not fit in 32 bits"):
        weight.read()


def test_big_endian_as_the_package_converts_to_it(write_gguf):
    names = "F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4"
    rng = np.random.default_rng(0)
    tensors = {name: (random_rows(Kind[name], 3, rng), Kind[name]) for name in names}
    path = write_gguf({"text": "naïve"}, tensors)
    command = [sys.executable, "-m", "gguf.scripts.gguf_convert_endian", path, "big"]
    subprocess.run(command, input=b"YES\n", check=True, capture_output=True)
    assert path.read_bytes()[4:8] == b"\0\0\0\3"
    file = read_gguf(path)
    assert file.metadata["text"] == "naïve"
    for name, (data, _) in tensors.items():
        np.testing.assert_array_equal(file.weights[name].read(1, 3), data[1:3])


LAYOUTS = {
    "Q4_1": "f2,f2,16u1",
    "Q2_K": "16u1,64u1,f2,f2",
    "Q3_K": "32u1,64u1,12u1,f2",
    "Q5_K": "f2,f2,12u1,32u1,128u1",
    "TQ1_0": "48u1,4u1,f2",
    "TQ2_0": "64u1,f2",
    "IQ4_NL": "f2,16u1",
    "IQ4_XS": "f2,u2,4u1,128u1",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_big_endian_blocks_that_the_package_cannot_convert(write_gguf, name):
    data = random_rows(Kind[name], 2, np.random.default_rng(0))
    swapped = data.view(LAYOUTS[name]).byteswap().view(np.uint8)
    file = read_gguf(write_gguf(tensors={"t": (swapped, Kind[name])}, endianess=BIG))
    np.testing.assert_array_equal(file.weights["t"].read(), data)


def test_a_big_endian_type_of_unknown_layout_is_named(write_gguf):
    path = write_gguf(tensors={"t": (np.zeros((1, 22), np.uint8), Kind.Q5_0)}, endianess=BIG)
    with pytest.raises(InputError, match="Q5_0, which opdock reads only from little-endian"):
        read_gguf(path)
