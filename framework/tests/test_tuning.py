from dataclasses import replace

import pytest

from opdock import DeviceLostError, OutOfMemoryError
from opdock.backend import DeviceInfo, Tuner

SIZES = dict.fromkeys(("total_memory", "free_memory", "max_buffer", "alignment"), 1 << 20)
CARD = DeviceInfo(name="demo:0", description="Card", kind="gpu", shares_host_memory=False, **SIZES)


def tune(times, info=CARD, source=b"code", shape="512 rows", tuner=None):
    """The choice, and the runs that it took. A candidate's last time repeats."""
    runs = []

    def measure(name):
        runs.append(name)
        time = times[name][min(runs.count(name), len(times[name])) - 1]
        if isinstance(time, Exception):
            raise time
        return time

    return (tuner or Tuner(info, source)).choose(shape, list(times), measure), "".join(runs)


def test_neither_the_warm_up_nor_a_disturbed_run_decides():
    assert tune({"a": [0.001, 0.004], "b": [9, 0.003, 0.02]}) == ("b", "ab" * 6)


def test_slow_candidates_get_one_round():
    assert tune({"a": [2], "b": [1], "c": [3]}) == ("b", "abc" * 2)


def test_a_near_tie_goes_to_the_earlier_and_a_lone_candidate_is_not_run():
    assert tune({"a": [2], "b": [1.02], "c": [1]})[0] == "b"
    assert tune({"a": [1]}) == ("a", "")


@pytest.mark.parametrize(
    "change",
    [
        *({"info": replace(CARD, **{x: "other"})} for x in ("description", "driver", "features")),
        {"source": b"new code"},
        {"shape": "64 rows"},
    ],
)
def test_a_choice_is_kept_until_what_it_depends_on_changes(change):
    assert tune({"a": [2], "b": [1]})[0] == "b"
    later = {"a": [1], "b": [2]}
    assert tune(later, replace(CARD, name="demo:1", free_memory=0)) == ("b", "")
    assert tune(later, **change)[0] == "a"
    assert tune(later | {"c": [3]})[0] == "a"


def test_without_memory_the_first_serves_and_nothing_is_stored():
    tuner, times = Tuner(CARD, b"code"), {"a": [2], "b": [1]}
    assert tune(times | {"b": [OutOfMemoryError("full")]}, tuner=tuner) == ("a", "ab")
    assert tune(times, tuner=tuner) == ("a", "")
    assert tune(times)[0] == "b"
    with pytest.raises(DeviceLostError):
        tune({"a": [DeviceLostError("gone")], "c": [1]})


def test_no_candidates_is_an_error_that_says_so():
    with pytest.raises(ValueError, match="no candidate to choose for '512 rows'"):
        tune({})
