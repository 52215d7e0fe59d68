"""`/v1/models`."""

from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Response

from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service


def identity(name: str, created: int) -> dict[str, Any]:
    """The fields that OpenAI's clients read of a model, and those that Anthropic's do."""
    openai = {"id": name, "object": "model", "created": created, "owned_by": "opdock"}
    date = datetime.fromtimestamp(created, UTC).isoformat()
    anthropic = {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
    return openai | anthropic


def architecture(*, sees_images: bool, generates: bool, embeds: bool) -> dict[str, list[str]]:
    return {
        "input_modalities": ["text"] + ["image"] * sees_images,
        "output_modalities": ["text"] * generates + ["embeddings"] * embeds,
    }


def add_routes(app: FastAPI, service: Service) -> None:
    def card(name: str) -> dict[str, Any]:
        meta = {"n_ctx": service.engine.context_length, "n_vocab": service.model.vocab_size}
        modalities = architecture(
            sees_images=service.prompter.viewer.encoder is not None,
            generates=service.model.planned.parts.architecture.generates,
            embeds=service.embeds,
        )
        return identity(name, service.created) | {"meta": meta, "architecture": modalities}

    @app.get("/v1/models")
    @app.get("/models", include_in_schema=False)
    async def models() -> Response:
        return json_response({"object": "list", "data": [*map(card, service.settings.names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.settings.names:
            raise ApiError(404, f"there is no model {name!r:.80}", code="model_not_found")
        return json_response(card(name))
