"""The routes with their requests' fields, the keys of their answers, and the metrics."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from starlette.routing import Route

from compatibility import MODEL
from compatibility.outline import Outline, leaves
from compatibility.surfaces.json_keys import keys_of
from opdock_llm import Model
from opdock_llm.server.app import create_app
from opdock_llm.server.service import Service, Settings

Schema = dict[str, Any]

_REPLY = {"max_tokens": 2, "ignore_eos": True, "temperature": 0}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_CHAT = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1}
_COMPLETION = {"prompt": "a", "logprobs": 0}
_CALLS: dict[str, tuple[str, Schema | None]] = {
    "a chat": ("/v1/chat/completions", _CHAT | _REPLY),
    "a streamed chat": ("/v1/chat/completions", _CHAT | _REPLY | _STREAM),
    "a completion": ("/v1/completions", _COMPLETION | _REPLY),
    "a streamed completion": ("/v1/completions", _COMPLETION | _REPLY | _STREAM),
    "/v1/models": ("/v1/models", None),
    "/health": ("/health", None),
    "/tokenize": ("/tokenize", {"content": "a", "with_pieces": True}),
    "/detokenize": ("/detokenize", {"tokens": [0]}),
    "a bad request": ("/tokenize", {}),
}


def describe() -> Outline:
    with Model.load(MODEL, "reference") as model, model.engine.threaded():
        app = create_app(Service(model, Settings(names=["tiny"])))
        client = TestClient(app, base_url="http://127.0.0.1")  # It opens no socket.
        answers = {f"the answer to {name}": _answer(client, *x) for name, x in _CALLS.items()}
        return _routes(app) | answers | {"metrics": _metrics(client.get("/metrics").text)}


def _routes(app: FastAPI) -> Outline:
    """A route that is another's alias is hidden from OpenAPI, and has no fields here."""
    document = app.openapi()

    def fields(method: str, path: str) -> Outline:
        body = document["paths"].get(path, {}).get(method.lower(), {}).get("requestBody")
        schema = body["content"]["application/json"]["schema"] if body else {}
        return _shape(schema, document["components"]["schemas"]).get("object", {})

    routes = (x for x in app.routes if isinstance(x, Route))
    pairs = sorted((x.path_format, method) for x in routes for method in x.methods or ())
    return {f"{method} {path}": fields(method, path) for path, method in pairs}


def _shape(schema: Schema, named: dict[str, Schema]) -> Outline:
    """A line for each type or constant that it takes, with an object's fields below."""
    shape: Outline = {}
    for each in _alternatives(schema, named):
        if "const" in each or "enum" in each:
            shape |= leaves(map(json.dumps, each.get("enum") or [each["const"]]))
        elif each.get("type") == "array":
            shape.setdefault("array", {}).update(_shape(each.get("items", {}), named))
        elif each.get("type") not in (None, "null"):
            shape[each["type"]] = {
                name
                + f" = {json.dumps(field.get('default'))}" * ("default" in field)
                + " [required]" * (name in each.get("required", ())): _shape(field, named)
                for name, field in sorted(each.get("properties", {}).items())
            }
    return shape


def _alternatives(schema: Schema, named: dict[str, Schema]) -> Iterator[Schema]:
    for each in schema.get("anyOf", ()):
        yield from _alternatives(each, named)
    yield named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _answer(client: TestClient, path: str, body: Schema | None) -> Outline:
    response = client.get(path) if body is None else client.post(path, json=body)
    events = [x.removeprefix("data: ") for x in response.text.split("\n\n") if "{" in x]
    keys = keys_of(*map(json.loads, events))
    if tops := keys.get("choices", {}).get("logprobs", {}).get("top_logprobs"):
        tops.clear()  # A completion's are tokens.
    return keys


def _metrics(text: str) -> Outline:
    """Not those of the process, which are the Prometheus client's and differ by platform."""
    return leaves(
        " ".join([family.type, sample.name, *map("=".join, sample.labels.items())])
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("opdock_")
    )
