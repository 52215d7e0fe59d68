import os
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from opdock.backend import Arena, DiskCache, host_memory


@given(st.lists(st.integers(-8, 30)), st.sampled_from([1, 4, 12]))
def test_an_arenas_ranges_never_overlap_and_join_up_again(actions, alignment):
    arena, held = Arena(100, alignment=alignment), []
    for action in actions:
        if action <= 0 and held:
            arena.give_back(held.pop(action % len(held)).start)
        elif action > 0 and (start := arena.take(action)) is not None:
            assert start % alignment == 0
            held.append(range(start, start + action))
        taken = [byte for each in held for byte in each]
        assert len({*taken} & {*range(100)}) == len(taken)
        assert 0 <= arena.used - len(taken) <= len(held) * (alignment - 1)
    for each in held:
        arena.give_back(each.start)
    assert arena.take(100) == 0


def test_a_disk_cache_loses_what_is_damaged_or_cannot_be_written(monkeypatch):
    DiskCache("demo").store("../a key", b"code")
    cache = DiskCache("demo")
    assert (cache.load("../a key"), cache.load("another")) == (b"code", None)
    (path,) = Path(os.environ["OPDOCK_HOME"], "demo").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.load("../a key") is None
    monkeypatch.setenv("OPDOCK_HOME", str(path))  # No folder can be made in a file.
    cache.store("key", b"code")
    assert cache.load("key") is None


def test_a_containers_limit_bounds_the_hosts_memory(monkeypatch, tmp_path):
    files = {"max": "1000", "current": "700", "stat": "anon 500\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr("opdock.host._CGROUPS", tmp_path)
    assert host_memory() == (1000, 500)
