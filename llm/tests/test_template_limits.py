"""A template is an untrusted program: whatever it does, it is stopped, and the next one runs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from opdock import InputError
from opdock_llm.chat import sandbox
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.template import probe

from .serving.running import PATIENCE, eventually

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}"


def doubling(start, doubled):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for _ in range(31) %}}{{% set n.x = {doubled} %}}{{% endfor %}}"
    )


def assert_the_next_one_runs():
    assert sandbox.render("{{ x }}", {"x": "é\ud800\n"}) == "é\ud800\n"


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
        "{{ 9 ** (9 ** 9) > 0 }}",
        "{{ ([[0] * 999] * 99999) | sum(start=[]) | length }}",
    ],
    ids=["loops", "recursion", "constant folding", "one call to C"],
)
def test_time_is_bounded(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match="ran for more than"):
        sandbox.render(source, {})
    monkeypatch.undo()
    assert_the_next_one_runs()


@pytest.mark.parametrize(
    "source",
    [
        doubling("'a'", "n.x ~ n.x"),
        doubling("[0]", "n.x + n.x"),
        "{{ ('a' * 10**10) | length }}",
        "{{ '%2000000000d' | format(1) | length }}",
        "{{ 'a'.center(2 * 10**9) | length }}",
    ],
    ids=["text", "list", "repetition", "format", "method"],
)
def test_memory_is_bounded(source):
    with pytest.raises(InputError, match="MiB of memory"):
        sandbox.render(source, {})
    assert_the_next_one_runs()


def test_the_renders_from_which_a_dialect_is_learned_share_one_limit(monkeypatch):
    """Each takes a millisecond or so, and the worker is made to report that it took 4 s."""
    exchange = sandbox._exchange
    monkeypatch.setattr(sandbox, "_exchange", lambda *x: exchange(*x) | {"seconds": 4})
    with pytest.raises(InputError, match="ran for more than 10 s"):
        Dialect.of("{{ messages }} and more")
    for _ in range(4):
        assert_the_next_one_runs()


def test_the_parent_watches_memory_too(monkeypatch):
    """As it must where the system enforces no limit. An idle Python alone is over this one."""
    monkeypatch.setattr(sandbox, "_BASE_MEMORY", 4 << 20)
    with pytest.raises(InputError, match="4 MiB of memory"):
        sandbox.render(ENDLESS, {})


def test_a_short_chat_cannot_give_the_tokenizer_a_huge_prompt():
    with pytest.raises(InputError, match="wrote more than"):
        sandbox.render("{{ 'a' * 10**7 }}", {})


def test_the_limits_grow_with_the_chat():
    texts = ["word " * 100 + "🦉"] * 30_000
    source = "{% for text in texts %}{{ '>' + text }}{% endfor %}"
    assert sandbox.render(source, {"texts": texts}) == ">" + ">".join(texts)


def test_each_thread_gets_its_own_prompt():
    with ThreadPoolExecutor(2 * sandbox.MAX_WORKERS) as threads:
        prompts = threads.map(lambda n: sandbox.render("{{ n }}", {"n": n}), range(200))
        assert list(prompts) == list(map(str, range(200)))


def test_an_abandoned_probe_is_not_taken_for_the_templates_answer():
    def abandoned_probe():
        sandbox.abandoned.set(event := threading.Event())
        event.set()
        return probe(ENDLESS, [])

    with ThreadPoolExecutor(1) as thread, pytest.raises(InputError, match="nobody is waiting"):
        thread.submit(abandoned_probe).result()


SCRIPT = """
import os, signal, sys, threading, psutil
from opdock_llm.chat import sandbox

def count(start):
    for n in range(start, start + 50):
        assert sandbox.render("{{ n }}", {"n": n}) == str(n)

count(0)
if not (child := os.fork()):
    count(100)
    sys.exit()
count(200)
assert os.waitpid(child, 0)[1] == 0
count(300)

def interrupt(*_):
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    sandbox.render(sys.argv[1], {})
except KeyboardInterrupt:
    count(400)

print(*(worker.pid for worker in psutil.Process().children()), flush=True)
sandbox.MAX_SECONDS = 0.5
threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()
sandbox.render(sys.argv[1], {})
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_workers_survive_a_fork_and_an_interrupt_but_not_their_parent():
    command = [sys.executable, "-c", SCRIPT, ENDLESS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout, done.stderr
    (worker,) = map(int, done.stdout.split())

    def has_ended():
        try:
            return psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)
