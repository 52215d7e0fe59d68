"""Chooses a model's devices: those that the user named, or else the best that pass their checks."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeAlias

from opdock import ConformanceWarning, Workload, installed
from opdock.backend import Device, DeviceInfo
from opdock_llm.loading.placement import Placement

Devices: TypeAlias = str | Device | Sequence[str | Device] | None


class DeviceChoice:
    """Call `open` and then `accepts`, until that is true. Each round leaves out what has failed."""

    def __init__(self, wanted: Devices, placement: Placement, threads: int | None) -> None:
        if placement.gpu_layers == 0:
            wanted, placement = "cpu", Placement()
        if isinstance(wanted, str):
            wanted = wanted.split(",")
        if not isinstance(wanted, Sequence):
            wanted = [] if wanted is None else [wanted]
        self._named, self._placement = list(wanted), placement
        self._open = functools.partial(installed().open, threads=threads)
        self._defaults = installed().defaults()
        self._best: DeviceInfo | None = None
        self._passed_over: set[str] = set()

    def open(self, stack: ExitStack) -> tuple[list[Device], Placement]:
        """The devices, and what applies to them. One given as an object stays the caller's."""
        if self._named:
            opened = (
                each if isinstance(each, Device) else stack.enter_context(self._open(each))
                for each in self._named
            )
            return list(opened), self._placement
        names, placement = self._default_names(), self._placement
        if (shares := placement.shares) and len(shares) > len(names):
            lack = f"--tensor-split has {len(shares)} shares, but there is only {', '.join(names)}"
            warnings.warn(f"{lack}, so it has no effect; --device names others", stacklevel=2)
            placement = replace(placement, tensor_split=None)
        return [stack.enter_context(self._open(name, vet=False)) for name in names], placement

    def accepts(self, devices: Sequence[Device], workloads: Callable[[], list[Workload]]) -> bool:
        """Check each GPU on its part of the workloads. One that was named is used all the same."""
        accepted, workloads = True, functools.cache(workloads)
        for device in (x for x in devices if x.info.kind in ("gpu", "integrated")):
            found = (installed().objection_to(device, workload) for workload in workloads())
            if not (objection := next(filter(None, found), None)):
                continue
            if self._named:
                message = f"results may be wrong: {device.info.name} {objection}"
                warnings.warn(message, ConformanceWarning, stacklevel=2)
            else:
                self._pass_over(device.info, objection)
                accepted = False
        return accepted

    def _default_names(self) -> list[str]:
        """The best device, and for a split, the others of its backend and kind."""
        while self._best is None or self._best.name in self._passed_over:
            self._best = next(self._defaults)
        best, shares = self._best, self._placement.shares
        if not shares and self._placement.split_mode in (None, "none"):
            return [best.name]
        registry, names = installed(), [best.name]
        (listing,) = (x for x in registry.listings() if x.backend == best.name.partition(":")[0])
        for info in listing.devices:
            wanted = info.kind == best.kind and not (shares and len(names) == len(shares))
            if wanted and info.name not in (best.name, *self._passed_over):
                if objection := registry.objection(info):
                    self._pass_over(info, objection)
                else:
                    names.append(info.name)
        return sorted(names, key=lambda name: (len(name), name))

    def _pass_over(self, info: DeviceInfo, objection: str) -> None:
        self._passed_over.add(info.name)
        message = f"passing over {info.name}, which {objection}"
        warnings.warn(message, ConformanceWarning, stacklevel=2)
