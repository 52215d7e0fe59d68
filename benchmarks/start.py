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

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_LONG_PROMPT = " the" * 600
"""It fills a whole step, and so uses all of the scratch memory."""


def start(model: Path, prompt: str, flags: list[str]) -> tuple[float, float]:
    """Seconds, and the megabytes beyond the file's size."""
    command = [sys.executable, "-m", "opdock", "run", str(model), "-p", prompt, "-n", "16", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("opdock run failed")
    return seconds, (usage.ru_maxrss * _RSS_UNIT - model.stat().st_size) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    _, megabytes = start(args.model, _LONG_PROMPT, flags)  # This also warms the file cache.
    seconds = [start(args.model, "Hello", flags)[0] for _ in range(args.rounds)]
    print(f"first token: {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f} s")
    print(f"peak memory with a long prompt: the file and {megabytes:.0f} MB, KV cache included")


if __name__ == "__main__":
    main()
