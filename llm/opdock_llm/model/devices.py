"""Chooses a model's devices: those that the user named, or else the best that pass their checks."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeAlias

from opdock import UnavailableError, Workload, installed, open_device
from opdock.backend import Device, DeviceInfo
from opdock_llm.planning.placement import HOSTS, Placement, is_host

Devices: TypeAlias = str | Device | Sequence[str | Device] | None


class DeviceChoice:
    """Opens a model's devices. `open_defaults` leaves out any that `accepts` has refused."""

    def __init__(self, wanted: Devices, placement: Placement, threads: int | None) -> None:
        if placement.gpu_layers == 0 and not placement.overrides_to_gpu:
            wanted, placement = "cpu", Placement()
        if isinstance(wanted, str):
            wanted = wanted.split(",")
        if not isinstance(wanted, Sequence):
            wanted = [] if wanted is None else [wanted]
        self.placement = placement
        """What the user asked for, less what cannot apply to the devices that were opened."""
        self._named, self._open = list(wanted), functools.partial(installed().open, threads=threads)
        self._defaults = installed().defaults()
        self._best: DeviceInfo | None = None
        self._passed_over: set[str] = set()

    def open_named(self, stack: ExitStack) -> list[Device]:
        """A device that was given as an object stays the caller's to close."""
        return [
            each if isinstance(each, Device) else stack.enter_context(self._open(each))
            for each in self._named
        ]

    def open_defaults(self, stack: ExitStack) -> list[Device]:
        names = self._default_names()
        if (shares := self.placement.shares) and len(shares) > len(names):
            lack = f"--tensor-split has {len(shares)} shares, but there is only {', '.join(names)}"
            warnings.warn(f"{lack}, so it has no effect; --device names others", stacklevel=2)
            self.placement = replace(self.placement, tensor_split=None)
        return [stack.enter_context(self._open(name, vet=False)) for name in names]

    def accepts(self, devices: Sequence[Device], workloads: Iterable[Workload]) -> bool:
        """Check each GPU on its part of the workloads. One that was named is used all the same."""
        accepted, workloads = True, list(workloads)
        for device in devices:
            found = (installed().objection_to(device, workload) for workload in workloads)
            if not (objection := next(filter(None, found), None)):
                continue
            if self._named:
                installed().warn_of(device.info, objection, used=True)
            else:
                self._pass_over(device.info, objection)
                accepted = False
        return accepted

    def _default_names(self) -> list[str]:
        """The best device, and for a split, the others of its backend and kind."""
        while self._best is None or self._best.name in self._passed_over:
            self._best = next(self._defaults)
        best, shares = self._best, self.placement.shares
        mode = self.placement.split_mode or ("layer" if self.placement.overrides_to_gpu else "none")
        if not shares and mode == "none":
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
        installed().warn_of(info, objection, used=False)


def open_hosts(stack: ExitStack, named: Sequence[Device], threads: int | None) -> list[Device]:
    """The host's own devices that are not among `named`, for what those cannot run or hold."""
    present, hosts = {info.name for each in named if is_host(info := each.info)}, []
    for name in (name for name in HOSTS if name not in present):
        with suppress(UnavailableError):
            hosts.append(stack.enter_context(open_device(name, threads=threads)))
    return hosts
