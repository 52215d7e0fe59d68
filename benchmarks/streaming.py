"""Alternate `opdock bench` and streamed clients of `opdock serve`, and compare their decode rates.

Both decode the same number of tokens at the same depth. The clients use the default sampling, and
their rate runs from the first token of any stream to the end of the last.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from served import SERVE, Served, started

TARGETS = {1: 0.90, 8: 0.85}
"""The least share of the bench's rate, by the number of clients."""


def stream(server: Served, tokens: int) -> tuple[float, float, int]:
    """When its first token came, when it ended, and the length of its prompt."""
    body = {
        "messages": [{"role": "user", "content": "Write a long story."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    _, (first, _), *_, (end, last) = ((time.perf_counter(), x) for x in server.chunks(body))
    assert last["usage"]["completion_tokens"] == tokens
    return first, end, last["usage"]["prompt_tokens"]


def served_rate(server: Served, clients: int, tokens: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        streams = pool.map(stream, [server] * clients, [tokens + 1] * clients)
        firsts, ends, _ = zip(*streams, strict=True)
    return float(clients * tokens / (max(ends) - min(firsts)))


def bench_rate(flags: list[str], clients: int, tokens: int, depth: int) -> float:
    work = {"--prompt": 0, "--gen": tokens, "--depth": depth, "--parallel": clients, "--runs": 3}
    command = [sys.executable, "-m", "opdock", "bench", "--json", *flags]
    command += (str(word) for pair in work.items() for word in pair)
    return float(json.loads(subprocess.check_output(command))["decode"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gen", type=int, default=96)
    args, flags = parser.parse_known_args()
    flags.append(args.model)
    print("| Clients | `opdock bench` | Streamed | Share | Target |\n|--:|--:|--:|--:|--:|")
    met = True
    with started([*SERVE, *flags]) as server:
        depth = stream(server, 1)[2]
        for clients, target in TARGETS.items():
            served_rate(server, clients, args.gen)  # Like bench's first run, it builds plans.
            bench, served = [], []
            for _ in range(args.rounds):
                bench.append(bench_rate(flags, clients, args.gen, depth))
                served.append(served_rate(server, clients, args.gen))
            alone, rate = statistics.median(bench), statistics.median(served)
            print(f"| {clients} | {alone:.0f} | {rate:.0f} | {rate / alone:.0%} | {target:.0%} |")
            met &= rate >= target * alone
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
