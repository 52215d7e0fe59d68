"""`/props`, `/slots` and `/apply-template`: what the server is, does, and would show the model."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from opdock_llm.engine.sampling import SETTINGS, Sampling
from opdock_llm.server.admission import Inspection
from opdock_llm.server.apis.llama.completion_body import MEDIA_MARKER, NO_SEED
from opdock_llm.server.apis.openai.chat_body import ChatBody
from opdock_llm.server.chat_prompt import ChatPrompt
from opdock_llm.server.encoding import json_response
from opdock_llm.server.errors import ApiError
from opdock_llm.server.gate import KEY_INDEX
from opdock_llm.server.generation import Generation
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json


def add_routes(app: FastAPI, service: Service) -> None:
    build = f"opdock {version('opdock')}"

    @app.get("/props")
    async def props() -> Response:
        return json_response(_props(service) | {"build_info": build})

    @app.get("/slots")
    async def slots(request: Request, fail_on_no_slot: str = "") -> Response:
        if not service.settings.slots:
            raise ApiError(501, "this server was started with --no-slots")
        listed = _slots(service, request.scope[KEY_INDEX])
        if fail_on_no_slot and all(slot["is_processing"] for slot in listed):
            raise ApiError(503, "no slot is available")
        return json_response(listed)

    @app.post("/apply-template")
    async def apply_template(body: ChatBody) -> Response:
        def answer(prompt: ChatPrompt) -> Json:
            bos = service.vocabulary.bos  # `/completion` would add it.
            return {"prompt": prompt.text().removeprefix(bos.text if bos and bos.added else "")}

        chat = body.chat().with_images_as(lambda _: {"type": "text", "text": MEDIA_MARKER})
        return Inspection(service, chat, answer)


def sampling_fields(sampling: Sampling, max_tokens: int) -> Json:
    """The numbers that steer a reply. They hold no text of a request."""
    return {
        "seed": NO_SEED if sampling.seed is None else sampling.seed,
        **{name: getattr(sampling, name) for name in SETTINGS},
        "max_tokens": max_tokens,
        "n_predict": max_tokens,
    }


def _props(service: Service) -> Json:
    settings, engine, template = service.settings, service.engine, service.template
    sampling = service.model.planned.sampling_defaults.under(settings.sampling)
    if settings.samplers:
        sampling = sampling.with_only(settings.samplers)
    defaults = {"params": sampling_fields(sampling, settings.max_tokens)}
    bos, eos = service.vocabulary.bos, service.vocabulary.eos
    sees = service.prompter.viewer.encoder is not None
    return {
        "default_generation_settings": defaults | {"n_ctx": engine.context_length},
        "total_slots": engine.parallel,
        "model_alias": settings.names[0],
        "model_path": settings.names[0],  # Clients show it, and need not know the server's folders.
        "modalities": {"vision": sees, "video": False, "audio": False},
        "media_marker": MEDIA_MARKER,
        "endpoint_slots": settings.slots,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "ui": settings.chat_page,
        "chat_template": template.source,
        **({"chat_template_tool_use": template.tool_source} if template.tool_source else {}),
        "bos_token": bos.text if bos else "",
        "eos_token": eos.text if eos else "",
        "is_sleeping": False,
    }


def _slots(service: Service, key_index: int | None) -> list[Json]:
    """A slot for each request that may run at once. Another key's shows only that it is busy."""
    engine = service.engine
    running = [(each, key) for each, key in service.generations.items() if each.is_running]
    idle = {"n_ctx": engine.context_length, "speculative": engine.drafts, "is_processing": False}
    slots: list[Json] = [{"id": id, **idle} for id in range(engine.parallel)]
    for slot, (generation, key) in zip(slots, running, strict=False):
        slot["is_processing"] = True
        if key == key_index:
            slot |= _progress(generation)
    return slots


def _progress(generation: Generation) -> Json:
    usage, params = generation.usage, generation.params
    decoded = usage.completion_tokens
    next_token = {"has_next_token": True, "n_remain": params.max_tokens - decoded}
    return {
        "n_prompt_tokens": usage.prompt_tokens,
        "n_prompt_tokens_cache": usage.cached_tokens,
        "params": sampling_fields(params.sampler.sampling, params.max_tokens),
        "next_token": [next_token | {"n_decoded": decoded}],
    }
