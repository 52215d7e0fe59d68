"""Router mode, with real processes."""

import contextlib
import json
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import openai
import psutil
import pytest

from .serving.running import HELLO, Peer, answer_of, eventually, in_process

pytestmark = pytest.mark.usefixtures("needs_cpu")

KEY = "open-sesame"
LONG = {"prompt": "hello", "stream": True, "ignore_eos": True, "logprobs": 20, "n": 8}
"""Far more than the sockets between a model and a client can hold."""
LOSING = """
from pathlib import Path
from opdock_llm import Engine
Engine.lost = property(lambda _: Path(__file__).with_name("lost").exists())
"""


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in "a", "b":
        shutil.copy(tiny_llama(), folder / f"{name}.gguf")
    (folder / "broken.gguf").write_text("This is no model.")
    (folder / "p.ini").write_text("[*]\nc = 4096\n[a]\nalias = first\n[b]\nc = 256\n")
    return folder


@contextlib.contextmanager
def routing(folder, *flags, key=KEY):
    sources = "--models-dir", folder, "--models-preset", folder / "p.ini"
    with in_process(*sources, "-dev", "cpu", "-t", 1, "--no-warmup", *flags, key=key) as peer:
        yield peer


@pytest.fixture(scope="module")
def router(folder):
    with routing(folder, "--models-max", 1) as peer:
        yield peer


def statuses(router):
    return {card["id"]: card["status"] for card in router.ok("/models")["data"]}


def processes(router):
    return psutil.Process(router.process.pid).children()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def metric(router, name):
    lines = router.ok("/metrics?model=a").splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith(f"opdock_{name}"))


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", {"prompt": "a"}, 400, "name is missing"),
        ("/v1/completions", {"model": "../a.gguf"}, 400, "not found"),
        ("/v1/completions", {"model": ["a"]}, 400, "must be a string"),
        ("/v1/completions", b"[1]", 400, "name is missing"),
        ("/lora-adapters?model=b&autoload=0", b"[]", 400, "not loaded"),
        ("/v1/completions", b"\xff{", 400, "not JSON"),
        ("/v1/completions", b"[" * 100_000, 400, "nested too deeply"),
        ("/v1/completions?autoload=false", {"model": "b"}, 400, "not loaded"),
        ("/metrics?model=b&autoload=maybe", None, 400, "true or false"),
        ("/models/load", {"model": "--help"}, 404, "not found"),
        ("/models/unload", {"model": "b"}, 400, "not running"),
        ("/models", {"model": "b"}, 405, "takes a GET"),
        ("/api/show", {"model": "b"}, 404, "no route"),
        ("/api/tags", None, 404, "no route"),
        ("/v1/v1/messages", {"model": "b"}, 404, "no route"),
        ("/v1/chat/completion", {"messages": HELLO}, 404, "no route"),
        ("/v1/completions?model=b", None, 405, "takes POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_load_nothing(router, path, body, status, message):
    got, answer = router.call(path, body)
    assert (got, message in answer["error"]["message"]) == (status, True)
    assert statuses(router)["b"]["value"] == "unloaded"


def test_a_request_picks_its_model_by_name_or_alias(router):
    client = router.client()
    assert [model.id for model in client.models.list()] == ["a", "b", "broken"]
    asked = {"messages": HELLO, "max_tokens": 8, "temperature": 0}
    whole = client.chat.completions.create(model="first", **asked)
    chunks = client.chat.completions.create(model="a", stream=True, **asked)
    assert (
        "".join(x.choices[0].delta.content or "" for x in chunks)
        == whole.choices[0].message.content
    )
    assert whole.model == "first"
    card = router.ok("/v1/models/first")
    assert (card["id"], card["status"]["value"], card["meta"]["n_ctx"]) == ("a", "loaded", 2048)
    assert router.call("/models/load", {"model": "a"})[0] == 400
    assert router.ok("/props")["role"] == "router"
    assert "/v1/messages" in router.ok("/openapi.json")["paths"]
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(model="a", messages=HELLO, temperature="hot")


def test_keys_guard_the_models_and_each_has_its_own_cache(router):
    def cached(key):
        body = {"model": "a", "prompt": "The door code is 4812. " * 4, "max_tokens": 1}
        usage = router.call("/v1/completions", body, {"X-Api-Key": key})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(KEY), cached("other"), cached(KEY)] == [False, False, True]
    paths = "/models", "/metrics?model=a", "/models/load", "/health", "/"
    assert [router.call(path, headers={})[0] for path in paths] == [401, 401, 401, 200, 200]
    (child,) = processes(router)
    assert KEY not in json.dumps([child.cmdline(), child.environ(), router.ok("/models")])
    (address,) = (x.laddr for x in child.net_connections() if x.status == psutil.CONN_LISTEN)
    assert address.ip == "127.0.0.1"
    assert [Peer(address.port, key).call("/v1/models")[0] for key in (None, KEY)] == [401, 401]


