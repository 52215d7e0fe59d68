import pickle

import gguf
import numpy as np
import pytest

from opdock import InputError, Weight, dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_ids_and_sizes_are_ggufs(dtype):
    kind = gguf.GGMLQuantizationType[dtype.name.upper()]
    assert dtype.id == kind
    assert (dtype.block, dtype.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    assert dtype.decode(np.zeros((3, 2 * dtype.block_bytes), np.uint8)).shape == (
        3,
        2 * dtype.block,
    )
    assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize(
    ("name", "error"),
    [("f32", 0), ("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 0.005), ("q4_0", 0.13)],
)
def test_a_weight_converts_the_rows_that_are_read(name, error):
    values = np.random.default_rng(0).uniform(-1, 1, (5, 64)).astype(np.float32)
    dtype = dtypes.named(name)
    rows = dtype.decode(Weight.from_array("w", values).astype(dtype).read(1, 4))
    assert abs(rows - values[1:4]).max() <= error


def test_bad_types_are_named():
    with pytest.raises(InputError, match="unknown type 'q9'"):
        dtypes.named("q9")
    with pytest.raises(InputError, match="cannot quantize"):
        dtypes.named("q4_k").encode(np.zeros(256))
