"""Finds the plugins and opens their devices. One broken plugin never hides another."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from opdock import hooks, simulated
from opdock.backend import INTERFACE, Backend, Device, DeviceInfo, Options
from opdock.errors import InputError, OpdockError, UnavailableError

_PREFERENCE = ("gpu", "integrated", "cpu", "reference")
_SIMULATIONS = {
    "lazy": simulated.Lazy,
    "cramped": simulated.Cramped,
    "minimal": simulated.Minimal,
}


@dataclass(frozen=True)
class Listing:
    """One backend's devices, or the reason why it has none."""

    backend: str
    devices: tuple[DeviceInfo, ...] = ()
    problem: str | None = None


class Registry:
    """The installed plugins, or else the modules or objects in `plugins`."""

    def __init__(self, plugins: Mapping[str, object] | None = None) -> None:
        self.versions: dict[str, str] = {}
        """Every plugin by name, with its distribution and version if it is installed."""
        self.problems: dict[str, str] = {}
        """What went wrong, for each plugin that failed to load or to answer a hook."""
        self._manager = pluggy.PluginManager(hooks.GROUP)
        self._manager.add_hookspecs(hooks)
        for name, plugin in (plugins or {}).items():
            self.versions[name] = ""
            with self._isolated(name):
                self._register(name, plugin)
        # pluggy's own loader would stop at the first plugin that fails to import.
        points = entry_points(group=hooks.GROUP) if plugins is None else ()
        for point in sorted(points, key=lambda point: point.name):
            name = point.name if point.name not in self.versions else point.value
            self.versions[name] = f"{point.dist.name} {point.dist.version}" if point.dist else ""
            with self._isolated(name):
                self._register(name, point.load())
        self._backends: dict[str, Backend] = {}
        for name, backend in self._answers("opdock_backends"):
            with self._isolated(name):
                self._admit(backend)

    def collect(self, hook: str) -> list[Any]:
        """All that the plugins return from `hook`, which takes no arguments."""
        return [item for _, item in self._answers(hook)]

    def listings(self) -> list[Listing]:
        return [self._listing(name) for name in self._backends]

    def open(self, name: str | None = None, *, threads: int | None = None) -> Device:
        """Open `backend` or `backend:index`, within any of `+lazy`, `+cramped` and `+minimal`.

        With no name, open the best real GPU, or else the CPU.
        """
        if threads is not None and threads < 1:
            raise InputError(f"the number of threads must be at least 1, not {threads}")
        base, *wrappers = (self._default() if name is None else name).strip().split("+")
        backend, colon, number = base.partition(":")
        for wrapper in wrappers:
            if wrapper not in _SIMULATIONS:
                known = ", ".join(_SIMULATIONS)
                raise InputError(f"unknown simulation {wrapper!r} in {name!r}; there are {known}")
        if backend not in self._backends:
            raise self._unknown(base)
        listing = self._listing(backend)
        if listing.problem:
            raise UnavailableError(f"device {base!r} is unavailable: {listing.problem}")
        if colon and number not in map(str, range(len(listing.devices))):
            raise self._unknown(base)
        try:
            device = self._backends[backend].open(int(number or 0), Options(threads=threads))
        except Exception as error:
            raise UnavailableError(f"cannot open device {base!r}: {_describe(error)}") from error
        device.interface = self._backends[backend].interface
        for wrapper in wrappers:
            device = _SIMULATIONS[wrapper](device)
        return device

    def _register(self, name: str, plugin: object) -> None:
        try:
            self._manager.register(plugin, name)
        except pluggy.PluginValidationError:
            self._manager.unregister(name=name)
            raise

    def _admit(self, backend: Backend) -> None:
        major, minor = backend.interface
        if major != INTERFACE[0] or minor > INTERFACE[1]:
            ours = "{}.{}".format(*INTERFACE)
            raise UnavailableError(
                f"backend {backend.name!r} needs interface {major}.{minor}; this opdock has {ours}"
            )
        if self._backends.setdefault(backend.name, backend) is not backend:
            raise UnavailableError(f"another plugin already has a backend named {backend.name!r}")

    def _answers(self, hook: str) -> list[tuple[str, Any]]:
        answers: list[tuple[str, Any]] = []
        caller = getattr(self._manager.hook, hook, None)
        for implementation in caller.get_hookimpls() if caller else ():
            with self._isolated(name := implementation.plugin_name):
                answers += [(name, item) for item in implementation.function()]
        return answers

    @contextmanager
    def _isolated(self, plugin: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.problems[plugin] = _describe(error)

    def _listing(self, name: str) -> Listing:
        try:
            devices = tuple(self._backends[name].devices())
        except (Exception, SystemExit) as error:
            return Listing(name, problem=_describe(error))
        return Listing(name, devices, None if devices else "it found no device")

    def _devices(self) -> list[DeviceInfo]:
        return [info for listing in self.listings() for info in listing.devices]

    def _default(self) -> str:
        real = [info for info in self._devices() if info.kind in _PREFERENCE]
        if not real:
            raise UnavailableError("there is no device to use; `opdock devices` says why")
        return min(real, key=lambda info: (_PREFERENCE.index(info.kind), -info.total_memory)).name

    def _unknown(self, name: str) -> InputError:
        known = ", ".join(info.name for info in self._devices()) or "none"
        broken = "".join(f"; plugin {key!r} is broken: {why}" for key, why in self.problems.items())
        return InputError(f"unknown device {name!r}; the devices are {known}{broken}")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, OpdockError) else f"{type(error).__name__}: {error}"


@functools.cache
def installed() -> Registry:
    """The registry of the installed plugins, which are loaded on the first call."""
    return Registry()


def open_device(name: str | None = None, *, threads: int | None = None) -> Device:
    """`Registry.open` on the installed plugins."""
    return installed().open(name, threads=threads)
