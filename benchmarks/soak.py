"""Soak servers and routers, and exit with 1 if anything is wrong.

In each round six clients chat with each in turn, over all three APIs. They share system prompts,
and hang up at random. The two servers have a device that fails at random. One router has too few
places for its models, which are also killed at random, and the other keeps them loaded. Each answer
that completes, with its logprobs, must equal that of a sound server which has no cache and no other
request.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import soak_models
import soak_router
from served import SERVE, started
from soak_clients import KEYS, Soak
from soak_router import RouterSoak

HEADER = (
    "| Model | Answers | Wrong | Hung up | Failed | Failed steps | Prompt reused "
    "| Rounds with spill | Resident MiB |"
)
LONG = 20
"""In so many rounds the cache must have filled."""
WRITERS: dict[str, Callable[[Path], Path]] = {
    "sliding": soak_models.write_sliding,
    "recurrent": soak_models.write_recurrent,
    "other": partial(soak_models.write_sliding, seed=1),
}
CPU = ["--device", "cpu", "-t", "1"]


class ServerSoak(Soak):
    def round(self, number: int) -> None:
        errors = self.converse(number, lambda _: self.name)
        unexpected = (error for error in errors if "simulated failure" not in error)
        self.problems |= {f"a request failed with: {error}" for error in unexpected}
        metrics = self.server.metrics()
        for cache in "cache", "host_cache":
            if metrics[f"{cache}_used_bytes"] > metrics[f"{cache}_budget_bytes"]:
                self.problems.add(f"the {cache} passed its budget")
        self.counts["rounds with spill"] += metrics["host_cache_used_bytes"] > 0
        self.resident["server"].append(psutil.Process(self.server.process.pid).memory_info().rss)

    def report(self) -> str:
        metrics, rounds = self.server.metrics(), len(self.resident["server"])
        seen = {
            "device fault": metrics["failed_steps_total"],
            "reuse of a prefix": metrics["cached_tokens_total"],
        }
        if rounds >= LONG:
            seen["spill to the host"] = self.counts["rounds with spill"]
        self.require(seen)
        if self.counts["failed"] > metrics["failed_steps_total"]:
            self.problems.add("more requests failed than the faults explain")
        return self.row(
            f"{metrics['failed_steps_total']:,.0f}",
            f"{metrics['cached_tokens_total'] / metrics['prompt_tokens_total']:.0%}",
            f"{self.counts['rounds with spill']} of {rounds}",
            self.memory("server"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, help="Run this many, however long they take.")
    parser.add_argument("--fault-rate", default="0.002", help="For each run and allocation.")
    parser.add_argument("--only", choices=["servers", "routers"])
    args = parser.parse_args()
    unreliable = [sys.executable, str(Path(__file__).with_name("soak_server.py"))]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths = {name: str(write(folder / f"{name}.gguf")) for name, write in WRITERS.items()}
        sound = {
            name: stack.enter_context(
                started([*SERVE, path, *CPU, "-a", name, "--no-cache-prompt"])
            )
            for name, path in paths.items()
        }
        tables: dict[str, list[Soak]] = {}
        for name in ("sliding", "recurrent") if args.only != "routers" else ():
            server = stack.enter_context(started([*unreliable, paths[name], args.fault_rate]))
            tables.setdefault(HEADER, []).append(ServerSoak(name, server, sound))
        for name, most in {"swapping": 2, "steady": 3}.items() if args.only != "servers" else ():
            flags = ["--models-dir", str(folder), "--models-max", str(most), "-c", "2048"]
            flags += "-np", "6", "-cram", "1", "--api-key", ",".join(KEYS)
            router = replace(stack.enter_context(started([*SERVE, *CPU, *flags])), key=KEYS[0])
            soak: Soak = RouterSoak(name, router, sound, most=most)
            tables.setdefault(soak_router.HEADER, []).append(soak)
        soaks, end = [*itertools.chain(*tables.values())], time.monotonic() + 60 * args.minutes
        for number in itertools.count(1):
            for soak in soaks:
                soak.round(number)
            if number >= args.rounds if args.rounds else time.monotonic() > end:
                break
        for header, rows in tables.items():
            print(header, "|---" + "|--:" * 8 + "|", *(x.report() for x in rows), "", sep="\n")
    if problems := [f"{soak.name}: {x}" for soak in soaks for x in sorted(soak.problems)]:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
