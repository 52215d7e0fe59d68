"""`TowerRunner`: encodes one image at a time, a little between each two steps of the text model."""

from collections import abc
from typing import TypeAlias

from opdock import Plan, Scheduler
from opdock_llm.architectures.vision.tower import Run, columns_for
from opdock_llm.cache.pools import Sequence
from opdock_llm.modeling.images import Image
from opdock_llm.modeling.lora import Salt
from opdock_llm.planning.memory_plan import TowerPlan

_Key: TypeAlias = tuple[Salt, int]


class TowerRunner:
    """One thread uses it at a time."""

    def __init__(self, plan: TowerPlan, scheduler: Scheduler) -> None:
        self.plan, self._tower, self._scheduler = plan, plan.tower, scheduler
        self.style = plan.tower.encoder.style
        self.runs = 0
        """How many times it has begun an image."""
        self._columns = columns_for(plan.tower.max_patches)
        self._stages: list[Plan] = []
        self._key: _Key | None = None
        self._left: list[Run] = []
        """The runs that are still to come, the next one last."""

    def load(self) -> None:
        """Load the weights, and take the memory of the largest image."""
        self._stages = [*map(self._scheduler.compile, self.plan.schedules)]

    def allows(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """The fewest and the most tokens for its next step. If the second is less, it must wait."""
        done = len(sequence.tokens)
        if not (span := next((span for span in sequence.images if done < span.stop), None)):
            return 1, most
        if done < span.start:
            return 1, min(most, span.start - done)
        left, ready = span.stop - done, self._key == _key(sequence, span.image) and not self._left
        return left if self.style.bidirectional else 1, min(most, left) if ready else 0

    def serve(self, sequences: abc.Iterable[Sequence]) -> None:
        """Work on an image at which one of these has arrived, about as long as a chunk takes."""
        spans = ((x, x.images.at(len(x.tokens))) for x in sequences if x.images)
        if not (images := {_key(x, span.image): span.image for x, span in spans if span}):
            return
        if self._key is None or self._key not in images:
            self._key = next(iter(images))
            self._begin(images[self._key])
        due, chunk = [self._left.pop() for _ in self._stages if self._left], self.plan.chunk
        runs = [self._stages[x.stage].submit(self._tower.inputs(x, chunk)) for x in due]
        for run in runs:
            run.result()

    def forget(self) -> None:
        """Drop the image that it holds, which after a failed run cannot be trusted."""
        self._key, self._left = None, []

    def _begin(self, image: Image) -> None:
        tower, chunk = self._tower, self.plan.chunk
        patches = max(map(tower.patches_in, image._tiles))
        columns = columns_for(patches) if self.plan.decomposed else self._columns
        if not self._stages or columns != self._columns:
            self._stages, self._columns = [], columns
            graphs = (tower.graph(stage, chunk, columns) for stage in tower.stages)
            self._stages = [*map(self._scheduler.compile, graphs)]
        self._left, self.runs = [*tower.runs(image, chunk)][::-1], self.runs + 1


def _key(sequence: Sequence, image: Image) -> _Key:
    """Salts share no embeddings, or a quick reply would show what another client has sent."""
    return sequence.salt, image._key
