"""Which model gives way, and when. The processes are stand-ins, which end when a test says."""

import asyncio
import contextlib
import functools
import random
from dataclasses import replace

import httpcore2
import pytest

from opdock_llm.server.errors import ApiError
from opdock_llm.server.router import Catalog, Entry, pool


class Process:
    cause = "it was broken"

    def __init__(self):
        self.exited, self.loaded = asyncio.Future(), asyncio.Future()
        self.stopping = False

    async def ready(self):
        await asyncio.wait([self.loaded, self.exited], return_when=asyncio.FIRST_COMPLETED)
        return not self.exited.done()

    def stop(self):
        self.stopping = True

    @contextlib.asynccontextmanager
    async def request(self, *_):
        yield httpcore2.Response(200, content=b'{"data": [{}]}')


class Scene:
    def __init__(self, most):
        entries = (Entry(name=x, arguments=(), environment={}, source="preset") for x in "abcd")
        self.pool = pool.Pool(Catalog(entries), most, self._start)
        self.processes, self.starts, self.peak = [], "", 0

    def _start(self, entry):
        self.processes = [*(x for x in self.processes if not x.exited.done()), Process()]
        self.starts, self.peak = self.starts + entry.name, max(self.peak, len(self.processes))
        return self.processes[-1]

    def ask(self, name, may_load=True, is_use=True):
        """A request, which has `served` once it runs, and ends when it is cancelled."""

        async def hold():
            async with self.pool.lease(name, may_load=may_load, is_use=is_use) as instance:
                task.served = instance
                await asyncio.Future()

        task = asyncio.create_task(hold())
        task.served = None
        return task

    async def settle(self, *, load=True, stop=True, steps=20):
        for _ in range(steps):
            await asyncio.sleep(0)
            for process in self.processes:
                if load and not process.loaded.done():
                    process.loaded.set_result(None)
                if stop and process.stopping and not process.exited.done():
                    process.exited.set_result(0)
        return "".join(sorted(self.pool.instances))

    async def use(self, names, **options):
        for name in names:
            request = self.ask(name, **options)
            await self.settle()
            assert request.served
            request.cancel()
        return await self.settle()


def in_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@in_loop
async def test_the_least_recently_used_gives_way_and_a_look_is_no_use():
    scene = Scene(2)
    await scene.use("aba")
    await scene.use("b", is_use=False)
    assert await scene.use("c") == "ac"
    assert await Scene(0).use("abcd") == "abcd"


@in_loop
async def test_an_idle_model_goes_before_a_busy_one_and_its_place_is_held_until_it_has_ended():
    scene = Scene(2)
    busy = scene.ask("a")
    await scene.use("b")
    waiting = scene.ask("c")
    assert await scene.settle(stop=False) == "ab"
    assert await scene.settle() == "ac"
    assert waiting.served
    assert not busy.served.child.stopping


@in_loop
async def test_a_busy_model_finishes_first_but_its_later_requests_starve_nobody():
    scene = Scene(1)
    first = scene.ask("a")
    await scene.settle()
    other, later, look, same = (
        scene.ask("b"),
        scene.ask("a"),
        scene.ask("a", is_use=False),
        scene.ask("b"),
    )
    await scene.settle()
    assert [bool(x.served) for x in (other, later, look)] == [False, False, True]
    first.cancel(), look.cancel()
    assert await scene.settle() == "b"
    assert [bool(x.served) for x in (other, later, same)] == [True, False, True]
    other.cancel(), same.cancel()
    await scene.settle()
    assert (bool(later.served), scene.starts) == (True, "aba")


@in_loop
async def test_an_idle_model_sleeps_and_only_a_use_wakes_it_without_autoload():
    scene = Scene(2)
    entries = (replace(x, idle_seconds=1e-9) for x in scene.pool.catalog.entries)
    scene.pool.replace_catalog(Catalog(entries))
    busy = scene.ask("a")
    assert await scene.settle() == "a"
    busy.cancel()
    assert (await scene.settle(), scene.pool.sleeping) == ("", {"a"})
    look = scene.ask("a", may_load=False, is_use=False)
    await scene.settle()
    assert look.exception().code == "model_not_loaded"
    use = scene.ask("a", may_load=False)
    assert (await scene.settle(), scene.pool.sleeping, bool(use.served)) == ("a", set(), True)


@in_loop
async def test_a_request_that_leaves_the_queue_gives_up_its_claim():
    scene = Scene(1)
    scene.ask("a")
    await scene.settle()
    other, later = scene.ask("b"), scene.ask("a")
    await scene.settle()
    other.cancel()
    await scene.settle()
    assert (bool(later.served), scene.starts) == (True, "a")


@in_loop
async def test_a_failed_load_fails_its_own_requests_and_models_load_one_at_a_time():
    scene = Scene(2)
    broken, sound = scene.ask("a"), scene.ask("b")
    assert await scene.settle(load=False) == "a"
    scene.processes[0].exited.set_result(2)
    assert await scene.settle() == "b"
    assert "failed to load: it was broken" in str(broken.exception())
    assert (bool(sound.served), scene.pool.exit_codes) == (True, {"a": 2})
    assert (await scene.use("a"), scene.pool.exit_codes) == ("ab", {})


@in_loop
async def test_a_load_that_hangs_holds_up_no_other_for_long(monkeypatch):
    monkeypatch.setattr(pool, "HEAD_START_SECONDS", 0)
    scene = Scene(2)
    scene.ask("a"), scene.ask("b")
    assert await scene.settle(load=False) == "ab"


@in_loop
async def test_a_new_list_unloads_only_what_changed_and_only_when_it_is_idle():
    scene = Scene(3)
    busy = scene.ask("a")
    await scene.use("bc")
    a, b, *_ = scene.pool.catalog.entries
    scene.pool.replace_catalog(Catalog([replace(a, arguments=["-c", "1"]), replace(b)]))
    later = scene.ask("a")
    assert (await scene.settle(), later.served) == ("ab", None)
    busy.cancel()
    await scene.settle()
    assert later.served.entry.arguments == ["-c", "1"]


@in_loop
async def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(pool, "MAX_WAITING", 2)
    scene = Scene(1)
    *waiting, refused = (scene.ask("a") for _ in range(3))
    await scene.settle()
    assert all(x.served for x in waiting)
    assert refused.exception().status == 429


@pytest.mark.parametrize("most", [1, 2, 3])
@in_loop
async def test_in_any_order_of_events_the_limit_holds_and_every_request_is_answered(most):
    scene, rng, requests = Scene(most), random.Random(most), []
    for _ in range(1500):
        running = list(scene.pool.instances.values())
        if (draw := rng.random()) < 0.4:
            requests.append(scene.ask(rng.choice("aabcd"), rng.random() < 0.9, rng.random() < 0.8))
        elif draw < 0.9 and requests:
            requests.pop(rng.randrange(len(requests))).cancel()
        elif draw < 0.95 and running:
            scene.pool.unload(rng.choice(running))
        elif running and not (exited := rng.choice(running).child.exited).done():
            exited.set_result(-9)
        await scene.settle(load=rng.random() < 0.5, stop=rng.random() < 0.5, steps=rng.randrange(4))
        assert not any(x.served.child.stopping for x in requests if x.served)
    requests += map(scene.ask, "abcdabcd")
    for _ in requests:
        await scene.settle()
        for request in requests:
            if request.served:
                request.cancel()
    assert all(x.served or isinstance(x.exception(), ApiError) for x in requests)
    assert scene.peak == most
