"""A prefill and some steps of decoding, on random tokens, with no tokenizer and no sampling."""

import random
import time
import warnings
from collections.abc import Callable

from opdock import OutOfMemoryError, Section, format_bytes
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner

_WARM_UP_TOKENS = 8


class Phases:
    """Loads the model, and fills `parallel` sequences to `depth`. Each phase starts from those."""

    def __init__(
        self, runner: ModelRunner, *, prompt: int, gen: int, depth: int, parallel: int
    ) -> None:
        self._runner, self._prompt, self._gen = runner, prompt, gen
        counts = {"prefill": prompt, "decode": gen * parallel}
        self.tokens = {phase: count for phase, count in counts.items() if count}
        """How many each phase feeds, unless that is none."""
        cache, longest = runner.cache, depth + max(prompt, gen)
        pages = {
            x: parallel * x.peak(depth + gen) + x.peak(longest)
            for x in runner.plan.graphs.cache.pools
        }
        needed = cache.budget.price({pool: pool.segments_for(n) for pool, n in pages.items()})
        if needed > cache.budget.total:
            raise OutOfMemoryError(
                f"this run needs {format_bytes(needed)} of KV cache, "
                f"but {format_bytes(cache.budget.total)} is safely free"
            )
        if longest > (context := runner.architecture.context_length):
            warnings.warn(f"{longest} tokens exceed the model's context of {context}", stacklevel=2)
        runner.load()
        runner.extend(warm := cache.begin(), self._random(_WARM_UP_TOKENS))
        cache.release(warm)
        self._bases = [cache.begin() for _ in range(parallel)]
        for base in self._bases if depth else ():
            runner.extend(base, self._random(depth))

    def run(self) -> list[Section]:
        """Run each phase once, and say when its steps ran."""
        works: dict[str, Callable[[], Section]] = {"prefill": self._prefill, "decode": self._decode}
        return [works[phase]() for phase in self.tokens]

    def _prefill(self) -> Section:
        runner = self._runner
        sequence, new = runner.cache.fork(self._bases[0]), self._random(self._prompt)
        began = time.perf_counter()
        runner.extend(sequence, new)
        section = Section("prefill", began, time.perf_counter())
        runner.cache.release(sequence)
        return section

    def _decode(self) -> Section:
        runner = self._runner
        sequences = list(map(runner.cache.fork, self._bases))
        steps = [[Feed(each, self._random(1)) for each in sequences] for _ in range(self._gen)]
        began = time.perf_counter()
        for feeds in steps:
            runner.run(feeds)
        section = Section("decode", began, time.perf_counter())
        for sequence in sequences:
            runner.cache.release(sequence)
        return section

    def _random(self, count: int) -> list[int]:
        return random.choices(range(self._runner.architecture.vocab_size), k=count)
