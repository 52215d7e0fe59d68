"""The router's own routes. Any other request goes to the model that it names."""

import asyncio
import json
import socket
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from ssl import SSLContext
from typing import Any

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from opdock_llm.server.apis.openai.models import architecture, identity
from opdock_llm.server.app import declared_app
from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError, log
from opdock_llm.server.gate import guarded
from opdock_llm.server.listening import Server
from opdock_llm.server.logs import MODEL_NAME
from opdock_llm.server.router.catalog import Catalog, Entry
from opdock_llm.server.router.child import Child
from opdock_llm.server.router.pool import Pool
from opdock_llm.server.router.relay import Relay
from opdock_llm.server.service import Settings

_SWITCH = {"true": True, "1": True, "false": False, "0": False}
_SUCCESS = {"success": True}


def route(
    catalog: Catalog,
    read_again: Callable[[], Catalog],
    listener: socket.socket,
    settings: Settings,
    tls: SSLContext | None,
    *,
    most: int,
    autoload: bool,
) -> None:
    """Answer requests until SIGTERM or SIGINT, and then those that are in flight."""
    pool = Pool(catalog, most, partial(Child, key_count=len(settings.api_keys) or 1))
    app = guarded(Router(pool, read_again, most, autoload), settings.api_keys, images=True)
    server = Server(app, listener, settings, tls)

    async def run() -> None:
        with server.capture_signals():
            listener.listen()
            log.info("models: %s", ", ".join(entry.name for entry in catalog.entries) or "none")
            server.announce()
            try:
                pool.load_startup_models()
                await server.serve([listener])
            finally:
                await pool.close()

    asyncio.run(run())


class Router:
    def __init__(
        self, pool: Pool, read_again: Callable[[], Catalog], most: int, autoload: bool
    ) -> None:
        self._pool, self._read_again, self._autoload = pool, read_again, autoload
        self._created, self._reading = int(time.time()), asyncio.Lock()
        self._declared = declared_app()
        self._routes = [route for route in self._declared.routes if isinstance(route, Route)]
        self._props = {
            "role": "router",
            "max_instances": most,
            "models_autoload": autoload,
            "build_info": f"opdock {version('opdock')}",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        match request.method, path:
            case "GET" | "HEAD", "/health" | "/v1/health":
                return json_response({"status": "ok"})
            case "GET", "/props" if not request.query_params.get("model"):
                return json_response(self._props)
            case "GET", "/openapi.json":
                return json_response(await asyncio.to_thread(self._declared.openapi))
            case "GET", "/models" | "/v1/models":
                if _switch(request, "reload", default=False):
                    await self._reload()
                cards = [*map(self._card, self._pool.catalog.entries)]
                return json_response({"object": "list", "data": cards})
            case "GET", _ if path.startswith("/v1/models/"):
                return json_response(self._card(self._find(path.removeprefix("/v1/models/"), 404)))
            case "POST", "/models/load":
                await self._load(await self._named(request, 404))
                return json_response(_SUCCESS)
            case "POST", "/models/unload":
                await self._unload(await self._named(request, 400))
                return json_response(_SUCCESS)
            case _, "/models/load" | "/models/unload":
                raise ApiError(405, f"{path} takes a POST", headers={"Allow": "POST"})
            case _, "/models" | "/v1/models" | "/health" | "/v1/health":
                raise ApiError(405, f"{path} takes a GET", headers={"Allow": "GET"})
        self._check_route(request.method, path)
        may_load = _switch(request, "autoload", default=self._autoload)
        entry = await self._named(request, 400)
        return Relay(self._pool, entry.name, await request.body(), may_load=may_load)

    def _check_route(self, method: str, path: str) -> None:
        """Clients probe for other servers' routes, and no model should be swapped for that."""
        found = (route for route in self._routes if route.path_regex.fullmatch(path))
        if not (methods := sorted({each for route in found for each in route.methods or ()})):
            raise ApiError(404, f"there is no route {path!r:.80}")
        if method not in methods:
            allowed = ", ".join(methods)
            raise ApiError(405, f"{path:.80} takes {allowed}", headers={"Allow": allowed})

    async def _named(self, request: Request, status: int) -> Entry:
        """The model that a request names. `status` is for a name that is not on the list."""
        name = _model_in(await request.body()) or request.query_params.get("model")
        if not name:
            how = "give `model` in the body, or in the query; /models lists the names"
            raise ApiError(400, f"the model name is missing: {how}", param="model")
        entry = self._find(name, status)
        request.scope[MODEL_NAME] = entry.name
        return entry

    def _find(self, name: str, status: int) -> Entry:
        if entry := self._pool.catalog.find(name):
            return entry
        cause = f"model {name[:80]!r} not found; /models lists the names"
        raise ApiError(status, cause, param="model", code="model_not_found")

    async def _load(self, entry: Entry) -> None:
        if (instance := self._pool.instances.get(entry.name)) and not instance.leaving:
            raise ApiError(400, f"model {entry.name!r} is already running", param="model")
        await self._pool.load(entry.name)

    async def _unload(self, entry: Entry) -> None:
        if instance := self._pool.instances.get(entry.name):
            self._pool.unload(instance)
            if not instance.requests:
                await instance.gone.wait()
        elif entry.name in self._pool.sleeping:
            self._pool.sleeping.remove(entry.name)
        else:
            raise ApiError(400, f"model {entry.name!r} is not running", param="model")

    async def _reload(self) -> None:
        async with self._reading:
            self._pool.replace_catalog(await asyncio.to_thread(self._read_again))

    def _card(self, entry: Entry) -> dict[str, Any]:
        instance = self._pool.instances.get(entry.name)
        absent = "sleeping" if entry.name in self._pool.sleeping else "unloaded"
        status: dict[str, Any] = {
            "value": absent if not instance else "loaded" if instance.ready else "loading",
            "args": ["opdock", "serve", *entry.arguments],
        }
        if entry.name in self._pool.exit_codes:
            status |= {"failed": True, "exit_code": self._pool.exit_codes[entry.name]}
        return {
            "architecture": architecture(
                sees_images=entry.sees_images, generates=entry.generates, embeds=entry.embeds
            ),
            **((instance and instance.card) or {}),
            **identity(entry.name, self._created),
            "aliases": entry.aliases,
            "tags": entry.tags,
            "source": entry.source,
            "status": status,
        }


def _model_in(body: bytes) -> str | None:
    try:
        fields = json.loads(body or b"{}")
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):  # Such as the list that `/lora-adapters` takes.
        return None
    if not isinstance(name := fields.get("model"), str | None):
        raise ApiError(400, "model must be a string", param="model")
    return name


def _switch(request: Request, name: str, *, default: bool) -> bool:
    if (value := request.query_params.get(name, "").lower()) and value not in _SWITCH:
        raise ApiError(400, f"{name} must be true or false", param=name)
    return _SWITCH.get(value, default)
