"""The encoders of block types, against llama-quantize's."""

import subprocess

import numpy as np
import pytest

from opdock import dtypes
from opdock_llm.files import encoders, read_gguf

SEARCHED = [name for name in encoders.TYPES if encoders.is_searched(dtypes.named(name))]
RNG = np.random.default_rng(0)
SHAPE = (64, 256)
SAMPLES = {
    "attn_q": RNG.normal(0, 0.02, SHAPE),
    "attn_k": RNG.standard_t(3, SHAPE),
    "attn_v": RNG.uniform(-1, 1, SHAPE),
    "ffn_up": RNG.uniform(1, 2, SHAPE),
    "ffn_gate": RNG.normal(size=SHAPE) * RNG.lognormal(size=SHAPE[1]),
}
SAMPLES = {f"blk.0.{name}.weight": x.astype(np.float32) for name, x in SAMPLES.items()}


def error(dtype, data, values):
    return np.linalg.norm(dtype.decode(data.reshape(-1)) - values.reshape(-1))


@pytest.mark.parametrize("name", encoders.TYPES[1:])
def test_the_error_is_no_more_than_llama_cpps(write_gguf, llama_cpp_tool, tmp_path, name):
    keys = {"block_count": 1, "context_length": 8, "embedding_length": 256, "vocab_size": 8}
    keys |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    source = write_gguf({f"llama.{key}": value for key, value in keys.items()}, SAMPLES)
    dtype, output = dtypes.named(name), tmp_path / "theirs.gguf"
    command = [llama_cpp_tool("llama-quantize"), "--pure", source, output, name, "1"]
    subprocess.run(command, check=True, capture_output=True)
    theirs = read_gguf(output).weights
    for key, values in SAMPLES.items():
        assert theirs[key].dtype is dtype
        ours = error(dtype, encoders.encode(dtype, values), values)
        allowed = 1 if name in SEARCHED else 1.001  # The others differ at most in how ties round.
        assert ours <= allowed * error(dtype, theirs[key].read(), values), key


@pytest.mark.parametrize("name", SEARCHED)
def test_blocks_of_zeros_constants_and_extremes(name):
    dtype, spike = dtypes.named(name), np.arange(256) == 77
    rows = np.array(
        [spike * 0, spike * -3, spike * 0 + 2, spike * 0 - 2, spike * 1e-40, spike * 1e4]
    )
    decoded = dtype.decode(encoders.encode(dtype, rows)).reshape(rows.shape)
    assert (abs(decoded - rows).max(axis=1) <= 0.02 * abs(rows).max(axis=1) + 1e-30).all()


def test_threads_and_chunks_change_no_byte(monkeypatch):
    dtype, values = dtypes.named("q4_k"), SAMPLES["blk.0.attn_k.weight"]
    whole = encoders.encode(dtype, values)
    monkeypatch.setattr(encoders, "_CHUNK", 5 * 256)
    np.testing.assert_array_equal(encoders.encode(dtype, values, threads=3), whole)
