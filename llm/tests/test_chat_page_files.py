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


@pytest.mark.slow
def test_no_webui_turns_it_off(tiny_llama):
    with in_process(tiny_llama(), "-dev", "cpu", "--no-warmup", "--no-webui") as server:
        assert server.call("/")[0] == 404
