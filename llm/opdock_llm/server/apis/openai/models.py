"""`/v1/models`."""

from typing import Any

from fastapi import FastAPI, Response

from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service


def architecture(*, sees_images: bool) -> dict[str, list[str]]:
    inputs = ["text", "image"] if sees_images else ["text"]
    return {"input_modalities": inputs, "output_modalities": ["text"]}


def add_routes(app: FastAPI, service: Service) -> None:
    def card(name: str) -> dict[str, Any]:
        meta = {"n_ctx": service.engine.context_length, "n_vocab": service.model.vocab_size}
        described = {"object": "model", "created": service.created, "owned_by": "opdock"}
        modalities = architecture(sees_images=service.prompter.viewer.encoder is not None)
        return {"id": name, **described, "meta": meta, "architecture": modalities}

    @app.get("/v1/models")
    @app.get("/models", include_in_schema=False)
    async def models() -> Response:
        return json_response({"object": "list", "data": [*map(card, service.settings.names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.settings.names:
            raise ApiError(404, f"there is no model {name!r:.80}", code="model_not_found")
        return json_response(card(name))
