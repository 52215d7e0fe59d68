"""Loading, up to the point where the weights would be read: open, and then plan."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from opdock_llm.architectures.vision.encoder import ImageTokens
from opdock_llm.engine.building import scheduler_for
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.model.devices import DeviceChoice, Devices, open_hosts
from opdock_llm.model.prompter import Prompter
from opdock_llm.model.sampling_defaults import SamplingDefaults
from opdock_llm.modeling.architecture import check_generates
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.parts import open_parts
from opdock_llm.planning.placement import Placement
from opdock_llm.planning.planner import plan_memory
from opdock_llm.planning.workloads import workloads


class PlannedModel:
    """A model that fits its devices, which are open. It holds no memory there yet.

    A caller can read its plan and check its own inputs, before `Model` spends time on the weights.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Devices = None,
        *,
        threads: int | None = None,
        limits: Limits | None = None,
        placement: Placement | None = None,
        vet: bool = True,
        **options: Any,
    ) -> None:
        """`options` are those of `open_parts`. Without `vet` no GPU is checked on its kernels."""
        choice, limits = DeviceChoice(device, placement or Placement(), threads), limits or Limits()
        sizes = ImageTokens(limits.image_min_tokens, limits.image_max_tokens)
        with ExitStack() as stack:
            # A mistyped device should not wait for a download, nor a mistyped model for a check.
            devices = choice.open_named(stack)
            self.parts = open_parts(path, image_tokens=sizes, context=limits.context, **options)
            while True:
                devices = devices or choice.open_defaults(stack)
                fallbacks = open_hosts(stack, devices, threads)
                self.plan = plan_memory(self.parts, devices, fallbacks, limits, choice.placement)
                if not vet or choice.accepts(devices, workloads(self.parts, self.plan)):
                    break
                stack.close()
                devices = []
            self._cleanup = stack.pop_all()
        self.prompter = Prompter(self.parts, self.plan.model.budget.longest)

    @functools.cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        """They are read on first use, so a damaged file of them still gives logits."""
        return SamplingDefaults(self.parts.file)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def open_runner(
    path: str | os.PathLike[str], device: Devices = None, **options: Any
) -> Iterator[tuple[ModelRunner, PlannedModel]]:
    """The bare text model with no engine, for measuring. It loads its weights on first use."""
    with PlannedModel(path, device, **options) as planned, scheduler_for(planned.plan) as scheduler:
        check_generates(planned.parts.architecture)
        yield ModelRunner(planned.plan.model, scheduler), planned
