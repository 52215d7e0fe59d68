"""The soak through a router, whose models either swap and are killed, or stay loaded."""

import contextlib
import random
import threading
from dataclasses import dataclass, field

import psutil
from soak_clients import Soak

HEADER = (
    "| Router | Answers | Wrong | Hung up | Failed | Loads | Kills | Router's MiB | Models' MiB |"
)
ROUNDS_PER_PAIR, ROUNDS_PER_KILL = 2, 5
STRAY_SHARE = 0.03
"""Of a swapping round's requests, those that go to any model, and not to that round's two."""

_KILLED = "stopped in mid-request", "got signal 9"
_SPARE_DESCRIPTORS = 16
_WATCH_SECONDS = 0.2


@dataclass(kw_only=True)
class RouterSoak(Soak):
    most: int
    """The router's `--models-max`. With room for every model, none is killed."""
    started: set[psutil.Process] = field(default_factory=set)
    descriptors: list[int] = field(default_factory=list)

    @property
    def swaps(self) -> bool:
        return self.most < len(self.sound)

    def round(self, number: int) -> None:
        names = list(self.sound)
        usual = [names[(number // ROUNDS_PER_PAIR + at) % len(names)] for at in range(self.most)]
        kills = self.swaps and number % ROUNDS_PER_KILL == 2
        over = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[over, random.Random(number), kills])
        watcher.start()
        try:
            errors = self.converse(
                number, lambda rng: rng.choice(names if rng.random() < STRAY_SHARE else usual)
            )
        finally:
            over.set()
            watcher.join()
        for error in errors:
            if not (kills and any(cause in error for cause in _KILLED)):
                self.problems.add(f"a request failed with: {error}")
        router, sizes = psutil.Process(self.server.process.pid), [0]
        for child in self._children():
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(child.memory_info().rss)
        self.resident["router"].append(router.memory_info().rss)
        self.resident["models"].append(sum(sizes))
        self.descriptors.append(router.num_fds())

    def report(self) -> str:
        loads, kills = len(self.started), self.counts["kills"]
        self.require({"swap": loads - kills > self.most, "kill": kills} if self.swaps else {})
        if not self.swaps and loads > self.most:
            self.problems.add("a model was loaded twice")
        if self.descriptors[-1] > self.descriptors[0] + _SPARE_DESCRIPTORS:
            self.problems.add("the router's open files grew")
        return self.row(f"{loads:,}", f"{kills:,}", self.memory("router"), self.memory("models"))

    def _watch(self, over: threading.Event, rng: random.Random, kills: bool) -> None:
        while not over.wait(_WATCH_SECONDS * rng.random()):
            if (children := self._children()) and kills:
                kills = False
                with contextlib.suppress(psutil.NoSuchProcess):
                    rng.choice(children).kill()
                    self.counts["kills"] += 1

    def _children(self) -> list[psutil.Process]:
        # The list takes time to make, so it may have a process that ended and its successor.
        children = [x for x in psutil.Process(self.server.process.pid).children() if x.is_running()]
        self.started.update(children)
        if len(children) > self.most:
            self.problems.add("more than --models-max processes ran at once")
        return children
