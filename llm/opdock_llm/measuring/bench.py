"""Tokens per second, on random tokens, with no tokenizer and no sampling."""

import random
import statistics
import time
import warnings

from opdock import OutOfMemoryError, format_bytes
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner

_WARM_UP_TOKENS = 8


def measure(
    runner: ModelRunner, *, prompt: int, gen: int, depth: int, parallel: int, runs: int
) -> dict[str, float]:
    """The median `prefill` rate of one sequence and `decode` rate of all, after `depth` tokens."""

    def tokens(count: int) -> list[int]:
        return random.choices(range(runner.architecture.vocab_size), k=count)

    def prefill() -> float:
        sequence, new = cache.fork(bases[0]), tokens(prompt)
        began = time.perf_counter()
        runner.extend(sequence, new)
        seconds = time.perf_counter() - began
        cache.release(sequence)
        return prompt / seconds

    def decode() -> float:
        sequences = list(map(cache.fork, bases))
        steps = [[Feed(sequence, tokens(1)) for sequence in sequences] for _ in range(gen)]
        began = time.perf_counter()
        for feeds in steps:
            runner.step(feeds)
        seconds = time.perf_counter() - began
        for sequence in sequences:
            cache.release(sequence)
        return gen * parallel / seconds

    cache, longest = runner.cache, depth + max(prompt, gen)
    needed = cache.budget.footprint(depth + gen, parallel) + cache.budget.footprint(longest)
    if needed > cache.budget.total:
        raise OutOfMemoryError(
            f"this run needs {format_bytes(needed)} of KV cache, "
            f"but {format_bytes(cache.budget.total)} is safely free"
        )
    if longest > (context := runner.architecture.context_length):
        warnings.warn(f"{longest} tokens exceed the model's context of {context}", stacklevel=2)
    runner.load()
    runner.extend(warm := runner.cache.begin(), tokens(_WARM_UP_TOKENS))
    cache.release(warm)
    bases = [runner.cache.begin() for _ in range(parallel)]
    for base in bases if depth else ():
        runner.extend(base, tokens(depth))
    works = [work for work, count in ((prefill, prompt), (decode, gen)) if count]
    rates = [[work() for work in works] for _ in range(runs)]
    for base in bases:
        cache.release(base)
    medians = (round(statistics.median(column), 1) for column in zip(*rates, strict=True))
    return {work.__name__: rate for work, rate in zip(works, medians, strict=True)}
