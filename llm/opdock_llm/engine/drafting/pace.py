"""How many tokens to draft: as many as give the most tokens a second, which may be none.

Times are in steps of one token. What a row and a drafter cost depends on the device and the models,
so both are measured as the steps go by.
"""

import itertools
import operator
import statistics
from collections import Counter, abc, defaultdict, deque
from typing import NamedTuple

from opdock_llm.engine.drafting.drafter import Drafter
from opdock_llm.engine.job import Job
from opdock_llm.modeling.batch import bucket

_ROW, _PASS = 0.2, 0.15
"""What a further row and a draft model's pass are taken to cost, until they are measured."""
_NEW_PLAN = 64
"""What a new plan must save: twice its cost for a small model, as a gain may have been luck."""
_MARGIN = 1.05
"""The least speedup worth drafting for. A smaller one is within the error of the estimate."""
_SAMPLES, _PRIORS, _STALE = 15, 5, 64
_ALIKE = 16
"""After at most this many steps of one size, one goes without a draft, to show a row's cost."""


class Choice(NamedTuple):
    speedup: float
    lengths: dict[Job, int]


class _Median:
    """The median of the last samples, which a new plan or a busy machine moves little."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._samples = deque([prior] * _PRIORS, maxlen=_SAMPLES)
        self.count = self._age = 0

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.count += 1
        self.value, self._age = statistics.median_low(self._samples), 0

    def age(self) -> None:
        """A high value stops all drafting, and so all samples. In time it gives way for one."""
        self._age += 1
        if self._age > _STALE:
            self.value = min(self.value, self._prior)


class _Step(NamedTuple):
    sequences: int
    rows: int
    seconds: float
    drafter: Drafter | None


class Pace:
    def __init__(self, rows: int) -> None:
        """Drafts start in steps of `rows`, whose plan has been built already."""
        self._row = _Median(_ROW)
        self._passes: defaultdict[Drafter, _Median] = defaultdict(lambda: _Median(_PASS))
        self._earned = {rows}
        """The rows of the steps that drafts may fill."""
        self._forgone: defaultdict[int, float] = defaultdict(float)
        """The time that each size of step that is not in use would have saved so far."""
        self._last: _Step | None = None
        self._sizes: set[tuple[int, int]] = set()
        self._alike = 0

    def choose(self, drafter: Drafter, chances: abc.Mapping[Job, list[float]], room: int) -> Choice:
        """The best lengths for the drafts of a step's jobs, of `room` tokens in all."""
        overdue = self._alike >= min(_ALIKE, 2 + 2 * self._row.count)
        if overdue and self._last and self._last.drafter:
            return Choice(1, {})
        options = dict(self._options(drafter, chances, room))
        # Each size of step needs a plan, so it is used only once it would have paid for that.
        ready = (x for rows, x in options.items() if rows in self._earned)
        best = max([Choice(_MARGIN, {}), *ready], key=lambda x: x.speedup)
        lasts = self._cost(len(chances) + sum(best.lengths.values()))
        for rows, option in options.items():
            self._forgone[rows] += lasts * max(0, 1 - best.speedup / option.speedup)
        if max(self._forgone.values(), default=0) >= _NEW_PLAN:
            self._earned.add(max(self._forgone, key=self._forgone.__getitem__))
            self._forgone.clear()  # The others would have saved much the same time.
        return best

    def drafted(self, drafter: Drafter, sequences: int, passes: int, seconds: float) -> None:
        """A drafter that sat out the last step had that to catch up on, so it is not timed."""
        if passes and (last := self._last) and last.drafter is drafter:
            one_row = last.seconds / self._cost(last.rows)
            self._passes[drafter].add(seconds / passes / self._cost(sequences) / one_row)

    def stepped(self, sequences: int, rows: int, seconds: float, drafter: Drafter | None) -> None:
        """Two steps in a row that differ only in their rows show what a row costs."""
        last, step = self._last, _Step(sequences, bucket(rows), seconds, drafter)
        self._last = step if step[:2] in self._sizes else None  # The first had a plan to build.
        self._sizes.add(step[:2])
        self._alike = self._alike + 1 if last and last[:2] == step[:2] else 0
        for median in self._row, *self._passes.values():
            median.age()
        if last and self._last and last.sequences == sequences and not self._alike:
            few, many = sorted([last, step], key=lambda step: step.rows)
            ratio = many.seconds / few.seconds
            beyond = many.rows - 1 - ratio * (few.rows - 1)
            self._row.add(min(max((ratio - 1) / beyond, 0), 1) if beyond > 0 else 1)

    def _options(
        self, drafter: Drafter, chances: abc.Mapping[Job, list[float]], room: int
    ) -> abc.Iterator[tuple[int, Choice]]:
        """For each size of step, the drafts that fill it with the likeliest tokens."""
        worths = [
            (x, job) for job in chances for x in itertools.accumulate(chances[job], operator.mul)
        ]
        worths = sorted(worths, key=lambda each: -each[0])[:room]
        each_pass = 0 if drafter.free else self._passes[drafter].value
        plain, tokens, lengths = len(chances), float(len(chances)), Counter[Job]()
        for rows, (worth, job) in enumerate(worths, plain + 1):
            tokens += worth
            lengths[job] += 1
            if rows in (bucket(rows), plain + len(worths)):
                drafting = each_pass * max(lengths.values()) * self._cost(len(lengths))
                speedup = tokens / plain * self._cost(plain) / (self._cost(rows) + drafting)
                yield bucket(rows), Choice(speedup, dict(lengths))

    def _cost(self, rows: int) -> float:
        return 1 + self._row.value * (bucket(rows) - 1)
