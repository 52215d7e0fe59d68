"""What the responses of OpenAI's chats and completions have in common."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from opdock_llm.model.viewer import length_of
from opdock_llm.server.apis.llama.timings import timings
from opdock_llm.server.apis.options import Choices, Options, TopCount
from opdock_llm.server.deltas import Delta, Finish, Usage
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError, openai_error
from opdock_llm.server.wire import Body
from opdock_llm.server.writer import Json, Prepared, Writer, new_id


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChunkOptions(Options):
    n: Choices = 1
    n_probs: TopCount = 0
    stream_options: StreamOptions = StreamOptions()
    timings_per_token: bool = False


class ChunkWriter(Writer):
    """Writes the fields around the choices. A subclass gives the choices of its route."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    trailer = b"data: [DONE]\n\n"

    def __init__(self, options: ChunkOptions, prepared: Prepared) -> None:
        self.prepared, self._options = prepared, options
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": prepared.model,
        }

    @abstractmethod
    def whole_choice(self, reply: Delta) -> Json: ...

    @abstractmethod
    def opening_choices(self, index: int) -> Iterable[Json]:
        """The choices of the chunks that start a stream."""

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> Iterable[Json]: ...

    def whole(self, replies: Sequence[Sequence[Delta]]) -> bytes:
        """It encodes a choice at a time, since encoding holds the GIL."""
        choices = b",".join(encoded(self.whole_choice(Delta.joined(reply))) for reply in replies)
        head = self._head | self._totals([reply[-1].usage for reply in replies])
        return b'%s,"choices":[%s]}' % (encoded(head)[:-1], choices)

    def opening(self) -> Iterator[Json]:
        for index, params in enumerate(self.prepared.choices):
            usage = Usage(length_of(params.prompt))
            yield from (self._chunk(choice, usage) for choice in self.opening_choices(index))

    def events(self, delta: Delta) -> Iterator[Json]:
        for choice in self.streamed_choices(delta):
            chunk = self._chunk(choice, delta.usage)
            if self._options.timings_per_token or choice["finish_reason"]:
                chunk["timings"] = timings(delta.usage)
            yield chunk

    def closing(self, usages: Sequence[Usage]) -> Iterator[Json]:
        if self._options.stream_options.include_usage:
            yield {**self._head, "choices": [], **self._totals(usages)}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield openai_error(error)

    def _chunk(self, choice: Json, usage: Usage) -> Json:
        chunk, options = {**self._head, "choices": [choice]}, self._options.stream_options
        if options.include_usage:
            wanted = options.continuous_usage_stats
            chunk["usage"] = _usage([usage], usage.completion_tokens) if wanted else None
        return chunk

    def _totals(self, usages: Sequence[Usage]) -> Json:
        firsts = usages[:: self._options.n]  # A prompt counts once.
        total = _usage(firsts, sum(usage.completion_tokens for usage in usages))
        return {"usage": total, "timings": timings(usages[0])}


def finish_reason(finish: Finish | None) -> str | None:
    if finish is None:
        return None
    if finish.cut_short:
        return "length"
    return "tool_calls" if finish.reason == "tool_calls" else "stop"


def _usage(prompts: Sequence[Usage], completion_tokens: int) -> Json:
    prompt_tokens = sum(each.prompt_tokens for each in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }
