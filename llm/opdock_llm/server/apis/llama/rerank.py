"""`/v1/rerank` and its aliases: Jina's form with `documents`, or TEI's with `texts`."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import Field

from opdock_llm.modeling.pooling import Pooler
from opdock_llm.server import unsupported
from opdock_llm.server.embedding import MAX_INPUTS, Embedding
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service
from opdock_llm.server.wire import Body, LoraScales, Some


class Document(Body):
    refused = unsupported.DOCUMENT

    text: str


Documents = Annotated[Some[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]


class RerankBody(Body):
    refused = unsupported.RERANK

    model: str | None = None
    query: str | Document
    documents: Documents | None = None
    texts: Documents | None = None
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool = False
    return_text: bool = False
    truncate: bool = False
    lora: LoraScales = []


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/rerank")
    @app.post("/v1/reranking")
    @app.post("/rerank")
    @app.post("/reranking")
    async def rerank(body: RerankBody) -> Response:
        embedder, is_tei = service.model.embedder, body.documents is None
        if not embedder.pooling.classifier:
            raise ApiError(501, "the model is no reranker: it has no classifier for one score")
        if not (given := body.documents or body.texts):
            raise ApiError(400, "documents must be a list of texts", param="documents")
        query, *documents = (x if isinstance(x, str) else x.text for x in (body.query, *given))

        def result(index: int, score: float) -> dict[str, Any]:
            if is_tei:
                shown = {"text": documents[index]} if body.return_text else {}
                return {"index": index, "score": score, **shown}
            document = {"document": {"text": documents[index]}} if body.return_documents else {}
            return {"index": index, "relevance_score": score, **document}

        def write(poolers: Sequence[Pooler], tokens: int) -> bytes:
            ranked = sorted(enumerate(map(embedder.score, poolers)), key=lambda each: -each[1])
            results = [result(*each) for each in ranked[: body.top_n]]
            answer = {"object": "list", "model": body.model or service.settings.names[0]}
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return encoded(results if is_tei else {**answer, "usage": usage, "results": results})

        return Embedding(
            service,
            lambda: embedder.encode_pairs(query, documents, truncate=body.truncate),
            write,
            param="texts" if is_tei else "documents",
            lora=service.lora_scales(body.lora),
            ranks=True,
        )
