import pytest

from opdock import dtypes
from opdock_testing.weight_types import BLOCK_TYPES, check_matmuls, check_values, converted_types


def test_it_reads_every_weight_type_that_cpu_reads(open_vulkan):
    assert converted_types(open_vulkan()) <= converted_types("cpu")


def test_the_grids_reach_a_device_without_mapped_memory(open_vulkan):
    check_values(open_vulkan(without="mapping"), dtypes.named("iq1_m"))  # Its grid is the last.


@pytest.mark.slow
@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=str)
def test_every_kernel_reads_the_type(open_vulkan, dtype):
    check_values(open_vulkan(), dtype)
    check_matmuls(open_vulkan(), dtype)
