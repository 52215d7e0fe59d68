import numpy as np
import pytest

from opdock import Weight, dtypes
from opdock_cpu import native

BLOCK_TYPES = (
    *("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "mxfp4"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
)


@pytest.fixture
def block_types():
    """The names of those that `cpu` must read as they are."""
    return BLOCK_TYPES


@pytest.fixture(params=BLOCK_TYPES)
def block_type(request):
    return dtypes.named(request.param)


@pytest.fixture(params=["f32", "f16", "bf16", *BLOCK_TYPES])
def weight_type(request):
    return dtypes.named(request.param)


@pytest.fixture
def random_weight():
    """Makes a weight of any type. Blocks are random bytes, as most types have no quantizer here."""
    rng = np.random.default_rng(0)

    def make(dtype, *shape):
        if dtype.block == 1:
            return Weight.from_array("w", rng.normal(size=shape), dtype)
        pool = rng.integers(256, size=(2048, dtype.block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = abs(dtype.decode(pool)).max(axis=1)
        blocks = rng.choice(pool[(largest > 0.1) & (largest < 30)], np.prod(shape) // dtype.block)
        return Weight.from_bytes("w", dtype, shape, blocks)

    return make


@pytest.fixture(params=["avx2", "portable"])
def isa(request, monkeypatch, needs_cpu):
    """Makes `cpu` use each of its builds in turn."""
    if request.param not in native.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(native.ISA_VARIABLE, request.param)
    return request.param
