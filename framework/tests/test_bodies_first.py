import numpy as np
import pytest

from opdock import dtypes, ops
from opdock.backend import BodiesFirst, NumpyBuffer, Step, View

Q5_0, Q6_K = dtypes.named("q5_0"), dtypes.named("q6_k")
LAYOUT = BodiesFirst(rest_at_start=[Q5_0], rest_at_end=[Q6_K])


def packing(op, weight):
    return LAYOUT.packing(Step(op, (), (weight,), (), {}), weight)


@pytest.mark.parametrize(
    ("dtype", "body", "row_bytes"), [(Q5_0, range(6, 22), 80), (Q6_K, range(208), 640)]
)
def test_a_row_has_its_bodies_then_its_rests_then_padding(dtype, body, row_bytes, monkeypatch):
    monkeypatch.setattr("opdock.bodies_first._CHUNK_BYTES", 3 * row_bytes)
    blocks = np.random.default_rng(0).integers(1, 256, (10, 3, dtype.block_bytes), np.uint8)
    buffer = NumpyBuffer(16 + 10 * row_bytes)
    plain = View.dense(buffer, 16, dtype, (2, 5, 3 * dtype.block))
    target = View(buffer, 16, dtype, plain.shape, plain.strides, packing=packing(ops.matmul, plain))
    LAYOUT.pack(blocks.reshape(-1), target)

    parts = blocks[..., body], np.delete(blocks, body, -1)
    padding = np.zeros((10, row_bytes - 3 * dtype.block_bytes))
    expected = np.hstack([*(part.reshape(10, -1) for part in parts), padding])
    np.testing.assert_array_equal(buffer.read(16, target.packing.size), expected.reshape(-1))
    assert LAYOUT.byte_strides(target) == (5 * row_bytes, row_bytes, len(body))


def test_only_the_listed_types_are_packed_and_a_tied_embedding_once():
    weight = View.dense(None, 0, Q6_K, (4, 256))
    assert packing(ops.gather_rows, weight) == packing(ops.matmul, weight) is not None
    assert packing(ops.copy, weight) is None
    assert packing(ops.matmul, View.dense(None, 0, dtypes.q8_0, (4, 256))) is None


def test_a_table_of_several_segments_stays_plain():
    weight = View.dense(None, 0, Q6_K, (4, 256))
    assert LAYOUT.packing(Step(ops.gather_rows, ((weight,),), (), (), {}), weight)
    assert not LAYOUT.packing(Step(ops.gather_rows, ((weight, weight),), (), (), {}), weight)
