"""How the chat page's files are served. test_chat_page.py runs them in a browser."""

import contextlib

import pytest

from .serving.running import in_process, in_thread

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


def test_the_page_may_call_its_own_server_by_any_name_but_a_public_one(tiny_llama):
    with in_thread(tiny_llama()) as server:

        def status(origin, host):
            return server.call("/v1/models", None, {"Origin": f"http://{origin}", "Host": host})[0]

        for host in "192.168.1.5:8080", "[fd00::5]:8080", "box:8080", "box.local":
            assert (status(host, host), status("192.168.1.6", host)) == (200, 403)
        assert status("rebound.example:8080", "rebound.example:8080") == 403


@pytest.mark.slow
def test_no_webui_turns_it_off(tiny_llama):
    with in_process(tiny_llama(), "-dev", "cpu", "--no-warmup", "--no-webui") as server:
        assert server.call("/")[0] == 404
