"""What the suite needs of a runtime, whose plugin gives it through `opdock_model_openers`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from opdock import Workload
from opdock.backend import Device


@dataclass(frozen=True)
class OpenModel:
    """A model that is planned for a device, and holds no memory there yet."""

    workloads: Sequence[Workload]
    batches: Sequence[str]
    """What each batch of `run` is, as "one decode"."""
    run: Callable[[], Iterator[None]]
    """Loads the weights, and runs one more batch for each item that it yields."""


ModelOpener: TypeAlias = Callable[[str, Sequence[str], Device], AbstractContextManager[OpenModel]]
"""Plans the model of this name, given the command-line flags that load it."""
