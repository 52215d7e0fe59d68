"""The references define the ops, so they are checked against answers worked out by other means."""

import math

import numpy as np
import pytest

from opdock import ops

INF = math.inf


def evaluate(op, *operands, **attrs):
    return op.evaluate([np.array(x) for x in operands], attrs)[0]


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "expected"),
    [
        (ops.gather_rows, ([[1.0], [2.0]], [1, -1, 2, 0]), {}, [[2], [0], [0], [1]]),
        (ops.scatter_rows, ([[1.0], [2.0]], [-1, 0], [[7.0], [8.0]]), {}, [[8], [2]]),
        (ops.unary, ([1.0, -200.0],), {"kind": "gelu"}, [0.8411919906, 0]),
        (ops.unary, ([-0.5, 2.0],), {"kind": "erf"}, [-0.5204998778, 0.9953222650]),
        (ops.unary, ([1.0],), {"kind": "silu"}, [0.7310585786]),
        (ops.unary, ([0.0, 800.0],), {"kind": "softplus"}, [math.log(2), 800]),
        (ops.binary, ([2**31 - 1], [1]), {"kind": "add"}, [-(2**31)]),
        (ops.reduce, (np.zeros((1, 0)),), {"kind": "max"}, [[-INF]]),
        (ops.matmul, ([[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]), {}, [[11, 17]]),
        (ops.softmax, ([[0, math.log(3), -INF], [-INF] * 3],), {}, [[0.25, 0.75, 0], [0] * 3]),
        (ops.layer_norm, ([1.0, 5.0], [1.0, 2.0], [0.0, 7.0]), {"eps": 12.0}, [-0.5, 8]),
        (
            ops.matmul_experts,
            ([[[1.0, 2.0]], [[3.0, 4.0]]], [[[1.0, 10.0]]], [[1, 1, 2, 0]]),
            {},
            [[[43], [43], [0], [21]]],
        ),
        (ops.rms_norm, ([3.0, 4.0], [1.0, 2.0]), {"eps": 3.5}, [0.75, 2]),
        (
            ops.rope,
            ([[[1.0, 2, 3, 4, 5]]], [[0.0, 1]], [[1.0, 0]]),
            {"pairs": "halves"},
            [[[-3, 2, 1, 4, 5]]],
        ),
        (
            ops.rope,
            ([[[1.0, 2, 3, 4, 5]]], [[0.0, 1]], [[1.0, 0]]),
            {"pairs": "adjacent"},
            [[[-2, 1, 3, 4, 5]]],
        ),
    ],
)
def test_worked_examples(op, operands, attrs, expected):
    np.testing.assert_allclose(evaluate(op, *operands, **attrs), expected, atol=1e-9)


def test_top_k_breaks_ties_low_and_ranks_nan_last():
    values, indices = ops.top_k.evaluate([np.array([np.nan, 1, 3, 1, 3])], {"k": 5})
    assert values.tolist() == [3, 3, 1, 1, -INF]
    assert indices.tolist() == [2, 4, 1, 3, 0]


def test_attention_equals_dense_attention_over_the_span():
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(4, 8)), rng.normal(size=(6, 2, 8)), rng.normal(size=(6, 2, 3))
    cells = [4, 5, 0, 1, 6, 7]
    keys, values = np.full((8, 2, 8), np.nan), np.full((8, 2, 3), np.nan)
    keys[cells], values[cells] = k, v
    spans, attrs = [[0, 1, 5], [0, 3, 3]], {"page_size": 2, "scale": 0.5, "softcap": 2.0}
    out = evaluate(ops.attention, keys, values, [q, q], [[2, 0, 3]], spans, **attrs)
    for head in range(4):
        powers = np.exp(2 * np.tanh(k[1:5, head // 2] @ q[head] * 0.5 / 2))
        np.testing.assert_allclose(out[0, head], powers @ v[1:5, head // 2] / powers.sum())
    assert not out[1].any()


def test_a_convolution_equals_numpys_and_resumes_from_a_snapshot():
    rng = np.random.default_rng(0)
    x, weight, states = rng.normal(size=(6, 1)), rng.normal(size=(1, 3)), np.full((2, 2, 1), np.nan)
    slots = np.array([[9, -1], [-1, -1], [-1, 1], [-1, -1], [-1, -1], [-1, 0]])
    states, out = ops.causal_conv1d.evaluate([states, x, weight, slots], {})
    np.testing.assert_allclose(out[:, 0], np.convolve(x[:, 0], weight[0, ::-1])[:6])
    np.testing.assert_array_equal(states, [x[4:], x[1:3]])
    slots = np.array([[1, -1], [-1, -1], [-1, -1]])
    np.testing.assert_array_equal(
        ops.causal_conv1d.evaluate([states, x[3:], weight, slots], {})[1], out[3:]
    )


@pytest.mark.parametrize(
    ("heads", "key_heads"), [("grouped", [0, 0, 1, 1]), ("interleaved", [0, 1, 0, 1])]
)
def test_the_delta_rule_equals_its_householder_form(heads, key_heads):
    rng = np.random.default_rng(0)
    (q, k), v = rng.normal(size=(2, 3, 2, 5)), rng.normal(size=(3, 4, 6))
    decay, beta, before = -rng.random((3, 4)), rng.random((3, 4)), rng.normal(size=(1, 20, 6))
    slots = np.array([[0, -1], [-1, -1], [-1, 0]])
    after, out = ops.gated_delta.evaluate([before, q, k, v, decay, beta, slots], {"heads": heads})
    for h, g in enumerate(key_heads):
        state = before.reshape(4, 5, 6)[h]
        for t in range(3):
            forget = np.eye(5) - beta[t, h] * np.outer(k[t, g], k[t, g])
            state = math.exp(decay[t, h]) * forget @ state + beta[t, h] * np.outer(k[t, g], v[t, h])
            np.testing.assert_allclose(out[t, h], q[t, g] @ state)
        np.testing.assert_allclose(after.reshape(4, 5, 6)[h], state)
