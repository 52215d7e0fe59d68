"""From texts to vectors, and from a query and its documents to scores."""

import functools
from collections import abc, deque
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError
from opdock.backend import Array
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.request import Request
from opdock_llm.model.loading import PlannedModel
from opdock_llm.model.rerank_prompt import RerankPrompt
from opdock_llm.model.viewer import TooLongError
from opdock_llm.modeling.lora import Choice
from opdock_llm.modeling.pooling import Pooler, Stage, checked_norm, normalized
from opdock_llm.tokenizer import Pair

Text: TypeAlias = str | abc.Sequence[int] | NDArray[np.integer[Any]]
"""Text, or its token ids with any that must open and close it."""

_CHARACTERS_PER_TOKEN = 32
"""Few texts have more, so a longer text is first tried in part, and may be refused by that."""


class Embedder:
    """Checks and encodes all inputs first, so a bad one costs no step. Then each is a request."""

    def __init__(self, planned: PlannedModel, engine: Engine) -> None:
        assert planned.parts.pooling
        self.pooling, self._parts = planned.parts.pooling, planned.parts
        self._prompter, self._engine = planned.prompter, engine
        asked = planned.plan.model.budget.limits.context or self.pooling.max_length
        self.longest = min(engine.context_length, asked or engine.context_length)
        """The most tokens in an input."""
        self.window = 2 * engine.parallel
        """How many inputs a caller queues at once. That fills the steps, and lets others in."""

    def embed(
        self,
        inputs: Text | abc.Sequence[Text],
        *,
        dimensions: int | None,
        truncate: bool,
        lora: Choice | None,
    ) -> NDArray[np.float32]:
        finish = self.vectors(dimensions)
        size = dimensions or min(self.pooling.dimensions or self.pooling.size, self.pooling.size)
        results = self._results(self.encode(inputs, truncate=truncate), lora, ranks=False)
        return np.concatenate([np.empty((0, size), np.float32), *map(finish, results)])

    def rerank(
        self, query: str, documents: abc.Sequence[str], *, truncate: bool, lora: Choice | None
    ) -> NDArray[np.float32]:
        pairs = self.encode_pairs(query, documents, truncate=truncate)
        return np.array([*map(self.score, self._results(pairs, lora, ranks=True))], np.float32)

    def encode(self, inputs: Text | abc.Sequence[Text], *, truncate: bool) -> list[Pair]:
        listed: Any = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
        if not isinstance(listed, str | list | tuple):
            raise InputError(f"inputs are texts or lists of token ids, not {inputs!r:.40}")
        if isinstance(listed, str) or (listed and isinstance(listed[0], int | np.integer)):
            listed = [listed]
        return [self._single(f"input {at}", each, truncate) for at, each in enumerate(listed)]

    def encode_pairs(
        self, query: str, documents: abc.Sequence[str], *, truncate: bool
    ) -> list[Pair]:
        if not self.pooling.classifier:
            raise InputError("the model is no reranker: it has no classifier that gives one score")
        if not isinstance(query, str):
            raise InputError(f"the query must be text, not {query!r:.40}")
        if not isinstance(documents, list | tuple):
            raise InputError(f"documents must be a list of texts, not {documents!r:.40}")
        causal, pairs = self._parts.architecture.causal, []
        own = self._ids(
            "the query", ("" if causal else self.pooling.prefix) + query, truncate=False
        )
        for at, document in enumerate(documents):
            name = f"document {at}"
            if not isinstance(document, str):
                raise InputError(f"{name} must be text, not {document!r:.40}")
            ids = self._ids(name, document, truncate=truncate)
            name += ", with the query,"
            if causal:
                pairs.append(self._prompted(name, query, document, ids, truncate))
            else:
                template = self._prompter.vocabulary.pair
                others = len(template.join(own, []).ids)
                pairs.append(template.join(own, self._fitted(name, ids, others, truncate)))
        return pairs

    def submit(
        self,
        text: Pair,
        lora: Choice | None = None,
        *,
        ranks: bool,
        listener: abc.Callable[[Request], None] | None = None,
    ) -> tuple[Request, Pooler]:
        """Queue one input. Once the request has finished with no error, the pooler has a result."""
        scored_by = "last" if self._parts.architecture.causal else "cls"
        pooler = Pooler((scored_by,) if ranks else self.pooling.modes, len(text.ids))
        return self._engine.pool(text.ids, pooler, text.token_types, listener, lora), pooler

    def vectors(
        self, dimensions: int | None, norm: int | None = None
    ) -> abc.Callable[[Pooler], NDArray[np.float32]]:
        """Checks the options, and gives a function from a finished pooler to its rows."""
        pooling = self.pooling
        if pooling.modes == ("rank",):
            raise InputError(
                "the model is loaded as a reranker, which gives scores; "
                "for vectors, choose another pooling (--pooling)"
            )
        if dimensions is not None and (
            type(dimensions) is not int or not 0 < dimensions <= pooling.size
        ):
            raise InputError(f"dimensions must be from 1 to {pooling.size}, not {dimensions!r:.40}")
        size = dimensions or pooling.dimensions
        order = pooling.normalize if norm is None else checked_norm(norm)

        def finish(pooler: Pooler) -> NDArray[np.float32]:
            rows = _through(pooling.stages, _finite(pooler.result()))[:, :size]
            if pooling.modes != ("none",):
                rows = normalized(rows[0], order)[None]
            return rows.astype(np.float32)

        return finish

    def score(self, pooler: Pooler) -> float:
        return float(_through(self.pooling.classifier, _finite(pooler.result()))[0, 0])

    def _results(
        self, texts: list[Pair], lora: Choice | None, *, ranks: bool
    ) -> abc.Iterator[Pooler]:
        queued: deque[tuple[Request, Pooler]] = deque()
        lora = self._engine.lora if lora is None else lora  # It may be set between two inputs.
        try:
            for done in range(len(texts)):
                for text in texts[done + len(queued) : done + self.window]:
                    queued.append(self.submit(text, lora, ranks=ranks))
                list(queued[0][0])  # This runs the steps, and raises the request's error.
                yield queued.popleft()[1]
        finally:
            for request, _ in queued:
                request.cancel()

    def _single(self, name: str, text: Any, truncate: bool) -> Pair:
        if isinstance(text, str):
            ids = self._ids(name, self.pooling.prefix + text, truncate=truncate)
            markers = self._prompter.vocabulary.bos, self._prompter.vocabulary.eos
            before, after = ([each.id] if each and each.added else [] for each in markers)
            return self._joined(name, before, ids, after, truncate)
        ids = text.tolist() if isinstance(text, np.ndarray) else text
        if not isinstance(ids, list | tuple) or not all(map(_is_id, ids)):
            raise InputError(f"{name} must be text or a list of token ids, not {text!r:.40}")
        return self._joined(name, [], [*map(int, ids)], [], truncate)

    def _prompted(
        self, name: str, query: str, document: str, ids: list[int], truncate: bool
    ) -> Pair:
        """A decoder's prompt. A token may span the document's edge, so it is first tried whole."""
        whole = self._prompt.whole(query, document) if len(ids) <= self.longest else None
        if whole and len(whole) <= self.longest:
            return self._joined(name, [], whole, [], truncate)
        before, after = self._prompt.around(query)
        return self._joined(name, before, ids, after, truncate)

    def _ids(self, name: str, text: str, *, truncate: bool) -> list[int]:
        """The tokens of a text. With `truncate`, those far past the limit may be missing."""
        encoder, size = self._prompter.vocabulary.encoder, _CHARACTERS_PER_TOKEN * self.longest
        text = text.lower() if self.pooling.lower_case else text
        while size < len(text):
            if len(ids := encoder(text[:size])) > 2 * self.longest:
                if truncate:
                    return ids
                raise self._too_long(f"{name} has more than", 2 * self.longest)
            size *= 4
        return encoder(text)

    def _joined(
        self, name: str, before: list[int], ids: list[int], after: list[int], truncate: bool
    ) -> Pair:
        ids = self._fitted(name, ids, len(before) + len(after), truncate)
        if not (tokens := [*before, *ids, *after]):
            raise InputError(f"{name} is empty")
        return Pair(tokens, [])

    def _fitted(self, name: str, ids: list[int], others: int, truncate: bool) -> list[int]:
        """The ids that fit an input beside so many `others`."""
        room, size = self.longest - others, self._parts.architecture.vocab_size
        if len(ids) > room and not (truncate and room > 0):
            raise self._too_long(f"{name} has", others + len(ids))
        if outside := [id for id in ids[:room] if not 0 <= id < size]:
            raise InputError(f"{name} has token {outside[0]}, outside the vocabulary of {size}")
        return ids[:room]

    def _too_long(self, subject: str, tokens: int) -> TooLongError:
        context = self._parts.architecture.context_length
        advice = f" (-c allows up to {context})" if self.longest < context else ""
        cause = f"{subject} {tokens} tokens, but the limit is {self.longest}{advice}"
        return TooLongError(f"{cause}; shorten it, or set truncate")

    @functools.cached_property
    def _prompt(self) -> RerankPrompt:
        return RerankPrompt(self._parts.file, self._prompter.vocabulary, self.pooling.prefix)


def _is_id(token: object) -> bool:
    return isinstance(token, int | np.integer) and not isinstance(token, bool)


def _through(stages: abc.Sequence[Stage], rows: Array) -> Array:
    for stage in stages:
        rows = np.stack([*map(stage, rows)])
    return rows


def _finite(rows: Array) -> Array:
    if not np.isfinite(rows).all():
        raise OpdockError("the model gave a NaN or an infinity for an input")
    return rows
