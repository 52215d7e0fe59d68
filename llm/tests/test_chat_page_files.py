"""How the chat page's files are served. test_chat_page.py runs them in a browser."""

import contextlib

import pytest

from opdock_llm.server import Settings, bind, listen

from .serving.running import Peer, eventually, in_process, in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")


def test_the_page_needs_no_key_and_opens_nothing_else(tiny_llama):
    with in_thread(tiny_llama(), api_keys=["secret"]) as server:
        with contextlib.closing(server.send("/")) as connection:
            response = connection.getresponse()
            assert (response.status, response.read()[:15]) == (200, b"<!doctype html>")
            assert "default-src 'none'" in response.getheader("content-security-policy")
        for path in "/static/", "/static/../chat_page.py", "/static/%2e%2e/app.py":
            assert server.call(path)[0] == 401
        assert server.call("/", {})[0] == 401


@pytest.fixture
def loading():
    """A server with no key and no model, which answers 503 to all that passes its gate."""
    with bind("127.0.0.1", 0) as listener, listen(listener, Settings(names=["a"])) as server:
        yield server


def passes(server, headers):
    return {503: True, 403: False}[Peer(server.port).call("/v1/models", None, headers)[0]]


def test_the_page_may_call_its_server_by_an_address_and_if_exposed_by_a_local_name(loading):
    def may_call(host, origin=None):
        return passes(loading, {"Origin": f"http://{origin or host}", "Host": host})

    addresses, names = ["192.168.1.5:8080", "[fd00::5]:8080"], ["box:8080", "box.local"]
    hosts = [*addresses, *names, "rebound.example:8080"]
    assert [*filter(may_call, hosts)] == addresses
    loading.is_exposed = True
    assert [*filter(may_call, hosts)] == addresses + names
    assert not any(may_call(host, "192.168.1.6") for host in hosts)


def test_another_site_may_link_to_a_route_but_not_embed_it(loading):
    for kind in "document", "image", "iframe", "empty":
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": kind}
        assert passes(loading, headers) == (kind == "document")
        assert passes(loading, headers | {"Sec-Fetch-Site": "same-origin"})
    assert passes(loading, headers | {"Sec-Fetch-Mode": "cors"})


def test_a_forwarded_address_is_one_word_of_the_log(loading, caplog):
    assert passes(loading, {"X-Forwarded-For": "a \x1b[2J"})
    eventually(lambda: "GET" in caplog.text)
    assert caplog.messages[-1].startswith("a%20%1B%5B2J GET /v1/models 503")


@pytest.mark.slow
def test_no_webui_turns_it_off(tiny_llama):
    with in_process(tiny_llama(), "-dev", "cpu", "--no-warmup", "--no-webui") as server:
        assert server.call("/")[0] == 404
