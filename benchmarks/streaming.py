"""Alternate `opdock bench` and streamed clients of `opdock serve`, and compare their decode rates.

Both decode the same number of tokens at the same depth. The clients use the default sampling, and
their rate runs from the moment when all have a first token to the end of the last stream.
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


def stream(server: Served, tokens: int) -> tuple[list[float], int]:
    """When each token came, and the length of the prompt."""
    body = {
        "messages": [{"role": "user", "content": "Write a long story."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times = []
    for chunk in server.chunks(body):
        if not chunk["choices"] or "role" not in chunk["choices"][0]["delta"]:
            times.append(time.perf_counter())
    assert chunk["usage"]["completion_tokens"] == tokens
    return times, chunk["usage"]["prompt_tokens"]


def served_rate(server: Served, clients: int, tokens: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        streams = [x for x, _ in pool.map(stream, [server] * clients, [tokens + 1] * clients)]
    begin, end = max(times[0] for times in streams), max(times[-1] for times in streams)
    # Tokens come in bursts, and those of the burst that starts the clock were made before it.
    early = sum(moment < begin + 0.002 for times in streams for moment in times)
    return (clients * (tokens + 1) - early) / (end - begin)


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
        depth = stream(server, 1)[1]
        for clients, target in TARGETS.items():
            served_rate(
                server, clients, args.gen
            )  # It builds the plans, as bench's first run does.
            rounds = [
                (
                    bench_rate(flags, clients, args.gen, depth),
                    served_rate(server, clients, args.gen),
                )
                for _ in range(args.rounds)
            ]
            bench, served = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| {clients} | {bench:.0f} | {served:.0f} | {served / bench:.0%} | {target:.0%} |"
            )
            met &= served >= target * bench
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
