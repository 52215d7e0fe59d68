import pytest

from opdock_testing.weight_types import BLOCK_TYPES, check_matmuls, check_values


@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=str)
def test_every_kernel_reads_the_type(gpu, dtype):
    check_values(gpu(), dtype)
    check_matmuls(gpu(), dtype)
