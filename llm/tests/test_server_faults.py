"""Clients that leave, stall or crowd in, and devices that fail, cost only their own requests."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opdock import DeviceError, DeviceLostError, open_device
from opdock.simulated import Wrapper
from opdock_llm.chat import ChatTemplate, sandbox
from opdock_llm.server import exchange, gate
from opdock_llm.server.service import MAX_QUEUE

from .serving.models import random_model
from .serving.running import HELLO, PATIENCE, Peer, answer_of, eventually, in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")

ENDLESS = {"prompt": "a", "temperature": 0, "ignore_eos": True}
EXACT = {"logprobs": 1, "ignore_eos": True}
"""Logprobs show any change in the logits, which greedy text would hide."""
_INVALID = "invalid_request_error"
_KINDS = f"{_INVALID} {_INVALID} not_found_error rate_limit_error server_error"
FORMS = {
    "/v1/responses": ({"input": "a"}, {"param", "code"}, _KINDS),
    "/v1/messages": (
        {"messages": HELLO},
        set(),
        f"{_INVALID} request_too_large not_found_error rate_limit_error api_error",
    ),
    "/completion": ({"prompt": "a"}, {"code"}, _KINDS),
}
"""A body for each API, the keys that only its errors have, and their types."""


class Puppet(Wrapper):
    """Runs only while it is `open`, and raises `fault` if it has one."""

    def __init__(self):
        super().__init__(open_device("cpu", threads=1))
        self.open, self.fault, self.permits = threading.Event(), None, threading.Semaphore(0)
        self.open.set()

    @property
    def info(self):
        if self.fault is DeviceLostError:
            raise DeviceLostError("its worker is gone")
        return super().info

    def launch(self, program, steps):
        while not (self.open.is_set() or self.permits.acquire(timeout=0.01)):
            pass
        if self.fault:
            raise self.fault()
        return program.run()


@pytest.fixture(scope="module")
def paths(write_gguf, byte_level_metadata):
    families = "llama", "gemma3", "qwen35"
    return {name: random_model(write_gguf, byte_level_metadata, name) for name in families}


@pytest.fixture
def server(paths):
    """It runs one request at a time."""
    with Puppet() as device, in_thread(paths["llama"], device, parallel=1, chunk=64) as peer:
        peer.device, peer.engine = device, peer.model.engine
        yield peer
        device.open.set()


def noise(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_in_any_phase_and_alone(server, stream):
    def leave(connection, count):
        connection.close()
        eventually(lambda: server.metrics()["cancelled"] == count)

    expected = server.complete(**ENDLESS, max_tokens=30)["choices"]
    server.device.open.clear()
    prefilling = server.send("/v1/completions", {"prompt": noise(1000), "stream": stream})
    eventually(lambda: server.engine.running)
    staying = server.send("/v1/completions", ENDLESS | {"max_tokens": 30})
    queued = server.send("/v1/completions", ENDLESS | {"stream": stream})
    eventually(lambda: len(server.engine._lock._callbacks) == 2)
    leave(queued, 1)
    leave(prefilling, 2)
    server.device.open.set()
    assert answer_of(staying)[1]["choices"] == expected
    assert cached(server.complete(noise(1000), max_tokens=1)) == 64

    server.device.open.clear()
    decoding = server.send("/v1/completions", ENDLESS | {"stream": stream})
    for _ in range(5):
        server.device.permits.release()
    eventually(lambda: not server.device.permits._value)
    leave(decoding, 3)
    server.device.open.set()
    eventually(lambda: not server.engine.running)
    assert 61 < server.metrics()["generated_tokens_total"] <= 66
    server.engine.evict()
    assert server.engine.state_used == 0


def test_a_client_that_stops_reading_gives_up_its_place_and_loses_nothing(server):
    body = ENDLESS | {"max_tokens": 1500, "logprobs": 20, "temperature": 1, "seed": 3}
    stalled = server.send("/v1/completions", body | {"stream": True})
    eventually(lambda: server.engine.running)
    assert server.complete(max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    eventually(lambda: not server.engine.running)
    assert server.metrics()["length"] == 1
    server.engine.evict()
    assert server.engine.state_used == 0
    text = "".join(event["choices"][0]["text"] for event in answer_of(stalled)[1])
    assert text == server.complete(**body | {"logprobs": None})["choices"][0]["text"]


def test_a_full_queue_gives_429_until_it_has_room(server):
    server.device.open.clear()
    crowd = [server.send("/v1/completions", ENDLESS | {"n": 32, "stream": True}) for _ in "abcd"]
    crowd.append(server.send("/v1/completions", ENDLESS | {"stream": True}))
    responses = [connection.getresponse() for connection in crowd]
    assert [response.status for response in responses] == [200] * 5
    status, answer = server.call("/v1/completions", ENDLESS)
    assert (status, answer["error"]["code"], server.call("/health")[0]) == (429, "queue_full", 200)
    for each in *responses, *crowd:
        each.close()
    eventually(lambda: server.metrics()["cancelled"] == MAX_QUEUE + 1)
    server.device.open.set()
    assert server.call("/v1/completions", ENDLESS | {"max_tokens": 1})[0] == 200


def test_a_body_that_is_too_large_or_never_comes(server, monkeypatch):
    megabytes = [b" " * (1 << 20)] * 17
    for body in b"".join(megabytes), iter(megabytes), b"[]," * 300_000:
        status, answer = server.call("/tokenize", body)
        assert (status, answer["error"]["code"]) == (413, "request_too_large")
    monkeypatch.setattr(gate, "MAX_BODIES", 30)
    assert [server.call("/tokenize", {"content": "a" * n})[0] for n in (30, 9, 9)] == [
        429,
        200,
        200,
    ]
    monkeypatch.setattr(gate, "BODY_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("fault", [DeviceError, ZeroDivisionError, DeviceLostError])
def test_a_failing_step_fails_its_request_and_the_next_succeeds(server, fault):
    body = ENDLESS | EXACT | {"max_tokens": 5}
    expected, server.device.fault = server.complete(**body)["choices"], fault
    status, answer = server.call("/v1/completions", body)
    assert (status, answer["error"]["type"]) == (500, "server_error")
    assert server.complete(**body, stream=True) == [answer]
    server.device.fault = None
    assert server.complete(**body)["choices"] == expected
    assert server.metrics()["failed"] == 2
    assert server.call("/health")[0] == (503 if fault is DeviceLostError else 200)


@pytest.mark.parametrize("route", FORMS)
def test_every_failure_has_the_form_of_its_routes_api(server, route):
    def kind_of(answer):
        assert {*answer, *answer["error"]} - {"error", "message", "type"} == keys
        return answer["error"]["type"]

    body, keys, kinds = FORMS[route]
    assert server.call(route, body | {"max_tokens": 1})[0] == 200
    refusals = [
        server.call(route, b"{"),
        server.call(route, b"[]," * 300_000),
        server.call(route + "/a", body),
    ]
    with server.service.admit(MAX_QUEUE + 1):
        refusals.append(server.call(route, body))
    server.device.fault = DeviceError
    refusals.append(server.call(route, body))
    assert [status for status, _ in refusals] == [400, 413, 404, 429, 500]
    assert [kind_of(answer) for _, answer in refusals] == kinds.split()

    events = server.ok(route, body | {"stream": True})
    if route == "/v1/responses":
        assert events.pop()["response"]["status"] == "failed"
    assert events[-1]["error"] == refusals[-1][1]["error"]
    assert not server.service.generations


def test_a_silent_stream_is_kept_alive_by_its_apis_own_event(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    server.device.open.clear()
    for route, event in ("/v1/messages", "ping"), ("/v1/responses", "response.in_progress"):
        with contextlib.closing(server.send(route, FORMS[route][0] | {"stream": True})) as waiting:
            names = (line for line in waiting.getresponse() if line.startswith(b"event: "))
            assert [next(names) for _ in range(4)][-1] == f"event: {event}\n".encode()


def test_slots_show_what_runs_but_nothing_of_another_keys_request(paths):
    with Puppet() as device, in_thread(paths["llama"], device, ["a", "b"], parallel=1) as server:
        own, other = Peer(server.port, "a"), Peer(server.port, "b")
        (idle,) = own.ok("/slots?fail_on_no_slot=1")
        device.open.clear()
        try:
            body = {"prompt": "secret", "stop": ["secret"], "n_predict": 7, "seed": 5}
            connection = own.send("/completion", body)
            eventually(lambda: server.model.engine.running)
            (slot,), (hidden,) = own.ok("/slots"), other.ok("/slots")
            assert own.call("/slots?fail_on_no_slot=1")[0] == 503
        finally:
            device.open.set()
        assert (idle["is_processing"], hidden) == (False, idle | {"is_processing": True})
        assert (slot["n_prompt_tokens"], slot["params"]["seed"]) == (6, 5)
        assert (slot["next_token"][0]["n_remain"], "secret" in str(slot)) == (7, False)
        assert (answer_of(connection)[0], own.ok("/slots")) == (200, [idle])


def test_an_idle_server_finds_that_its_device_is_lost(server):
    assert server.call("/health")[0] == 200
    server.device.fault = DeviceLostError
    eventually(lambda: server.call("/health")[0] == 503)


def test_only_pages_on_this_machine_may_call_a_server_without_a_key(server):
    origins = "http://localhost:3000", "vscode-webview://a", "http://localhost.example", "null"
    statuses = [server.call("/tokenize", {"content": "a"}, {"Origin": x})[0] for x in origins]
    assert statuses == [200, 200, 403, 403]


def test_a_client_that_leaves_stops_its_template(server, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 10 * PATIENCE)
    endless = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
    server.model.prompter.template = ChatTemplate(endless, server.model.prompter.vocabulary)
    connection = server.send("/v1/chat/completions", {"messages": HELLO})
    eventually(lambda: server.service._in_flight)
    connection.close()
    eventually(lambda: not server.service._in_flight)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_on_a_lazy_device_no_request_affects_another(paths, family):
    limits = {"context": 400, "parallel": 4, "chunk": 32}
    with in_thread(paths[family], "cpu+lazy", **limits) as server:
        document = {"prompt": noise(300), "max_tokens": 8, **EXACT}
        cold = server.complete(**document, cache_prompt=False)

        # A chat, and then an unrelated document of many batches.
        history, before = [*HELLO], 0
        for _ in range(3):
            answer = server.chat(history, max_tokens=4, logit_bias={"97": 100})
            assert cached(answer) == before
            history += answer["choices"][0]["message"], *HELLO
            before = answer["usage"]["total_tokens"] - 1
        assert server.complete(**document)["choices"] == cold["choices"]

        salted = [server.complete(**document, cache_salt=salt) for salt in (None, *"aab")]
        assert [cached(each) for each in salted] == [299, 0, 299, 0]

        # These fit singly but not together.
        def ask(seed):
            body = {"max_tokens": 60, "temperature": 1, "seed": seed, **EXACT}
            return server.complete(noise(180, seed), **body)["choices"]

        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(ask, range(1, 5)))
        server.model.engine.evict()
        assert together == list(map(ask, range(1, 5)))
        metrics = server.metrics()
        assert 0 < metrics["cache_used_bytes"] <= metrics["cache_budget_bytes"]
        assert min(metrics["prompt_tokens_per_second"], metrics["generated_tokens_per_second"]) > 0
