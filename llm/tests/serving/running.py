"""Servers on free loopback ports: in a thread of the test's process, or in one of their own."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import time
from unittest import mock

import openai
from prometheus_client.parser import text_string_to_metric_families

from opdock_llm import Model
from opdock_llm.server import Settings, bind, listen
from opdock_llm.server.service import Service

PATIENCE = 120
HELLO = [{"role": "user", "content": "hello"}]


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.01)


class Peer:
    def __init__(self, port, key=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._key = key

    def client(self, *, strict=False):
        """A `strict` client raises at any answer that does not fit the SDK's types."""
        options = {"api_key": self._key or "none", "_strict_response_validation": strict}
        return openai.OpenAI(base_url=f"{self.url}/v1", max_retries=0, **options)

    def send(self, path, body=None, headers=None):
        """Gives the connection, for the caller to read or to abandon."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = self.headers if headers is None else headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        return answer_of(self.send(path, body, headers))

    def ok(self, path, body=None):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def complete(self, prompt="hello", **fields):
        return self.ok("/v1/completions", {"prompt": prompt, "temperature": 0, **fields})

    def chat(self, messages=HELLO, **fields):
        return self.ok("/v1/chat/completions", {"messages": messages, "temperature": 0, **fields})

    def prompt_of(self, path, body):
        """The text of the prompt that the engine gets, with `<image>` for each image."""
        engine = self.model.engine
        with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
            self.ok(path, {"max_tokens": 0} | body)
        spelled = (
            self.service.spelled(x) if isinstance(x, int) else b"<image>"
            for x in submit.call_args.args[0]
        )
        return b"".join(spelled).decode()

    def metrics(self):
        families = text_string_to_metric_families(self.ok("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return {x.labels.get("finish", x.name.removeprefix("opdock_")): x.value for x in samples}


def answer_of(connection):
    """The status, and the JSON, the list of a stream's events, or the text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("content-type")
    if kind.startswith("text/event-stream"):
        events = re.findall("^data: (.*)\n\n", text, re.MULTILINE)
        if '"choices":' in text or events[-1] == "[DONE]":  # Only OpenAI's older routes end so.
            assert events.pop() == "[DONE]"
        return response.status, list(map(json.loads, events))
    return response.status, json.loads(text) if kind.startswith("application/json") else text


@contextlib.contextmanager
def in_thread(path, device="cpu", api_keys=(), **limits):
    with Model.load(path, device, threads=1, **limits) as model, bind("127.0.0.1", 0) as listener:
        service = Service(model, Settings(names=["tiny"], api_keys=api_keys))
        with contextlib.ExitStack() as engine, listen(listener, service.settings) as server:
            engine.enter_context(server.answering(service))
            peer = Peer(listener.getsockname()[1])
            peer.model, peer.service = model, service
            yield peer


@contextlib.contextmanager
def in_process(*arguments, key=None):
    command = [sys.executable, "-m", "opdock", "serve", "--port", "0", *map(str, arguments)]
    command += ["--api-key", f"other,{key}"] if key else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"listening on https?://127\.0\.0\.1:(\d+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            peer = Peer(int(found[1]), key)
            peer.process, peer.log = process, log
            yield peer
        finally:
            process.kill()


@contextlib.contextmanager
def llama_server(tool, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        peer = Peer(probe.getsockname()[1])

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return peer.call("/health")[0] == 200

    command = [tool, "--port", peer.port, "-t", 1, *arguments]
    with subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready)
            yield peer
        finally:
            process.kill()


@contextlib.contextmanager
def reciting(reciter):
    """Serve a `Reciter`. The peer's `cue` gives the request fields that pick a script."""
    with in_thread(reciter.path) as peer:
        peer.cue = reciter.cue
        yield peer
