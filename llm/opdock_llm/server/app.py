"""The routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from opdock_llm.server import wire
from opdock_llm.server.chats import Chat
from opdock_llm.server.completions import Completion
from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError, explained
from opdock_llm.server.gate import Gate
from opdock_llm.server.service import Service
from opdock_llm.tokenizer import TextStream

MAX_TOKENIZED = 2 << 20
"""Characters for `/tokenize`, and tokens for `/detokenize`."""


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="opdock",
        version=version("opdock"),
        docs_url=None,  # Those pages load scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        responses={"4XX": {"description": "An error, in OpenAI's shape"}},
    )
    sees = service.prompter.viewer.encoder is not None
    app.add_middleware(Gate, api_keys=service.settings.api_keys, images=sees)
    # The gate decides which pages may call. This only lets them read what it answers.
    app.add_middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
    )

    def card(name: str) -> dict[str, Any]:
        meta = {"n_ctx": service.engine.context_length, "n_vocab": service.model.vocab_size}
        described = {"object": "model", "created": service.created, "owned_by": "opdock"}
        return {"id": name, **described, "meta": meta}

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions", include_in_schema=False)
    async def chat(request: wire.ChatRequest) -> Response:
        return Chat(service, request)

    @app.post("/v1/completions")
    async def complete(request: wire.CompletionRequest) -> Response:
        return Completion(service, request)

    @app.get("/v1/models")
    @app.get("/models", include_in_schema=False)
    async def models() -> Response:
        return json_response({"object": "list", "data": [*map(card, service.settings.names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.settings.names:
            raise ApiError(404, f"there is no model {name!r:.80}", code="model_not_found")
        return json_response(card(name))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/v1/health", include_in_schema=False)
    async def health() -> Response:
        if service.engine.lost:
            raise ApiError(503, "a device is lost, so the server must be started again")
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/tokenize")
    def tokenize(request: wire.TokenizeRequest) -> Response:
        def described(token: int) -> dict[str, Any]:
            text = (data := service.spelled(token)).decode(errors="replace")
            return {"id": token, "piece": text if text.encode() == data else [*data]}

        _check_length(len(request.content), "content")
        ids = service.tokenizer.encode(
            request.content, add_special=request.add_special, parse_special=request.parse_special
        )
        known = {id: described(id) if request.with_pieces else id for id in set(ids)}
        return json_response({"tokens": [known[id] for id in ids]})

    @app.post("/detokenize")
    def detokenize(request: wire.DetokenizeRequest) -> Response:
        _check_length(len(request.tokens), "tokens")
        service.check_known(max(request.tokens, default=0), "tokens")
        text = TextStream(service.spelled, strip_space=service.vocabulary.space_prefix)
        return json_response({"content": "".join(map(text.push, request.tokens)) + text.flush()})

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        routes = ", ".join(request.app.openapi()["paths"])
        error = ApiError(
            404, f"there is no route {request.scope['path']!r:.80}; there are {routes}"
        )
    return explained(error).response


def _check_length(length: int, param: str) -> None:
    if length > MAX_TOKENIZED:
        raise ApiError(413, f"{param} may be at most {MAX_TOKENIZED:,} long", param=param)
