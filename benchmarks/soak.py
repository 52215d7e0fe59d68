"""Soak two servers, with a sliding and a recurrent model, and exit with 1 if anything is wrong.

In each round six clients chat with one server and then the other. They share system prompts, and
hang up at random, while the device fails at random. Each answer that completes, with its logprobs,
must equal that of a sound server which has no cache and no other request.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import soak_models
from served import SERVE, RefusedError, Served, started

CLIENTS, TURNS = 6, 4
LONG = 20
"""In so many rounds the cache must have filled."""
ALLOWED_GROWTH = 0.05
"""Of the peak resident memory, from the first half of the rounds to the last quarter."""

Body = dict[str, Any]
Answer = tuple[str, list[Any], str]


def answer(server: Served, body: Body) -> Answer:
    text, logprobs = "", []
    for chunk in server.chunks(body):
        choice = chunk["choices"][0]
        text += choice.get("delta", choice.get("message")).get("content", "")
        logprobs += (choice["logprobs"] or {}).get("content", [])
    return text, logprobs, choice["finish_reason"]


def words(rng: random.Random, most: int) -> str:
    return "".join(rng.choices("the quick brown fox é世", k=rng.randint(1, most)))


@dataclass
class Soak:
    name: str
    server: Served
    sound: Served
    counts: Counter[str] = field(default_factory=Counter)
    resident: list[int] = field(default_factory=list)
    problems: set[str] = field(default_factory=set)

    def round(self, number: int) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            chats = list(pool.map(self._chat, range(number * CLIENTS, (number + 1) * CLIENTS)))
        for outcome, body, got in itertools.chain(*chats):
            self.counts[outcome] += 1
            if got and got != answer(self.sound, body | {"stream": False}):
                self.counts["wrong"] += 1
                self.problems.add(f"an answer of round {number} differs from its request's alone")
        metrics = self.server.metrics()
        for cache in "cache", "host_cache":
            if metrics[f"{cache}_used_bytes"] > metrics[f"{cache}_budget_bytes"]:
                self.problems.add(f"the {cache} passed its budget")
        self.counts["rounds with spill"] += metrics["host_cache_used_bytes"] > 0
        self.resident.append(psutil.Process(self.server.process.pid).memory_info().rss)

    def report(self) -> str:
        metrics, quarter = self.server.metrics(), max(len(self.resident) // 4, 1)
        early, late = max(self.resident[: 2 * quarter]), max(self.resident[-quarter:])
        if late > (1 + ALLOWED_GROWTH) * early:
            self.problems.add("its memory grew")
        seen = {
            "complete answer": self.counts["complete"],
            "disconnect": self.counts["left"],
            "device fault": metrics["failed_steps_total"],
            "reuse of a prefix": metrics["cached_tokens_total"],
        }
        if len(self.resident) >= LONG:
            seen["spill to the host"] = self.counts["rounds with spill"]
        if self.counts["failed"] > metrics["failed_steps_total"]:
            self.problems.add("more requests failed than the faults explain")
        if self.counts["failed"] > self.counts["complete"]:
            self.problems.add("more requests failed than completed")
        self.problems |= {f"there was no {what}" for what, count in seen.items() if not count}
        cells = [
            self.name,
            *(f"{self.counts[key]:,}" for key in ("complete", "wrong", "left", "failed")),
            f"{metrics['failed_steps_total']:,.0f}",
            f"{metrics['cached_tokens_total'] / metrics['prompt_tokens_total']:.0%}",
            f"{self.counts['rounds with spill']} of {len(self.resident)}",
            f"{early / 2**20:.1f}, then {late / 2**20:.1f}",
        ]
        return f"| {' | '.join(cells)} |"

    def _chat(self, seed: int) -> list[tuple[str, Body, Answer | None]]:
        rng, results = random.Random(seed), list[tuple[str, Body, Answer | None]]()
        history = [{"role": "system", "content": words(random.Random(rng.randrange(5)), 200)}]
        salt = rng.choice([None, None, "a", f"of chat {seed}"])
        for _ in range(TURNS):
            messages = [*history, {"role": "user", "content": words(rng, 30)}]
            body = {"messages": messages, "max_tokens": rng.randint(1, 30), "cache_salt": salt}
            body |= {"temperature": 0, "logprobs": True, "stream": rng.random() < 0.6}
            try:
                if rng.random() < 0.25:
                    self._leave(body | {"max_tokens": 500}, rng.randrange(4))
                    results.append(("left", body, None))
                else:
                    results.append(("complete", body, got := answer(self.server, body)))
                    history = [*messages, {"role": "assistant", "content": got[0]}]
            except RefusedError as error:
                results.append(("failed", body, None))
                if "simulated failure" not in str(error):
                    self.problems.add(f"a request failed with: {error}")
        return results

    def _leave(self, body: Body, chunks: int) -> None:
        if body["stream"] and chunks:
            with closing(self.server.chunks(body)) as stream:
                list(itertools.islice(stream, chunks**2))
        else:
            with self.server.post(body):
                time.sleep(0.01 * chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, help="Run this many, however long they take.")
    parser.add_argument("--fault-rate", default="0.002", help="For each run and allocation.")
    args = parser.parse_args()
    writers = {"sliding": soak_models.write_sliding, "recurrent": soak_models.write_recurrent}
    unreliable = [sys.executable, str(Path(__file__).with_name("soak_server.py"))]
    with ExitStack() as stack:
        folder, soaks = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, write in writers.items():
            path = str(write(folder / f"{name}.gguf"))
            server = stack.enter_context(started([*unreliable, path, args.fault_rate]))
            sound = [*SERVE, path, "--device", "cpu", "-t", "1", "--no-cache-prompt"]
            soaks.append(Soak(name, server, stack.enter_context(started(sound))))
        end = time.monotonic() + 60 * args.minutes
        for number in itertools.count(1):
            for soak in soaks:
                soak.round(number)
            if number >= args.rounds if args.rounds else time.monotonic() > end:
                break
        print(
            "| Model | Answers | Wrong | Hung up | Failed | Failed steps | Prompt reused "
            "| Rounds with spill | Resident MiB |\n|---" + "|--:" * 8 + "|"
        )
        print(*(soak.report() for soak in soaks), sep="\n")
    if problems := [f"{soak.name}: {x}" for soak in soaks for x in sorted(soak.problems)]:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
