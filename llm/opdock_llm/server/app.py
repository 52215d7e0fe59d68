"""The application: every route, behind the gate."""

from importlib.metadata import version
from typing import cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from opdock_llm.server.apis import monitoring
from opdock_llm.server.apis.anthropic import messages
from opdock_llm.server.apis.llama import completion, lora, properties, rerank, tokens
from opdock_llm.server.apis.openai import chat, completions, embeddings, models, responses
from opdock_llm.server.errors import ApiError, error_response
from opdock_llm.server.gate import Gate
from opdock_llm.server.service import Service

_ROUTES = (
    chat.add_routes,
    completions.add_routes,
    responses.add_routes,
    models.add_routes,
    messages.add_routes,
    completion.add_routes,
    properties.add_routes,
    tokens.add_routes,
    embeddings.add_routes,
    rerank.add_routes,
    lora.add_routes,
    monitoring.add_routes,
)


def create_app(service: Service) -> FastAPI:
    app = _with_routes(service)
    sees = service.prompter.viewer.encoder is not None
    app.add_middleware(Gate, api_keys=service.settings.api_keys, images=sees)
    # The gate decides which pages may call. This only lets them read what it answers.
    app.add_middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
    )
    return app


def declared_app() -> FastAPI:
    """A model's server, for its routes and its schema, and never to call."""
    return _with_routes(cast(Service, None))  # A route uses its service only when it is called.


def _with_routes(service: Service) -> FastAPI:
    app = FastAPI(
        title="opdock",
        version=version("opdock"),
        docs_url=None,  # Those pages load scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        responses={"4XX": {"description": "An error, in the form of the route's API"}},
    )
    for add_routes in _ROUTES:
        add_routes(app, service)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        routes = ", ".join(request.app.openapi()["paths"])
        error = ApiError(404, f"there is no route {path!r:.80}; there are {routes}")
    return error_response(error, path)
