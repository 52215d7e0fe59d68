"""Measure whether an engine stays as quick as it was, once its cache is full or large.

It counts the plans that mixed requests build, and times one after few and many cached prompts.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from opdock import open_device
from opdock.backend import Program, Step
from opdock.simulated import Wrapper
from opdock_llm import Engine, Model
from opdock_testing.cases import FAMILIES, folder_of

HYBRIDS = "qwen35", "gemma4", "lfm2"
REQUESTS, FEW, MANY, TIMED = 400, 400, 4000, 100
VOCABULARY = 90


class Counting(Wrapper):
    programs = 0

    def compile(self, steps: Sequence[Step]) -> Program:
        self.programs += 1
        return super().compile(steps)


def mixed_requests(engine: Engine, count: int, seed: int) -> Iterator[None]:
    """Runs new chats, later turns, branches and repeats, one to eight at once. Yields for each."""
    rng, longest = np.random.default_rng(seed), min(400, engine.context_length - 32)
    earlier: list[list[int]] = [[]]
    while count:
        requests = []
        for _ in range(min(count, int(rng.integers(1, 9)))):
            old = earlier[-1 - rng.integers(min(len(earlier), 30))]
            kept = rng.choice([0, len(old), int(rng.integers(len(old) + 1))])
            tail = rng.integers(VOCABULARY, size=rng.integers(not kept, 200)).tolist()
            prompt = (old[:kept] + tail)[:longest]
            requests.append((prompt, engine.submit(prompt, max_tokens=int(rng.integers(1, 24)))))
        for prompt, request in requests:
            earlier.append([*prompt, *request])
            count -= 1
            yield


def plans_built(path: Path, seed: int, state_budget: int | None) -> tuple[int, int]:
    """The plans that the first half of the requests build, and those of the second half."""
    with (
        Counting(open_device("cpu", threads=1)) as device,
        Model.load(path, device, state_budget=state_budget) as model,
    ):
        counts = [device.programs for _ in mixed_requests(model.engine, REQUESTS, seed)]
    return counts[REQUESTS // 2 - 1], counts[-1] - counts[REQUESTS // 2 - 1]


def slowdown(path: Path) -> float:
    """The median time of a request after many cached prompts, over that after a few."""
    rng = np.random.default_rng(0)

    def seconds(model: Model) -> float:
        prompt = rng.integers(VOCABULARY, size=24).tolist()
        began = time.process_time()
        list(model.engine.submit(prompt, max_tokens=1))
        return time.process_time() - began

    def filled(count: int) -> Model:
        model = Model.load(path, "cpu", threads=1, state_budget=2 << 30)
        for _ in range(count):
            seconds(model)
        return model

    with filled(FEW) as few, filled(MANY) as many:
        pairs = [(seconds(few), seconds(many)) for _ in range(TIMED)]
    before, after = map(statistics.median, zip(*pairs, strict=True))
    return float(after / before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="by default, three tiny hybrids")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state-budget", type=int, help="in KiB, for the mixed requests")
    parser.add_argument("--no-timing", action="store_true")
    args = parser.parse_args()
    half, budget = REQUESTS // 2, args.state_budget and args.state_budget << 10
    print(f"| Model | Plans, first {half} | Plans, second {half} | After {MANY} over after {FEW} |")
    print("|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for path in args.models or (folder_of(Path(folder, x), FAMILIES[x]) for x in HYBRIDS):
            first, second = plans_built(path, args.seed, budget)
            ratio = "" if args.no_timing else f"{slowdown(path):.2f}"
            print(f"| {path.name} | {first} | {second} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
