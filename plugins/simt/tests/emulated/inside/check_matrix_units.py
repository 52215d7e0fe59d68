"""The tiled matmul on the target's matrix units, its tuning, and its step-down."""

from dataclasses import replace

import numpy as np
import pytest

from opdock import Graph, Scheduler, Weight, dtypes, ops
from opdock.backend import Precision
from opdock.dtypes import f32, i32
from opdock_simt.on_cupy import matrix_units, tuning
from opdock_simt.planning import tiles
from opdock_simt.runtime import TRIAL_BYTES, StepDownWarning
from opdock_simt.source import readable_types

RNG = np.random.default_rng(0)
Q4_K = dtypes.named("q4_k")


def weight(*shape, dtype):
    if dtype.block == 1:
        return Weight.from_array("w", RNG.normal(size=shape), dtype)
    # Any bytes are a block, and with these two bits of each clear its scales are small and finite.
    data = RNG.integers(256, size=(*shape[:-1], dtype.nbytes(shape[-1])), dtype=np.uint8)
    data = data & 0b10111101 | 0b00100000
    return Weight.from_bytes("w", dtype, shape, data)


def run(device, x, w, ids=None):
    """The result and the kernels that gave it, once that is found within the op's bound."""
    graph, x, kernels = Graph(), x.astype(np.float32), []
    a, b = graph.input("x", f32, x.shape), graph.tensor(w)
    operands = [x.astype(float), w.dtype.decode(w.read()).astype(float)]
    if ids is None:
        op, y = ops.matmul, ops.matmul(a, b)
    else:
        op, y = ops.matmul_experts, ops.matmul_experts(b, a, graph.constant(ids, i32))
        operands = [*operands[::-1], ids]
    graph.output("y", y)
    with pytest.MonkeyPatch.context() as patch, Scheduler(device) as scheduler:
        bind = device.runtime.bind
        patch.setattr(device.runtime, "bind", lambda work: kernels.extend(work) or bind(work))
        result = scheduler.compile(graph).run({"x": x})["y"]
    if w.dtype.block > 1:
        precision = Precision("int8", 32)
    else:
        precision = Precision("f16" if device.runtime.limits.matrix_unit else "f32")
    assert (abs(result - op.reference(*operands)) <= op.bound(precision, *operands)).all()
    return result, {launch.kernel for launch in kernels}


def depth_of(dtype):
    """Several slices, of which the last is part-filled if the type's blocks allow it."""
    return {1: 168, 32: 288, 64: 320, 256: 512}[dtype.block]


def with_processors(device, processors):
    device.runtime.limits = replace(device.runtime.limits, processors=processors)
    return device


@pytest.mark.parametrize("dtype", readable_types()[2:], ids=str)
def test_a_type_on_the_units(gpu, dtype):
    x, w = RNG.normal(size=(19, depth_of(dtype))), weight(70, depth_of(dtype), dtype=dtype)
    assert tiles.ON_UNITS[1].kernel(dtype) in run(gpu(), x, w)[1]


@pytest.mark.parametrize("dtype", ["q4_k", "q5_1", "q2_k", "bf16"])
def test_every_tile_gives_the_same_bits(gpu, monkeypatch, dtype):
    dtype, device, results = dtypes.named(dtype), with_processors(gpu(), 64), []
    depth = depth_of(dtype) + 1024
    x, w = RNG.normal(size=(131, depth)), weight(134, depth, dtype=dtype)
    for tile in tiles.ON_UNITS:
        monkeypatch.setattr(tiles, "_tuned", lambda *_, tile=tile: tile)
        result, kernels = run(device, x, w)
        assert {tile.kernel(dtype), tiles.ADD_SPLITS} <= kernels
        results.append(result.tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("tokens", [12, 150])
def test_experts(gpu, tokens):
    ids = RNG.choice([-1, 0, 2, 2, 2, 3], (tokens, 2))
    x, w = RNG.normal(size=(tokens, 1, 256)), weight(3, 70, 256, dtype=Q4_K)
    assert any(kernel.matrix_units for kernel in run(gpu(), x, w, ids)[1])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_operands_past_the_range_of_f16_do_not_overflow(gpu, dtype):
    x, values = RNG.normal(size=(19, 600)), RNG.normal(size=(70, 600))
    x[3, 7], x[18, 598:], values[69, 7] = 1e5, (-1e8, 1e8), 0
    values[5, 9] = 3e6 if dtype == "bf16" else 6e4
    w = Weight.from_array("w", values, dtypes.named(dtype))
    assert any(kernel.matrix_units for kernel in run(gpu(), x, w)[1])


@pytest.mark.parametrize(("dtype", "depth"), [(f32, 64), (dtypes.f16, 67)], ids=str)
def test_f32_weights_and_unaligned_rows_take_the_plain_tile(gpu, dtype, depth):
    x, w = RNG.normal(size=(70, depth)), weight(70, depth, dtype=dtype)
    assert run(gpu(), x, w)[1] == {tiles.PLAIN.kernel(dtype)}


@pytest.mark.parametrize("dtype", [Q4_K, dtypes.f16], ids=str)
def test_wrong_units_step_down(gpu, monkeypatch, dtype):
    monkeypatch.setenv("STANDIN_FAULTS", "matrix-wrong")
    x, w = RNG.normal(size=(70, 256)), weight(70, 256, dtype=dtype)
    with pytest.warns(StepDownWarning, match="the matrix unit of .* results differ"):
        _, kernels = run(device := gpu(), x, w)
    assert tiles.PLAIN.kernel(dtype) in kernels
    assert device.runtime.self_check()["matrix units"].startswith("stepped down")


def test_units_that_do_not_compile_step_down(gpu, monkeypatch):
    refused = replace(matrix_units.PROBE, defines=(("Sums", "refused!"),))
    monkeypatch.setattr(matrix_units, "PROBE", refused)
    with pytest.warns(StepDownWarning, match="cannot compile"):
        assert gpu().runtime.limits.matrix_unit is None


def test_a_tile_is_tuned_once_within_its_memory(gpu, monkeypatch, tmp_path):
    sizes, timings, holding = [], tuning.TimedCalls.timings, tuning.holding
    seconds = iter([2.0, 1.0] * 6)  # The second candidate wins.

    def posed(timed):
        return [timings(timed)[-1]._replace(start=0.0, stop=next(seconds))]

    monkeypatch.setenv("OPDOCK_HOME", str(tmp_path))
    monkeypatch.setattr(tiles, "_WORTH_TUNING", 0)
    monkeypatch.setattr(tuning.TimedCalls, "timings", posed)
    monkeypatch.setattr(tuning, "holding", lambda *x: sizes.append(x[0].nbytes) or holding(*x))
    x, w = RNG.normal(size=(19, 512)), weight(70, 512, dtype=Q4_K)
    for device in gpu(), gpu():
        assert tiles.ON_UNITS[0].kernel(Q4_K) in run(device, x, w)[1]
    (size,) = sizes
    assert size <= TRIAL_BYTES


def test_a_gpu_with_no_room_for_a_trial_takes_the_usual_tile(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("OPDOCK_HOME", str(tmp_path))
    monkeypatch.setattr(tiles, "_WORTH_TUNING", 0)
    monkeypatch.setattr(tuning, "holding", lambda _, memory, __: memory.allocate(1 << 50, "state"))
    x, w = RNG.normal(size=(19, 512)), weight(70, 512, dtype=Q4_K)
    assert tiles.ON_UNITS[1].kernel(Q4_K) in run(gpu(), x, w)[1]
    assert not list(tmp_path.glob("tuning/*"))
