from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from opdock_testing.counting import lines_run
from opdock_vulkan.ordering import submissions, waves


class Item(NamedTuple):
    number: int
    reads: list
    writes: list


spans = st.lists(
    st.builds(
        lambda memory, start, size: (memory, start, start + size),
        *(st.sampled_from("ab"), st.integers(0, 12), st.integers(1, 4)),
    ),
    max_size=2,
)


def race(a, b):
    def meet(xs, ys):
        return any(x[0] == y[0] and x[1] < y[2] and y[1] < x[2] for x in xs for y in ys)

    return meet(a.writes, b.reads + b.writes) or meet(a.reads, b.writes)


@given(st.lists(st.tuples(spans, spans), max_size=12))
def test_each_item_runs_right_after_the_last_that_it_races_with(accesses):
    items = [Item(number, *each) for number, each in enumerate(accesses)]
    wave = {item.number: at for at, members in enumerate(waves(items)) for item in members}
    for item in items:
        rivals = (wave[other.number] for other in items[: item.number] if race(other, item))
        assert wave[item.number] == 1 + max(rivals, default=-1)


def test_ordering_does_not_visit_each_part_of_a_range_for_each_reader():
    def work(count):
        writers = [Item(at, [], [("a", at, at + 1)]) for at in range(count)]
        return lines_run(waves, writers + [Item(0, [("a", 0, count)], [])] * count)

    assert work(800) < 12 * work(100)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 30)), max_size=6),
    st.integers(1, 200),
    st.integers(1, 50),
)
def test_submissions_cover_all_in_order_within_their_limits(dispatches, most_work, most_groups):
    cuts = list(submissions(dispatches, most_work, most_groups))
    covered = [(index, group) for parts in cuts for index, groups in parts for group in groups]
    assert covered == [(at, x) for at, (count, _) in enumerate(dispatches) for x in range(count)]
    for parts in cuts:
        work = sum(len(groups) * dispatches[index][1] for index, groups in parts)
        assert work <= most_work or [len(groups) for _, groups in parts] == [1]
        assert all(0 < len(groups) <= most_groups for _, groups in parts)
    if dispatches and sum(n * w for n, w in dispatches) <= most_work and most_groups >= 40:
        assert len(cuts) == 1
