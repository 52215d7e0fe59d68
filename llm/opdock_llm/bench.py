"""Tokens per second, on random tokens, with no tokenizer and no sampling."""

import random
import statistics
import time
import warnings

from opdock import OutOfMemoryError, format_bytes
from opdock_llm.batch import Feed
from opdock_llm.decoder import Decoder
from opdock_llm.pages import Sequence

_WARM_UP_TOKENS = 8


def measure(
    decoder: Decoder, *, prompt: int, gen: int, depth: int, parallel: int, runs: int
) -> dict[str, float]:
    """The median `prefill` rate of one sequence and `decode` rate of all, after `depth` tokens."""

    def tokens(count: int) -> list[int]:
        return random.choices(range(decoder.architecture.vocab_size), k=count)

    def deepened(sequence: Sequence) -> Sequence:
        if len(sequence.tokens) < depth:
            decoder.extend(sequence, tokens(depth - len(sequence.tokens)))
        return sequence

    def prefill() -> float:
        sequence, new = deepened(decoder.fork(bases[0], depth)), tokens(prompt)
        began = time.perf_counter()
        decoder.extend(sequence, new)
        seconds = time.perf_counter() - began
        decoder.release(sequence)
        return prompt / seconds

    def decode() -> float:
        sequences = [deepened(decoder.fork(base, depth)) for base in bases]
        steps = [[Feed(sequence, tokens(1)) for sequence in sequences] for _ in range(gen)]
        began = time.perf_counter()
        for feeds in steps:
            decoder.step(feeds)
        seconds = time.perf_counter() - began
        for sequence in sequences:
            decoder.release(sequence)
        return gen * parallel / seconds

    if (longest := depth + max(prompt, gen)) > (context := decoder.architecture.context_length):
        warnings.warn(f"{longest} tokens exceed the model's context of {context}", stacklevel=2)
    cache = decoder.pool.token_bytes * max(parallel * (depth + gen), parallel * depth + prompt)
    decoder.load()
    info = decoder.scheduler.devices[0].info
    if cache > info.free_memory:
        raise OutOfMemoryError(
            f"this run needs {format_bytes(cache)} of KV cache, "
            f"but {format_bytes(info.free_memory)} is free on {info.name}"
        )
    decoder.all_logits(tokens(_WARM_UP_TOKENS))
    bases = [deepened(Sequence()) for _ in range(parallel)]
    works = [work for work, count in ((prefill, prompt), (decode, gen)) if count]
    rates = [[work() for work in works] for _ in range(runs)]
    for base in bases:
        decoder.release(base)
    medians = (round(statistics.median(column), 1) for column in zip(*rates, strict=True))
    return {work.__name__: rate for work, rate in zip(works, medians, strict=True)}
