"""`/tokenize` and `/detokenize`."""

from typing import Any

from fastapi import FastAPI, Response

from opdock_llm.server import unsupported
from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service
from opdock_llm.server.wire import Body, Some, Token

MAX_TOKENIZED = 2 << 20
"""Characters for `/tokenize`, and tokens for `/detokenize`."""


class TokenizeBody(Body):
    refused = unsupported.TOKENIZE

    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Some[Token]


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        def described(token: int) -> dict[str, Any]:
            text = (data := service.spelled(token)).decode(errors="replace")
            return {"id": token, "piece": text if text.encode() == data else [*data]}

        _check_length(len(body.content), "content")
        ids = service.tokenizer.encode(
            body.content, add_special=body.add_special, parse_special=body.parse_special
        )
        known = {id: described(id) if body.with_pieces else id for id in set(ids)}
        return json_response({"tokens": [known[id] for id in ids]})

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        _check_length(len(body.tokens), "tokens")
        service.check_known(max(body.tokens, default=0), "tokens")
        return json_response({"content": service.detokenize(body.tokens)})


def _check_length(length: int, param: str) -> None:
    if length > MAX_TOKENIZED:
        raise ApiError(413, f"{param} may be at most {MAX_TOKENIZED:,} long", param=param)
