"""The soak's clients, and the checks that every kind of soak shares."""

import itertools
import random
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from served import RefusedError, Served
from soak_apis import APIS, Answer, Body, words

CLIENTS, TURNS = 6, 4
KEYS = "one", "two"
ALLOWED_GROWTH = 0.05
"""Of the peak resident memory, from the first half of the rounds to the last quarter."""


class Turn(NamedTuple):
    api: str
    body: Body
    outcome: Answer | RefusedError | None
    """None if the client hung up."""


@dataclass
class Soak(ABC):
    name: str
    server: Served
    sound: Mapping[str, Served]
    """For each model, a server with no cache, no fault and no other request."""
    counts: Counter[str] = field(default_factory=Counter)
    resident: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The bytes of each process, after each round."""
    problems: set[str] = field(default_factory=set)

    @abstractmethod
    def round(self, number: int) -> None: ...

    @abstractmethod
    def report(self) -> str:
        """Makes the last checks, and gives a row of a table."""

    def converse(self, number: int, pick: Callable[[random.Random], str]) -> list[str]:
        """Runs a round's chats, each with the model that `pick` gives. Gives their errors."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeds = range(number * CLIENTS, (number + 1) * CLIENTS)
            chats = list(pool.map(lambda seed: list(self._chat(seed, pick)), seeds))
        errors = []
        for api, body, outcome in itertools.chain(*chats):
            if isinstance(outcome, Answer):
                self.counts.update(["complete", api])
                sound, (path, _, read) = self.sound[body["model"]], APIS[api]
                if outcome != read(sound.chunks(body | {"stream": False}, path)):
                    self.counts["wrong"] += 1
                    self.problems.add(f"round {number} had a wrong {api} answer")
            elif outcome:
                errors.append(str(outcome))
            else:
                self.counts["left"] += 1
        self.counts["failed"] += len(errors)
        return errors

    def require(self, seen: Mapping[str, float]) -> None:
        """A soak in which one of these never happened has not tested it."""
        seen = {**seen, "disconnect": self.counts["left"]}
        seen |= {f"{api} answer": self.counts[api] for api in APIS}
        self.problems |= {f"there was no {what}" for what, count in seen.items() if not count}
        if self.counts["failed"] > self.counts["complete"]:
            self.problems.add("more requests failed than completed")

    def memory(self, process: str) -> str:
        """Checks that a process's memory is level, and describes it."""
        series = self.resident[process]
        quarter = max(len(series) // 4, 1)
        early, late = max(series[: 2 * quarter]), max(series[-quarter:])
        if late > (1 + ALLOWED_GROWTH) * early:
            self.problems.add(f"the memory of the {process} grew")
        return f"{early / 2**20:.1f}, then {late / 2**20:.1f}"

    def row(self, *cells: str) -> str:
        counts = (f"{self.counts[key]:,}" for key in ("complete", "wrong", "left", "failed"))
        return f"| {' | '.join([self.name, *counts, *cells])} |"

    def _chat(self, seed: int, pick: Callable[[random.Random], str]) -> Iterator[Turn]:
        rng = random.Random(seed)
        history = [{"role": "system", "content": words(random.Random(rng.randrange(5)), 200)}]
        salt, server = rng.choice([None, None, "a", f"of chat {seed}"]), self.server
        server = replace(server, key=rng.choice(KEYS)) if server.key else server
        for _ in range(TURNS):
            messages = [*history, {"role": "user", "content": words(rng, 30)}]
            api, leaves = rng.choice(list(APIS)), rng.random() < 0.25
            path, body_for, read = APIS[api]
            body = body_for(messages, 500 if leaves else rng.randint(1, 30))
            body |= {"model": pick(rng), "temperature": 0, "cache_salt": salt}
            body |= {"stream": rng.random() < 0.6}
            try:
                if leaves:
                    _leave(server, path, body, rng.randrange(4))
                    yield Turn(api, body, None)
                else:
                    yield Turn(api, body, got := read(server.chunks(body, path)))
                    history = [*messages, {"role": "assistant", "content": got.text or "."}]
            except RefusedError as error:
                yield Turn(api, body, error)


def _leave(server: Served, path: str, body: Body, chunks: int) -> None:
    if body["stream"] and chunks:
        with closing(server.chunks(body, path)) as stream:
            list(itertools.islice(stream, chunks**2))
    else:
        with server.post(body, path):
            time.sleep(0.01 * chunks)