def test_each_key_has_its_own_view_of_the_slots(router):
    def busy(key):
        slots = router.call("/slots?model=a", headers={"X-Api-Key": key})[1]
        return {"n_prompt_tokens" in slot for slot in slots if slot["is_processing"]}

    body = {"model": "a", "prompt": "hello", "ignore_eos": True, "n": 16}
    with contextlib.closing(router.send("/v1/completions", body)):
        eventually(lambda: busy(KEY) == {True})
        assert busy("other") == {False}
    eventually(lambda: not metric(router, "requests_running") + metric(router, "requests_waiting"))


def test_a_body_that_the_model_refuses_unread_does_not_unload_it(router):
    router.complete(model="a", max_tokens=1)
    before, image = processes(router), "data:image/png;base64," + "A" * (20 << 20)
    assert router.call("/v1/completions", {"model": "a", "prompt": image})[0] == 413
    router.complete(model="a", max_tokens=1)
    assert processes(router) == before


def test_a_stream_waits_for_its_reader_and_ends_when_it_leaves(router):
    before = metric(router, 'requests_total{finish="cancelled"}')
    with contextlib.closing(router.send("/v1/completions", LONG | {"model": "a"})) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: {")
            eventually(lambda: not metric(router, "requests_running"))
    eventually(lambda: metric(router, 'requests_total{finish="cancelled"}') == before + 8)


def test_a_busy_model_finishes_first_a_crash_is_told_and_children_die_with_the_router(router):
    body = {"model": "a", "prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 300}
    with contextlib.closing(router.send("/v1/completions", body)) as connection:
        busy, (first,) = connection.getresponse(), processes(router)
        waiting = router.send("/v1/completions", LONG | {"model": "b"})
        assert b'"finish_reason":"length"' in busy.read()
    with contextlib.closing(waiting):
        response, (second,) = waiting.getresponse(), processes(router)
        assert has_ended(first)
        second.kill()
        assert b"model_crashed" in response.read().split(b"\n\n")[-3]
    eventually(lambda: statuses(router)["b"].get("exit_code") == -signal.SIGKILL)
    assert router.ok("/models/load", {"model": "b"}) == {"success": True}
    assert statuses(router)["b"]["value"] == "loading"
    (third,) = processes(router)
    router.process.kill()
    eventually(lambda: has_ended(third))


@pytest.mark.slow
def test_one_models_failure_leaves_the_others_and_it_starts_again(folder):
    with routing(folder, key=None) as router:
        answers = [router.complete(model=name, max_tokens=4)["choices"] for name in "ab"]
        a, b = sorted(processes(router), key=psutil.Process.create_time)
        status, answer = router.call("/v1/completions", {"model": "broken", "prompt": "a"})
        assert (status, "GGUF" in answer["error"]["message"]) == (500, True)
        assert statuses(router)["broken"]["exit_code"] == 2
        (address,) = (x.laddr for x in a.net_connections() if x.status == psutil.CONN_LISTEN)
        assert Peer(address.port).call("/v1/models")[0] == 401
        a.kill()
        assert [router.complete(model=name, max_tokens=4)["choices"] for name in "ab"] == answers
        assert b.is_running()
        router.ok("/models/unload", {"model": "b"})
        assert has_ended(b)
        assert statuses(router)["b"].keys() == {"value", "args"}
        everything = psutil.Process(router.process.pid).children(recursive=True)
        router.process.kill()
        eventually(lambda: all(map(has_ended, everything)))


@pytest.mark.slow
def test_each_sdk_hears_of_a_crash_in_its_own_form(folder):
    with routing(folder) as router:
        asked = {"model": "a", "stream": True, "extra_body": {"ignore_eos": True}}
        claude = anthropic.Anthropic(base_url=router.url, api_key=KEY, max_retries=0)
        for create, error in (
            (partial(router.client().responses.create, input="hello"), openai.APIError),
            (partial(claude.messages.create, messages=HELLO, max_tokens=2000), anthropic.APIError),
        ):
            with create(**asked) as stream:
                next(stream)
                processes(router)[0].kill()
                with pytest.raises(error, match="stopped in mid-request"):
                    list(stream)
        status, answer = router.call("/v1/messages", {"model": "absent"})
        assert (status, answer["type"]) == (400, "error")


@pytest.mark.slow
def test_a_model_whose_device_is_lost_starts_again(folder, install, tmp_path, monkeypatch):
    install("losing", LOSING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with routing(folder) as router:
        answer, before = router.complete(model="a", max_tokens=2), processes(router)
        (tmp_path / "lost").touch()
        eventually(lambda: statuses(router)["a"].get("failed"))
        (tmp_path / "lost").unlink()
        assert router.complete(model="a", max_tokens=2)["choices"] == answer["choices"]
        assert processes(router) != before


@pytest.mark.slow
def test_the_limit_holds_under_load_and_sigterm_drains(folder):
    with routing(folder, "--models-max", 1) as router, ThreadPoolExecutor(6) as threads:
        asked = [threads.submit(router.complete, model=x, max_tokens=20) for x in "ababab"]
        while not all(each.done() for each in asked):
            assert len(processes(router)) <= 1
            time.sleep(0.02)
        assert [each.result()["model"] for each in asked] == [*"ababab"]
        body = {"prompt": "a", "ignore_eos": True, "max_tokens": 200}
        connections = [router.send("/v1/completions", body | {"model": name}) for name in "ab"]
        eventually(lambda: "loading" in str(statuses(router)))
        children = processes(router)
        router.process.terminate()
        assert [answer_of(x)[1]["usage"]["completion_tokens"] for x in connections] == [200, 200]
        assert router.process.wait(60) == 0
        assert all(map(has_ended, children))
        log = router.process.stderr.read()
        assert ("failed" in log, "Traceback" in log, log.count("key=2 model=b")) == (
            False,
            False,
            4,
        )


@pytest.mark.slow
def test_startup_autoload_reload_and_a_stuck_process(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (preset := tmp_path / "p.ini").write_text("[a]\nload-on-startup = on\nstop-timeout = 1\n")
    with routing(tmp_path, "--no-models-autoload", "-c", 256) as router:
        router.complete(model="a", max_tokens=1)
        assert router.call("/tokenize", {"model": "b", "content": "a"})[0] == 400
        assert router.ok("/tokenize?autoload=true", {"model": "b", "content": "a"})["tokens"]
        preset.write_text("[a]\nc = many")
        assert "[a] c" in router.call("/models?reload=1")[1]["error"]["message"]
        a, b = sorted(processes(router), key=psutil.Process.create_time)
        a.suspend()
        preset.write_text("[a]\nalias = new")
        assert router.ok("/models?reload=1")["data"][0]["aliases"] == ["new"]
        eventually(lambda: processes(router) == [b])


@pytest.mark.slow
def test_a_model_sleeps_until_its_next_request(folder):
    with routing(folder, "--sleep-idle-seconds", 1, "--no-models-autoload") as router:
        router.ok("/models/load", {"model": "a"})
        eventually(lambda: statuses(router)["a"]["value"] == "sleeping")
        assert not processes(router)
        router.complete(model="a", max_tokens=1)
        eventually(lambda: statuses(router)["a"]["value"] == "sleeping")
        router.ok("/models/unload", {"model": "a"})
        assert router.call("/v1/completions", {"model": "a", "prompt": "a"})[0] == 400
