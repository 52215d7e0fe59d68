"""Alternate `opdock bench` and a peer on each model, and print the medians as a Markdown table.

The peer is a command that takes a model and `opdock bench`'s flags, and prints
{"prefill": x, "decode": y} in tokens per second. Other flags are passed to both.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

PHASES = ("prefill", "decode")


def rates(command: list[str]) -> dict[str, float]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", required=True, type=shlex.split)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    commands = [sys.executable, "-m", "opdock", "bench", "--json"], args.peer
    print("| Model | Prefill | Peer | Ratio | Decode | Peer | Ratio |\n|---" + "|--:" * 6 + "|")
    for model in args.models:
        rounds = [[rates([*c, str(model), *flags]) for c in commands] for _ in range(args.rounds)]
        cells = [model.stem]
        for phase in PHASES:
            ours, peer = (
                statistics.median(each.get(phase, float("nan")) for each in side)
                for side in zip(*rounds, strict=True)
            )
            cells += [f"{ours:.0f}", f"{peer:.0f}", f"{ours / peer:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
