"""The runs that `fusions` finds, before memory is planned and after."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, open_device, ops
from opdock.backend import Dataflow, HeadChains, Projections, fusions
from opdock.dtypes import f16, f32, i32
from opdock.simulated import Wrapper

WIDTH, HEADS, SIZE = 16, 2, 8


class Fusing(Wrapper):
    def fuse(self, steps):
        found = list(fusions(steps))
        self.planned = [outline(fusion) for _, fusion in found]
        return [run for run, _ in found]

    def compile(self, steps):
        groups = sorted({step.group for step in steps} - {None})
        by_group = ([step for step in steps if step.group == group] for group in groups)
        self.compiled = [outline(fusion) for group in by_group for _, fusion in fusions(group)]
        return super().compile(steps)


class Noting(Wrapper):
    def compile(self, steps):
        self.steps = steps
        return super().compile(steps)


def outline(fusion):
    def names(steps):
        return " ".join(step.op.name for step in steps if step)

    if isinstance(fusion, HeadChains):
        return " | ".join(map(names, fusion.chains))
    assert isinstance(fusion, Projections)
    return " | ".join(map(names, [(fusion.residual, fusion.producer), *fusion.members]))


def found_in(graph):
    with Fusing(open_device("reference")) as device, Scheduler(device) as scheduler:
        scheduler.compile(graph)
        assert device.compiled == device.planned
        return device.planned


def weight(graph, *shape):
    return graph.tensor(Weight.from_array("w", np.ones(shape, np.float32)))


def linear(x, bias=False):
    y = ops.matmul(x, weight(x.graph, WIDTH, WIDTH))
    return y + weight(x.graph, WIDTH) if bias else y


def norm(x):
    return ops.rms_norm(x, weight(x.graph, x.shape[-1]), eps=1e-6)


def layer(tokens, *, bias=False, head_norm=False):
    graph = Graph()
    x = graph.input("x", f32, (tokens, WIDTH))
    angles, ids = graph.input("angles", f32, (tokens, 4)), graph.input("ids", i32, (tokens, 4))
    keys, values = (graph.tensor(State(name, f16, (16, HEADS, SIZE))) for name in "kv")
    normed = norm(x)
    q, k, v = (linear(normed, bias).reshape(tokens, HEADS, SIZE) for _ in "qkv")
    q, k = (ops.rope(norm(y) if head_norm else y, angles, angles, pairs="halves") for y in (q, k))
    ops.scatter_rows(keys, ids[:, 0], k)
    ops.scatter_rows(values, ids[:, 0], v)
    mixed = ops.attention(keys, values, q, ids, ids[:, 1:], page_size=16, scale=1.0)
    x = x + linear(mixed.reshape(tokens, WIDTH))
    normed = norm(x)
    graph.output("y", x + linear(ops.glu("silu", linear(normed), linear(normed))))
    return graph


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_llama_layer_is_five_runs(tokens):
    assert found_in(layer(tokens)) == [
        "rms_norm | matmul | matmul | matmul",
        "rope | rope scatter_rows | scatter_rows",
        "attention | matmul",
        "binary rms_norm | matmul | matmul",
        "glu | matmul",
    ]


@pytest.mark.parametrize("tokens", [1, 3])
def test_biases_and_norms_of_heads_join_their_runs(tokens):
    assert found_in(layer(tokens, bias=True, head_norm=True))[:2] == [
        "rms_norm | matmul binary | matmul binary | matmul binary",
        "rms_norm rope | rms_norm rope scatter_rows | scatter_rows",
    ]


def test_the_device_within_a_wrapper_gets_none_of_its_groups():
    with Fusing(Noting(open_device("reference"))) as device, Scheduler(device) as scheduler:
        scheduler.compile(layer(1))
        assert isinstance(device.inner.steps, Dataflow)
        assert {step.group for step in device.inner.steps} == {None}


def test_a_run_ends_before_a_step_that_depends_on_it_in_another_way():
    graph = Graph()
    x = norm(graph.input("x", f32, (WIDTH, WIDTH)))
    first = linear(x)
    graph.output("y", ops.matmul(x, first))
    graph.output("z", ops.matmul(y := norm(first), y))
    assert found_in(graph) == ["rms_norm | matmul"]


def test_a_result_that_is_read_in_part_or_transposed_is_not_passed_on():
    graph = Graph()
    x = graph.input("x", f32, (WIDTH, WIDTH))
    graph.output("y", linear(norm(x)[1:]))
    graph.output("z", linear(norm(x).mT))
    assert found_in(graph) == []


def test_two_stores_to_one_table_keep_their_order():
    graph = Graph()
    table, ids = graph.tensor(State("k", f16, (4, HEADS, SIZE))), graph.input("ids", i32, (1,))
    for name in "ab":
        ops.scatter_rows(table, ids, graph.input(name, f32, (1, HEADS, SIZE)))
    assert found_in(graph) == []
