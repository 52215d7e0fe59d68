"""Tokens per second, on random tokens, with no tokenizer and no sampling."""

import random
import statistics
import time
import warnings

from opdock import OutOfMemoryError, format_bytes
from opdock_llm.engine.decoder import Decoder
from opdock_llm.modeling.batch import Feed

_WARM_UP_TOKENS = 8


def measure(
    decoder: Decoder, *, prompt: int, gen: int, depth: int, parallel: int, runs: int
) -> dict[str, float]:
    """The median `prefill` rate of one sequence and `decode` rate of all, after `depth` tokens."""

    def tokens(count: int) -> list[int]:
        return random.choices(range(decoder.architecture.vocab_size), k=count)

    def prefill() -> float:
        sequence, new = memory.fork(bases[0]), tokens(prompt)
        began = time.perf_counter()
        decoder.extend(sequence, new)
        seconds = time.perf_counter() - began
        memory.release(sequence)
        return prompt / seconds

    def decode() -> float:
        sequences = list(map(memory.fork, bases))
        steps = [[Feed(sequence, tokens(1)) for sequence in sequences] for _ in range(gen)]
        began = time.perf_counter()
        for feeds in steps:
            decoder.step(feeds)
        seconds = time.perf_counter() - began
        for sequence in sequences:
            memory.release(sequence)
        return gen * parallel / seconds

    memory, longest = decoder.memory, depth + max(prompt, gen)
    needed = memory.footprint(depth + gen, parallel) + memory.footprint(longest)
    if needed > memory.budget:
        raise OutOfMemoryError(
            f"this run needs {format_bytes(needed)} of KV cache, "
            f"but {format_bytes(memory.budget)} is safely free"
        )
    if longest > (context := decoder.architecture.context_length):
        warnings.warn(f"{longest} tokens exceed the model's context of {context}", stacklevel=2)
    decoder.load()
    decoder.extend(warm := decoder.begin(), tokens(_WARM_UP_TOKENS))
    memory.release(warm)
    bases = [decoder.begin() for _ in range(parallel)]
    for base in bases if depth else ():
        decoder.extend(base, tokens(depth))
    works = [work for work, count in ((prefill, prompt), (decode, gen)) if count]
    rates = [[work() for work in works] for _ in range(runs)]
    for base in bases:
        memory.release(base)
    medians = (round(statistics.median(column), 1) for column in zip(*rates, strict=True))
    return {work.__name__: rate for work, rate in zip(works, medians, strict=True)}
