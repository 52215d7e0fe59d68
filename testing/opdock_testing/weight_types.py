"""Checks that a device reads block weights as they are, and as the gguf package decodes them."""

import numpy as np

from opdock import DType, Graph, Scheduler, Weight, dtypes, ops
from opdock.backend import Array, Bytes, Device
from opdock.dtypes import f32, i32

BLOCK_TYPES = tuple(dtype for dtype in dtypes.ALL if dtype.block > 1)

_ROWS, _DEPTH = 128, 2048
"""So many random blocks have every entry of the largest grid, and scales of every kind."""


def converted_types(device: Device | str) -> set[DType]:
    """The types that some op which takes weights does not read natively."""
    converted = set()
    with Scheduler(device) as scheduler:
        for dtype in *dtypes.FLOATS, *BLOCK_TYPES:
            graph, data = Graph(), np.zeros(dtype.nbytes(2 * 256), np.uint8)
            weight = graph.tensor(Weight.from_bytes("weight", dtype, (2, 256), data))
            x, ids = graph.input("x", f32, (1, 1, 256)), graph.input("ids", i32, (1, 1))
            graph.output("copy", ops.copy(weight, f32))
            graph.output("rows", ops.gather_rows(weight, ids[0]))
            graph.output("matmul", ops.matmul(x[0], weight))
            graph.output("experts", ops.matmul_experts(weight.reshape(2, 1, 256), x, ids))
            if scheduler.schedule(graph).notes:
                converted.add(dtype)
    return converted


def check_values(device: Device | str, dtype: DType) -> None:
    """Any bytes decode exactly, with subnormal, infinite and NaN scales too."""
    rng, graph = np.random.default_rng(0), Graph()
    data = rng.integers(256, size=(_ROWS, dtype.nbytes(_DEPTH)), dtype=np.uint8)
    weight = graph.tensor(Weight.from_bytes("weight", dtype, (_ROWS, _DEPTH), data))
    graph.output("copy", ops.copy(weight, f32))
    graph.output("rows", ops.gather_rows(weight, graph.arange(_ROWS)))
    with Scheduler(device) as scheduler:
        results = scheduler.compile(graph).run({})
    with np.errstate(all="ignore"):
        expected = dtype.decode(data)
    # A GPU may flush subnormal results. With an infinite scale, it may give NaN for an infinity.
    finite, tiny = np.isfinite(expected), float(np.finfo(np.float32).tiny)
    for name, values in results.items():
        np.testing.assert_array_equal(np.isfinite(values), finite, name)
        np.testing.assert_allclose(values[finite], expected[finite], 0, 16 * tiny, err_msg=name)


def check_matmuls(device: Device | str, dtype: DType) -> None:
    """The kernels for one row and for many, with and without experts, multiply by those values."""
    rng, graph = np.random.default_rng(0), Graph()
    experts, columns, depth = 2, 36, 256 + max(dtype.block, 64)
    data = moderate_blocks(rng, dtype, experts * columns * depth // dtype.block)
    values = dtype.decode(data).reshape(experts, columns, depth).astype(np.float64)
    stack = graph.tensor(Weight.from_bytes("stack", dtype, values.shape, data.reshape(-1)))
    first = data.reshape(experts, -1)[0]
    matrix = graph.tensor(Weight.from_bytes("matrix", dtype, (columns, depth), first))

    inputs: dict[str, Array] = {}
    expected = {}
    for tokens in 1, 70:
        # Integers with 127 in every block are the same in int8, f16 and f32, as they are when
        # each block has a power of two of its own.
        x = rng.integers(-127, 128, (tokens, 1, depth)).astype(np.float32)
        x[..., ::32] = 127
        x *= 0.5 ** (np.arange(depth) // 32 % 3)
        ids = rng.integers(experts, size=(tokens, 1), dtype=np.int32)
        inputs |= {f"x {tokens}": x, f"ids {tokens}": ids}
        a = graph.input(f"x {tokens}", f32, x.shape)
        chosen = graph.input(f"ids {tokens}", i32, ids.shape)
        graph.output(f"matmul {tokens}", ops.matmul(a[:, 0], matrix))
        graph.output(f"experts {tokens}", ops.matmul_experts(stack, a, chosen)[:, 0])
        # A part of each row cannot be packed, so this reads the file's layout.
        graph.output(f"part {tokens}", ops.matmul(a[:, 0, :256], matrix[:, :256]))
        expected[f"part {tokens}"] = (x * values[0])[..., :256]
        expected[f"matmul {tokens}"] = x * values[0]
        expected[f"experts {tokens}"] = x * values[ids[:, 0]]
    with Scheduler(device) as scheduler:
        results = scheduler.compile(graph).run(inputs)
    for name, terms in expected.items():
        # A device may round each weight to f16.
        error, bound = abs(results[name] - terms.sum(-1)), 2**-10 * abs(terms).sum(-1)
        assert (error <= bound).all(), f"{name} is off by up to {(error / bound).max():.3g} bounds"


def moderate_blocks(rng: np.random.Generator, dtype: DType, count: int) -> Bytes:
    """Random blocks whose values are well within the range of f16."""
    data = rng.integers(256, size=(64 * count, dtype.block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(dtype.decode(data)).max(axis=-1)
    moderate: Bytes = data[(largest > 1) & (largest < 100)][:count]
    return moderate
