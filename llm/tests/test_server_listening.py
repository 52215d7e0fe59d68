"""What surrounds the routes: the wait for the model, the log, and TLS."""

import contextlib
import http.client
import logging
import os
import re
import shutil
import signal
import ssl
import subprocess

import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.commands.tls_flags import TlsFlags
from opdock_llm.server import Settings, bind, listen, logs
from opdock_llm.server.service import Service

from .serving.running import Peer, answer_of, eventually, in_process, in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")


def test_a_loading_server_answers_503_and_then_serves_the_same_connection(tiny_llama):
    settings = Settings(names=["tiny"], api_keys=["sesame"])
    with bind("127.0.0.1", 0) as listener, listen(listener, settings) as server:
        peer = Peer(listener.getsockname()[1], "sesame")
        assert peer.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert peer.call("/v1/models", headers={})[0] == 401
        assert "<html" in peer.call("/", headers={})[1]
        connection = peer.send("/health", headers={})
        response = connection.getresponse()
        assert (response.status, response.getheader("retry-after")) == (503, "1")
        assert b"Loading model" in response.read()
        with (
            Model.load(tiny_llama(), "cpu", threads=1) as model,
            server.answering(Service(model, settings)),
        ):
            connection.request("GET", "/health")
            assert answer_of(connection) == (200, {"status": "ok"})


def test_each_request_gets_one_line_without_its_text_or_key(tiny_llama, caplog):
    def lines():
        return [re.sub(r" [\d.]+s", "", x) for x in caplog.messages if x.startswith("127.")]

    with in_thread(tiny_llama(), api_keys=["other", "sesame"]) as server:
        server.headers = {"X-Api-Key": "sesame"}
        server.ok("/v1/completions?q=secret", {"prompt": "secret", "max_tokens": 1})
        server.call("/a%0Aforged%1B", headers={"X-Api-Key": "secret"})
        body = {"prompt": "secret", "stream": True, "ignore_eos": True, "n": 8}
        with contextlib.closing(server.send("/v1/completions", body)) as connection:
            connection.getresponse().close()
        eventually(lambda: len(lines()) == 3)
    assert lines() == [
        "127.0.0.1 POST /v1/completions 200 key=2",
        "127.0.0.1 GET /a%0Aforged%1B 401",
        "127.0.0.1 POST /v1/completions 200 key=2 cancelled",
    ]
    assert not re.search("secret|sesame", caplog.text)


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(monkeypatch):
    monkeypatch.setattr(logs, "MAX_BACKLOG", 10)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    for _ in range(100):
        handler.handle(logging.makeLogRecord({"msg": "x" * (1 << 17)}))
    with open(reading) as pipe, open(writing):  # noqa: PTH123
        lines = [pipe.readline() for _ in range(5)]
        handler.handle(logging.makeLogRecord({"msg": "last"}))
        lines += iter(pipe.readline, "last\n")
    gaps = [int(line.split()[1]) for line in lines if line.endswith("were dropped\n")]
    assert sum(gaps) == 100 - (len(lines) - len(gaps)) > 50


@pytest.fixture(scope="module")
def pems(tmp_path_factory, lacking):
    folder = tmp_path_factory.mktemp("tls")
    openssl = shutil.which("openssl") or lacking("openssl is not on the PATH")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    for line in (
        f"{new} -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert",
        f"{new} -keyout other-key -out other-cert",
        "pkey -in key -aes128 -passout pass:word -out locked-key",
    ):
        subprocess.run([openssl, *line.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_https_is_served_and_an_idle_client_does_not_hold_up_the_end(tiny_llama, pems, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_SSL_CERT_FILE", str(pems / "cert"))
    flags = "-dev", "cpu", "-t", 1, "--no-warmup", "--ssl-key-file", pems / "key"
    with in_process(tiny_llama(), *flags) as server:
        assert "listening on https://" in server.log
        with pytest.raises((OSError, http.client.HTTPException)):
            server.call("/health")
        context = ssl.create_default_context(cafile=pems / "cert")
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 2}')
            assert b"text_completion" in connection.getresponse().read()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(25) == 0  # asyncio alone would wait for 30 s.
        assert "Traceback" not in server.process.stderr.read()


@pytest.mark.parametrize(
    ("key", "certificate", "message"),
    [
        ("key", None, "needs both"),
        (None, "cert", "needs both"),
        ("", "", "needs both"),
        ("absent", "cert", "absent .* No such file"),
        ("cert", "key", "in PEM"),
        ("other-key", "cert", "KEY VALUES MISMATCH"),
        ("locked-key", "cert", "has a password"),
    ],
)
def test_bad_tls_files_are_refused(pems, monkeypatch, key, certificate, message):
    monkeypatch.chdir(pems)
    with pytest.raises(InputError, match=message):
        TlsFlags(ssl_key_file=key, ssl_cert_file=certificate).tls()
