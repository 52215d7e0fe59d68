"""What a model predicts for the second half of a chunk, a few rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from opdock import InputError
from opdock.backend import Array
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner


def scored(chunk: Sequence[int]) -> Sequence[int]:
    """The tokens that count. Each has at least half a chunk before it."""
    return chunk[len(chunk) // 2 + 1 :]


def predictions(runner: ModelRunner, chunk: Sequence[int], bos: int | None) -> Iterator[Array]:
    """The log-probabilities for each `scored` token. `bos` takes the place of the first token."""
    tokens, first = [chunk[0] if bos is None else bos, *chunk[1:-1]], len(chunk) // 2
    if (highest := max(*tokens, chunk[-1])) >= (size := runner.architecture.vocab_size):
        raise InputError(f"the text has the token {highest}, and the model has only {size}")
    sequence, plan = runner.cache.begin(), runner.plan
    for start in range(0, first, plan.chunk):
        runner.step([Feed(sequence, tokens[start : min(start + plan.chunk, first)], 0)])
    for start in range(first, len(tokens), plan.max_logit_rows):
        fed = tokens[start : start + plan.max_logit_rows]
        for logits in runner.step([Feed(sequence, fed, len(fed))]):
            shifted = logits - logits.max()
            yield shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    runner.cache.release(sequence)
