"""`/health` and `/metrics`."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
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
