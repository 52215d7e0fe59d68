"""A forked child can use a model on `cpu`, whatever the parent's threads were doing at the fork."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading

import pytest

from opdock import DeviceLostError, OpdockError, open_device
from opdock.simulated import Wrapper
from opdock_llm import Model
from opdock_testing.interrupts import PATIENCE, in_child, in_thread, lines_of, paused_at, points

pytestmark = [
    pytest.mark.usefixtures("needs_cpu"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]

PROMPT = list(range(70))


def reply(model, prompt=PROMPT):
    return list(model.engine.submit(prompt, max_tokens=4))


@pytest.fixture
def path(tiny_llama):
    return tiny_llama()


@pytest.fixture
def model(path):
    with Model.load(path, "cpu", threads=2) as model:
        yield model


def test_a_child_uses_and_closes_a_model_that_another_thread_had_in_mid_step(model):
    expected, step = reply(model), functools.partial(reply, model)

    def use_and_close():
        assert reply(model) == expected
        model.close()

    visits = {line: n for line, n in lines_of(step).items() if "opdock" in line[0]}
    for point in points(visits, always=["device.py"], sample=10):
        with paused_at(step, point) as other:
            assert in_child(use_and_close), point
        assert other.result(PATIENCE) == expected


def test_children_of_a_busy_parent_use_its_model_and_load_their_own(model, path):
    expected, over = reply(model), threading.Event()

    def keep_busy():
        while not over.is_set():
            assert reply(model) == expected
            model.logits(PROMPT)

    def use_both():
        with Model.load(path, "cpu", threads=2) as own:
            assert reply(own) == reply(model) == expected

    busy = in_thread(keep_busy)
    try:
        assert all(in_child(use_both) for _ in range(4))
    finally:
        over.set()
    busy.result(PATIENCE)


def test_a_child_reads_the_vocabulary_that_another_thread_was_reading(model, path):
    with Model.load(path, "cpu") as twin:
        expected = twin.tokenizer.encode("the")
    with Model.load(path, "cpu") as twin:
        line = min(x for x in lines_of(lambda: twin.tokenizer) if x[0].endswith("from_gguf.py"))

    def encode():
        assert model.tokenizer.encode("the") == expected

    with paused_at(encode, (line, 1)) as other:
        assert not other.done()
        assert in_child(encode)
    other.result(PATIENCE)


def test_a_child_keeps_the_cache_and_leaves_the_parents_requests_to_it(model):
    expected, heard = reply(model), []
    inherited = model.engine.submit(PROMPT, max_tokens=4, listener=heard.append)

    def use():
        request = model.engine.submit(PROMPT, max_tokens=4)
        assert (list(request), request.cached_tokens) == (expected, len(PROMPT) - 1)
        with pytest.raises(OpdockError, match="process that forked"):
            list(inherited)
        assert not heard

    assert in_child(use)
    assert list(inherited) == expected


def test_a_child_within_a_threaded_block_gets_a_thread_of_its_own(model):
    def listen():
        over = threading.Event()
        model.engine.submit(PROMPT, max_tokens=1, listener=lambda request: over.set())
        over.wait()

    with model.engine.threaded():
        assert in_child(listen)


def test_a_model_on_a_gpu_raises_at_once_in_a_child(path):
    class Gpu(Wrapper):
        @property
        def info(self):
            return dataclasses.replace(super().info, kind="gpu")

    def use_and_close():
        for use in reply, reply, lambda model: model.logits(PROMPT):
            with pytest.raises(DeviceLostError, match="spawn"):
                use(model)
        model.close()

    with Gpu(open_device("cpu")) as device, Model.load(path, device) as model:
        expected = reply(model)
        assert in_child(use_and_close)
        assert reply(model) == expected


def test_a_child_leaves_its_blocks_and_exits_while_the_parent_is_in_mid_step(path):
    code = """
import os, signal, sys, threading
from opdock_llm import Model

def sampler(logits):
    sampling.set()
    forked.wait()
    return 1

sampling, forked = threading.Event(), threading.Event()
with Model.load(sys.argv[1], "cpu", threads=2) as model, model.engine.threaded():
    request = model.engine.submit([1, 2], max_tokens=2, sampler=sampler)
    sampling.wait()
    unread = model.generate("a", raw=True, max_tokens=2)
    if not (child := os.fork()):
        signal.alarm(60)
        del unread
        model.engine.evict()
        sys.exit()
    forked.set()
    print(os.waitpid(child, 0)[1], list(request))
"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.stdout == "0 [1, 1]\n", done.stderr
