"""Compiling and running take work, counted in lines of Python, in proportion to the graph."""

import pytest
from benchmarks.compile_time import FORMS, SPLITS
from hypothesis import given
from hypothesis import strategies as st

from opdock import Graph, Pipeline, Scheduler, State, ops
from opdock.backend import Arena, Step, View, barriers
from opdock.dtypes import f32
from opdock_testing.counting import lines_run


@pytest.mark.usefixtures("needs_cpu")
@pytest.mark.parametrize(
    ("form", "devices", "split"),
    [
        ("chain", ["cpu+cramped"], "none"),
        ("fan_out", ["cpu"], "none"),
        ("outputs", ["cpu"], "none"),
        ("holes", ["cpu"], "none"),
        ("one_buffer", ["cpu"], "none"),
        ("fan_out", ["cpu", "cpu"], "pipeline"),
        ("fan_out", ["cpu", "cpu"], "tensor"),
    ],
)
def test_eight_times_the_matmuls_take_eight_times_the_work(form, devices, split):
    def work(count):
        graph = FORMS[form](count)
        with Scheduler(*devices, split=SPLITS[split](graph)) as scheduler:
            return lines_run(scheduler.compile, graph)

    assert work(320) < 8.3 * work(40)


def test_eight_times_the_copies_through_the_host_take_eight_times_the_work_to_run():
    def work(count):
        graph, states = Graph(), [State("state", f32, (1,)) for _ in range(2)]
        x = graph.input("x", f32, (1,))
        for at in range(count):
            x = x + graph.tensor(states[at % 2])
        graph.output("y", x)
        split = Pipeline([0, 1], [(state, [at]) for at, state in enumerate(states)])
        with Scheduler("reference+lazy", "reference+lazy", split=split) as scheduler:
            plan = scheduler.compile(graph)
            assert f"copies between devices: {count - 1}," in plan.explain()
            return lines_run(plan.run, {"x": [1]})

    assert work(320) < 8.3 * work(40)


def test_an_arena_passes_over_many_small_holes_quickly():
    def work(holes):
        arena = Arena(1 << 30)
        for start in [arena.take(1) for _ in range(2 * holes)][::2]:
            arena.give_back(start)
        return lines_run(lambda: arena.give_back(arena.take(2)))

    assert work(2000) < 5 * work(20)


@given(st.lists(st.integers(-8, 12), max_size=60))
def test_an_arena_takes_the_first_fit(actions):
    arena, held, memory = Arena(100), [], bytearray(100)
    for action in actions:
        if action > 0:
            start = memory.find(bytes(action))
            assert arena.take(action) == (None if start < 0 else start)
            if start >= 0:
                held.append((start, action))
                memory[start : start + action] = b"x" * action
        elif held:
            start, size = held.pop(action % len(held))
            arena.give_back(start)
            memory[start : start + size] = bytes(size)


views = st.builds(
    lambda buffer, start, size: View.dense(buffer, 4 * start, f32, [size]),
    *(st.sampled_from("ab"), st.integers(0, 20), st.integers(1, 4)),
)


@given(st.lists(st.tuples(views, views), max_size=12))
def test_a_step_waits_just_if_it_races_with_one_since_the_last_barrier(copies):
    steps, running = [Step(ops.copy, (), (x,), (y,), {}) for x, y in copies], []
    for (x, y), waits in zip(copies, barriers(steps), strict=True):
        assert waits == any(x.meets(b) or y.meets(a) or y.meets(b) for a, b in running)
        running = [(x, y)] if waits else [*running, (x, y)]
