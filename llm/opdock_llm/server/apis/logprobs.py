"""A token's logprobs, in the form that OpenAI's chats and responses and llama-server share."""

from collections.abc import Iterable

from opdock_llm.server.deltas import Scored
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json


def logprobs(service: Service, scored: Iterable[Scored], *, with_ids: bool = False) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = service.spelled(token)
        fields = {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": [*data]}
        return {"id": token, **fields} if with_ids else fields

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
        for each in scored
    ]
