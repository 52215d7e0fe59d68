"""`/lora-adapters`: the adapters, and their scales for requests that give none."""

from fastapi import FastAPI, Response

from opdock_llm.server.encoding import json_response
from opdock_llm.server.service import Service
from opdock_llm.server.wire import LoraScales


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/lora-adapters")
    async def adapters() -> Response:
        pairs = zip(service.model.planned.parts.adapters.paths, service.engine.lora, strict=True)
        listed = [{"id": id, "path": path, "scale": x} for id, (path, x) in enumerate(pairs)]
        return json_response(listed)

    @app.post("/lora-adapters")
    async def set_scales(scales: LoraScales) -> Response:
        service.engine.lora = service.lora_scales(scales) if scales else {}
        return json_response({"success": True})
