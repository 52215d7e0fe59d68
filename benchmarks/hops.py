"""Measure what Ray adds to a decode step, against the same devices in this process.

It needs a cluster of two nodes at RAY_ADDRESS, such as plugins/ray/loopback.py gives.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.model import open_runner
from opdock_llm.planning.placement import Placement


def step_ms(runner: ModelRunner, steps: int) -> list[float]:
    sequence, times = runner.cache.begin(), []
    for token in range(steps):
        began = time.perf_counter()
        runner.extend(sequence, [token])
        times.append(1e3 * (time.perf_counter() - began))
    runner.cache.reset()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu", help="what each node, and this process, runs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(
        "| Workers | Mode | In process | Over Ray | Added for each worker |\n|---|---|---|---|---|"
    )
    for nodes, mode in ([1], "layer"), ([0, 1], "layer"), ([0, 1], "tensor"):
        sides = [args.device] * len(nodes), [f"ray:{node}/{args.device}" for node in nodes]
        options = {"threads": args.threads, "placement": Placement(split_mode=mode)}
        with ExitStack() as stack:
            runners = [
                stack.enter_context(open_runner(args.model, names, **options))[0] for names in sides
            ]
            times: tuple[list[float], ...] = [], []
            for _ in range(args.rounds):  # In turns, so that a drift of the machine hits both.
                for runner, taken in zip(runners, times, strict=True):
                    taken += step_ms(runner, args.steps)
        near, far = map(statistics.median, times)
        added = (far - near) / len(nodes)
        print(f"| {len(nodes)} | {mode} | {near:.1f} ms | {far:.1f} ms | {added:.1f} ms |")


if __name__ == "__main__":
    main()
