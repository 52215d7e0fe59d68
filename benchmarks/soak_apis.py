"""One chat in each of the three APIs, and its answer in one form, whether streamed or whole."""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Body = dict[str, Any]


class Answer(NamedTuple):
    model: str
    text: str
    logprobs: list[Any]
    finish: str


class Api(NamedTuple):
    path: str
    body: Callable[[list[Body], int], Body]
    """From the messages, of which the first is the system's, and the most tokens in the reply."""
    read: Callable[[Iterable[Body]], Answer]


def words(rng: random.Random, most: int) -> str:
    return "".join(rng.choices("the quick brown fox é世", k=rng.randint(1, most)))


def _chat_body(messages: list[Body], most: int) -> Body:
    return {"messages": messages, "max_tokens": most, "logprobs": True}


def _chat_answer(chunks: Iterable[Body]) -> Answer:
    text, logprobs = "", []
    for chunk in chunks:
        choice = chunk["choices"][0]
        text += choice.get("delta", choice.get("message")).get("content") or ""
        logprobs += (choice["logprobs"] or {}).get("content", [])
    return Answer(chunk["model"], text, logprobs, choice["finish_reason"])


def _response_body(messages: list[Body], most: int) -> Body:
    body = {"instructions": messages[0]["content"], "input": messages[1:]}
    return body | {"max_output_tokens": most, "include": ["message.output_text.logprobs"]}


def _response_answer(chunks: Iterable[Body]) -> Answer:
    *events, last = chunks
    response = last.get("response", last)
    parts = [part for item in response["output"] for part in item["content"]]
    deltas = [x["delta"] for x in events if x["type"] == "response.output_text.delta"]
    text = "".join(deltas if events else (part["text"] for part in parts))
    logprobs = [each for part in parts for each in part["logprobs"]]
    return Answer(response["model"], text, logprobs, response["status"])


def _message_body(messages: list[Body], most: int) -> Body:
    return {"system": messages[0]["content"], "messages": messages[1:], "max_tokens": most}


def _message_answer(chunks: Iterable[Body]) -> Answer:
    first, *events = chunks
    message = first.get("message", first)
    text = "".join(block["text"] for block in message["content"])
    for delta in (event["delta"] for event in events if "delta" in event):
        text, message = text + delta.get("text", ""), message | delta
    return Answer(message["model"], text, [], message["stop_reason"])


APIS = {
    "chat": Api("/v1/chat/completions", _chat_body, _chat_answer),
    "responses": Api("/v1/responses", _response_body, _response_answer),
    "messages": Api("/v1/messages", _message_body, _message_answer),
}
