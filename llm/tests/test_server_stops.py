"""What ends a reply: stop strings, control tokens among them, and stop tokens."""

import pytest

from .serving.models import FILE_SEPARATOR, Reciter
from .serving.running import in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")

SCRIPTS = {"files": ["x + ", "1", FILE_SEPARATOR, "next", ".py\n"]}
WHOLE = "x + 1next.py\n"


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    reciter = Reciter(write_gguf, byte_level_metadata, SCRIPTS)
    with in_thread(reciter.path) as peer:
        peer.reciter = reciter
        yield peer


def reply(server, **fields):
    """The text and how many tokens it took, which both routes agree on, streamed or not."""
    fields |= server.reciter.cue("files")
    completion, chat = server.complete(**fields), server.chat(**fields)
    completed, chatted = (
        [event["choices"][0] for event in route(**fields, stream=True)]
        for route in (server.complete, server.chat)
    )
    text = completion["choices"][0]["text"]
    assert chat["choices"][0]["message"]["content"] == text
    assert "".join(chunk["text"] for chunk in completed) == text
    assert "".join(chunk["delta"].get("content", "") for chunk in chatted) == text
    lasts = completion["choices"][0], chat["choices"][0], completed[-1], chatted[-1]
    assert {choice["finish_reason"] for choice in lasts} == {"stop"}
    return text, completion["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (["<|file_sep|>"], "x + 1", 3),
        ([" 1<|file_sep|>"], "x +", 3),
        (["<|file_sep|>ne"], "x + 1", 4),
        (["1<|file_sep|>next."], "x + ", 5),
        (["\n<|im_end|>"], "x + 1next.py", 6),
        (["1next", "<|file_sep|>"], "x + 1", 3),
        (["1<|file_sep|>next", "1n"], "x + ", 4),
        (["<|file_sep"], "x + 1", 3),
        (["<|"], "x + 1", 3),
        # A control token stays hidden if the match fails, and from stop strings that lack its name.
        (["<|file_sep|>other"], WHOLE, 6),
        (["file", "|", "<"], WHOLE, 6),
        (["1next", "<|file_sep|>other"], "x + ", 4),
    ],
)
def test_a_stop_string_may_name_control_tokens(server, stop, text, tokens):
    assert reply(server, stop=stop) == (text, tokens)


def test_logprobs_end_before_a_control_token_that_stops_the_reply(server):
    answer = server.complete(**server.reciter.cue("files"), stop=FILE_SEPARATOR, logprobs=0)
    assert answer["choices"][0]["logprobs"]["tokens"] == ["x + ", "1"]


def test_stop_token_ids_end_a_reply_even_with_ignore_eos(server):
    ids = [server.reciter.token("files", 3)]
    assert reply(server, stop_token_ids=ids, ignore_eos=True) == ("x + 1", 4)


def test_what_stopped_a_reply_can_be_included(server):
    include = {"include_stop_str_in_output": True}
    assert reply(server, stop="1ne", **include) == ("x + 1ne", 4)
    assert reply(server, stop=FILE_SEPARATOR, **include) == ("x + 1<|file_sep|>", 3)
    ids = [server.reciter.token("files", 3)]
    assert reply(server, stop_token_ids=ids, **include) == ("x + 1next", 4)


def test_control_tokens_can_be_shown(server):
    assert reply(server, skip_special_tokens=False) == ("x + 1<|file_sep|>next.py\n", 6)
    assert reply(server, skip_special_tokens=False, stop=FILE_SEPARATOR) == ("x + 1", 3)


def test_nothing_ends_a_reply_before_min_tokens(server):
    assert reply(server, min_tokens=5) == (WHOLE, 6)
    assert reply(server, min_tokens=6) == (WHOLE * 2, 11)
    assert reply(server, min_tokens=2, stop=["1", ".py"]) == ("x + 1next", 5)


def test_a_stop_string_may_start_before_min_tokens(server):
    assert reply(server, min_tokens=2, stop="1next") == ("x + ", 4)
    assert reply(server, min_tokens=4, stop=["1next", "xt.p"]) == ("x + 1ne", 5)
