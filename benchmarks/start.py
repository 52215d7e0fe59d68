"""The time from starting `opdock run` to its first token, and its peak resident memory.

Flags that it does not know are passed on.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def start(model: Path, flags: list[str]) -> tuple[float, float]:
    """Seconds, and the megabytes beyond the file's size."""
    command = [sys.executable, "-m", "opdock", "run", str(model), "-p", "Hello", "-n", "16", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("opdock run failed")
    return seconds, (usage.ru_maxrss * 1024 - model.stat().st_size) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    start(args.model, flags)  # This warms the file cache.
    seconds, megabytes = zip(*(start(args.model, flags) for _ in range(args.rounds)), strict=True)
    print(f"first token: {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f} s")
    print(f"peak memory: the file and {max(megabytes):.0f} MB")


if __name__ == "__main__":
    main()
