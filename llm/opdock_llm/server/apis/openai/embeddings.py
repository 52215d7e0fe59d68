"""`/v1/embeddings`, and llama-server's `/embeddings`, which has a list of rows for each input."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Response
from pydantic import Field

from opdock import InputError
from opdock.backend import Array
from opdock_llm.modeling.pooling import Pooler
from opdock_llm.server import unsupported
from opdock_llm.server.embedding import MAX_INPUTS, Embedding
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service
from opdock_llm.server.wire import Body, LoraScales
from opdock_llm.tokenizer import Pair

MAX_VALUES = 1 << 24
"""In one answer. With no pooling there is a row of them for each token."""


class EmbeddingBody(Body):
    refused = unsupported.EMBEDDING

    model: str | None = None
    input: str | list[Any] | None = None
    content: str | list[Any] | None = None
    """llama-server's name for `input`."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    embd_normalize: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    truncate: bool = False
    lora: LoraScales = []


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        return _embedding(service, body, is_openai=body.input is not None)

    @app.post("/embeddings")
    @app.post("/embedding")
    async def rows(body: EmbeddingBody) -> Response:
        return _embedding(service, body, is_openai=False)


def _embedding(service: Service, body: EmbeddingBody, *, is_openai: bool) -> Response:
    embedder, pooling = service.model.embedder, service.model.embedder.pooling
    if not service.embeds:
        how = "serve it with --embeddings, or with `embeddings = true` in a router's preset"
        raise ApiError(501, f"the model's files name no pooling; {how}")
    param, inputs = ("content", body.content) if body.input is None else ("input", body.input)
    if inputs is None or inputs == []:
        raise ApiError(400, "input must have at least one text or token", param="input")
    if isinstance(inputs, list) and len(inputs) > MAX_INPUTS and type(inputs[0]) is not int:
        raise ApiError(400, f"a request may have at most {MAX_INPUTS:,} inputs", param=param)
    if (by_token := pooling.modes == ("none",)) and is_openai:
        raise ApiError(400, "with --pooling none there is a row for each token; use /embeddings")
    finish = embedder.vectors(body.dimensions, body.embd_normalize)

    def encode() -> list[Pair]:
        texts = embedder.encode(inputs, truncate=body.truncate)
        rows = sum(len(text.ids) for text in texts) if by_token else len(texts)
        if rows * pooling.size > MAX_VALUES:
            raise InputError(f"an answer may have at most {MAX_VALUES:,} values; send fewer inputs")
        return texts

    def shown(row: Array) -> Any:
        if body.encoding_format == "float":
            return row.tolist()
        return base64.b64encode(row.astype("<f4").tobytes()).decode()

    def item(index: int, pooler: Pooler) -> bytes:
        """Encoding holds the GIL, so the engine runs between two items."""
        rows = [*map(shown, finish(pooler))]
        fields = {"object": "embedding", "embedding": rows[0]} if is_openai else {"embedding": rows}
        return encoded({"index": index, **fields})

    def write(poolers: Sequence[Pooler], tokens: int) -> bytes:
        data = b"[%b]" % b",".join(item(*each) for each in enumerate(poolers))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        rest = {"object": "list", "model": body.model or service.settings.names[0], "usage": usage}
        return b'%b,"data":%b}' % (encoded(rest)[:-1], data) if is_openai else data

    lora = service.lora_scales(body.lora)
    return Embedding(service, encode, write, param=param, lora=lora, ranks=False)
