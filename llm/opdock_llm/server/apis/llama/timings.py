"""llama-server's `timings`, which its responses have in OpenAI's API too."""

from opdock_llm.server.deltas import Usage


def timings(usage: Usage) -> dict[str, float]:
    fields: dict[str, float] = {"cache_n": usage.cached_tokens}
    computed, sampled = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    for phase, count, timed, seconds in (
        ("prompt", computed, computed, usage.prompt_seconds),
        # The first token comes with the prompt, so it is no part of the reply's rate.
        ("predicted", sampled, max(sampled - 1, 0), usage.reply_seconds),
    ):
        fields |= {
            f"{phase}_n": count,
            f"{phase}_ms": 1000 * seconds,
            f"{phase}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
            f"{phase}_per_second": timed / seconds if seconds else 0.0,
        }
    if usage.drafted:
        fields |= {"draft_n": usage.drafted, "draft_n_accepted": usage.accepted}
    return fields
