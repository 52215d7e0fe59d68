"""Finds the plugins and opens their devices. One broken plugin never hides another."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import Distribution, entry_points
from typing import Any

import pluggy

from opdock import forking, hooks, simulated
from opdock.backend import INTERFACE, Backend, Device, DeviceInfo, LibraryBackend, Options
from opdock.c_interface.plugin import named_libraries
from opdock.errors import (
    ConformanceWarning,
    FallbackWarning,
    InputError,
    NotConfiguredError,
    UnavailableError,
    describe,
)
from opdock.verdicts import Verdict
from opdock.vetting import GPUS, Origin, VerdictHistory
from opdock.workload import Workload

_PREFERENCE = (*GPUS, "cpu", "reference")
_SIMULATIONS: dict[str, Callable[[Device], Device]] = {
    "lazy": simulated.Lazy,
    "linked": simulated.Linked,
    "cramped": simulated.Cramped,
    "minimal": simulated.Minimal,
}


@dataclass(frozen=True)
class Listing:
    """One backend's devices, or the reason why it has none."""

    backend: str
    devices: tuple[DeviceInfo, ...] = ()
    problem: str | None = None
    configured: bool = True
    """False if the problem is only that the user has not set the backend up."""


class Registry:
    """The modules or objects in `plugins`, or else the installed ones and `$OPDOCK_LIBRARIES`."""

    def __init__(self, plugins: Mapping[str, object] | None = None) -> None:
        self.plugins: dict[str, str] = {}
        """Every plugin by name, with its distribution and version if it is installed."""
        self.problems: dict[str, str] = {}
        """What went wrong, for each plugin that failed to load or to answer a hook."""
        self._manager = pluggy.PluginManager(hooks.GROUP)
        self._manager.add_hookspecs(hooks)
        self._handpicked = plugins is not None
        distributions: dict[str, Distribution | None] = {}
        # pluggy's own loader would stop at the first plugin that fails to import.
        points = entry_points(group=hooks.GROUP) if plugins is None else ()
        for point in sorted(points, key=lambda point: point.name):
            name = point.name if point.name not in self.plugins else point.value
            self.plugins[name] = f"{point.dist.name} {point.dist.version}" if point.dist else ""
            distributions[name] = point.dist
            with self._isolated(name):
                self._register(name, point.load())
        for name, plugin in (named_libraries() if plugins is None else plugins).items():
            self.plugins[name] = ""
            with self._isolated(name):
                self._register(name, plugin)
        self._backends: dict[str, Backend] = {}
        self._origins: dict[str, Origin] = {}
        for name, backend in self._answers("opdock_backends"):
            with self._isolated(name):
                self._admit(backend)
                origin = Origin(type(backend).__module__, distributions.get(name))
                self._origins[backend.name] = origin

    def collect(self, hook: str, check: Callable[[Any], object] = lambda item: None) -> list[Any]:
        """All that the plugins return from `hook`, which takes no arguments.

        An item on which `check` raises is left out, and becomes its plugin's problem.
        """
        items = []
        for name, item in self._answers(hook):
            with self._isolated(name):
                check(item)
                items.append(item)
        return items

    def listings(self) -> list[Listing]:
        """What each backend finds now."""
        return [self._listing(name) for name in self._backends]

    def resolve(self, name: str | None = None) -> DeviceInfo:
        """The real device that `open` would use for `name`. It checks nothing.

        With no name it is the best real GPU, or else the CPU, whatever their verdicts. It opens
        a device, for a moment, only if its backend does not list it.
        """
        if name is None:
            return _by_preference(self.listings())[0]
        base = _split(name)[0]
        if (connected := self._connect(base, Options())) is None:
            return self._find(base)[2]
        with connected:
            return connected.info

    def open(
        self, name: str | None = None, *, threads: int | None = None, vet: bool = True
    ) -> Device:
        """Open `backend` or `backend:index`, within any simulations, such as `+lazy`.

        With no name, open the first of `defaults`. A named device to which there is an `objection`
        warns, unless `vet` is off.
        """
        if threads is not None and (type(threads) is not int or threads < 1):
            raise InputError(f"threads must be a whole number, at least 1, not {threads!r}")
        base, *wrappers = _split(next(self.defaults()).name if name is None else name)
        options, vet = Options(threads=threads), vet and name is not None
        if (device := self._connect(base, options)) is None:
            backend, index, info = self._find(base)
            if vet:
                self._vet(info)
            with _opening(base):
                device = backend.open(index, options)
            device.interface = _interface_of(device, backend)
            forking.claim_device(device, info, backend)
        elif vet:
            with ExitStack() as stack:
                self._vet(stack.enter_context(device).info)
                stack.pop_all()
        for wrapper in wrappers:
            device = _simulation(wrapper, name)(device)
        return device

    def defaults(self) -> Iterator[DeviceInfo]:
        """The devices to use unasked, best first. It raises when there are no more.

        It warns of each that it passes over and, before the CPU, of each plugin that has no GPU.
        """
        listings, told = self.listings(), False
        for info in _by_preference(listings):
            if objection := self.objection(info):
                self.warn_of(info, objection, used=False)
                continue
            if info.kind not in GPUS and not told and (absent := self._absent_gpus(listings)):
                warnings.warn("\n  ".join([f"using {info.name}, as", *absent]), stacklevel=3)
                told = True
            if info.kind == "reference":
                why = "which is slow, as no other device can be; `opdock devices` says why"
                warnings.warn(f"{info.name} is used, {why}", FallbackWarning, stacklevel=3)
            yield info
        raise UnavailableError("no device has passed its checks; name one to use it anyway")

    def objection(self, info: DeviceInfo) -> str | None:
        """Why a device should not be used, in words that follow its name, or None if it may be.

        A GPU with no verdict is checked first. A check that cannot run is no pass.
        """
        check = self._checker("opdock_first_check", info)
        return self._history(info).objection(check and functools.partial(check, device=info.name))

    def objection_to(self, device: Device, workload: Workload) -> str | None:
        """The same for a GPU's part of `workload`, which is checked once, on made-up values."""
        info = self._unwrapped(device.info) if device.info.kind in GPUS else None
        if not info or not (check := self._checker("opdock_check_workload", info)):
            return None
        return self._history(info).objection_to(
            workload, device, lambda x: check(device=info.name, name=workload.name, samples=x)
        )

    @staticmethod
    def warn_of(info: DeviceInfo, objection: str, *, used: bool) -> None:
        """Warn that a device is passed over for `objection`, or is `used` in spite of it."""
        if used:
            message = f"results may be wrong: {info.name} {objection}"
        else:
            message = f"passing over {info.name}, which {objection}"
        warnings.warn(message, ConformanceWarning, stacklevel=4)

    def distribution(self, info: DeviceInfo) -> str:
        """The distribution and version of the plugin that offers this device."""
        return self._origin(info).release

    def verdict(self, info: DeviceInfo) -> Verdict | None:
        """The suite's verdict on this device, unless a change has made it lapse."""
        return self._history(info).verdict()

    def record(self, info: DeviceInfo, verdict: Verdict) -> None:
        """Record a run of the suite. A failure stands until another verdict is recorded."""
        self._history(info).record_suite(verdict)

    def _origin(self, info: DeviceInfo) -> Origin:
        return self._origins.get(_backend_of(info), Origin("", None))

    def _history(self, info: DeviceInfo) -> VerdictHistory:
        return VerdictHistory(info, self._origin(info))

    def _checker(self, hook: str, info: DeviceInfo) -> Callable[..., Verdict | None] | None:
        """Whoever picks the plugins by hand, and none that checks, wants no check."""
        caller: pluggy.HookCaller = getattr(self._manager.hook, hook)
        wanted = info.kind in GPUS and (not self._handpicked or caller.get_hookimpls())
        return caller if wanted else None

    def _unwrapped(self, info: DeviceInfo) -> DeviceInfo | None:
        """The real device under any simulations, or None if no plugin could open it again."""
        name, backend = info.name.partition("+")[0], _backend_of(info)
        if backend not in self._backends:
            return None
        listed = (x for x in self._listing(backend).devices if x.name == name)
        return next(listed, replace(info, name=name))

    def _absent_gpus(self, listings: Sequence[Listing]) -> list[str]:
        """What kept each plugin that might have had a GPU from offering one."""
        absent = [f"the plugin {name} is broken: {why}" for name, why in self.problems.items()]
        for listing in listings:
            if _connects(self._backends[listing.backend]):
                continue  # Its devices are only ever reached by name.
            if not listing.configured:
                continue
            if listing.problem:
                absent.append(f"{listing.backend} has no device: {listing.problem}")
            elif all(info.kind == "software" for info in listing.devices):
                driver = listing.devices[0].description
                absent.append(f"{listing.backend} has only a software driver: {driver}")
        return absent

    def _connect(self, name: str, options: Options) -> Device | None:
        prefix, _, address = name.partition(":")
        if (backend := self._backends.get(prefix)) is None:
            raise self._unknown(name)
        if refusal := forking.refusal(backend):
            raise UnavailableError(f"device {name!r} is unavailable: {refusal}")
        with _opening(name):
            device = backend.connect(address, options)
        if device is not None:
            device.interface = _interface_of(device, backend)
            forking.claim_device(device, device.info, backend)
        return device

    def _find(self, name: str) -> tuple[Backend, int, DeviceInfo]:
        backend, colon, number = name.partition(":")
        listing = self._listing(backend)
        if listing.problem:
            raise UnavailableError(f"device {name!r} is unavailable: {listing.problem}")
        if colon and number not in map(str, range(len(listing.devices))):
            raise self._unknown(name)
        index = int(number or 0)
        return self._backends[backend], index, listing.devices[index]

    def _vet(self, info: DeviceInfo) -> None:
        if objection := self.objection(info):
            self.warn_of(info, objection, used=True)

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
            self.problems[plugin] = describe(error)

    def _listing(self, name: str) -> Listing:
        backend = self._backends[name]
        if refusal := forking.refusal(backend):
            return Listing(name, problem=refusal)
        try:
            devices = tuple(backend.devices())
        except NotConfiguredError as error:
            return Listing(name, problem=describe(error), configured=False)
        except (Exception, SystemExit) as error:
            return Listing(name, problem=describe(error))
        if not all(isinstance(info, DeviceInfo) for info in devices):
            return Listing(name, problem=f"it lists {devices!r:.80}, and not DeviceInfos")
        for index, info in enumerate(devices):
            if flaw := _flaw(info, name, index):
                return Listing(name, problem=f"its device {info.name!r} must be {flaw}")
        forking.claim_drivers(devices, backend)
        return Listing(name, devices, None if devices else "it found no device")

    def _unknown(self, name: str) -> InputError:
        known = ", ".join(info.name for x in self.listings() for info in x.devices) or "none"
        broken = "".join(f"; plugin {key!r} is broken: {why}" for key, why in self.problems.items())
        return InputError(f"unknown device {name!r}; the devices are {known}{broken}")


def _interface_of(device: Device, backend: Backend) -> tuple[int, int]:
    """A device of a backend for 1.1 or later may stand for an older plugin's, or library's."""
    own = vars(device).get("interface", INTERFACE) if backend.interface > (1, 0) else INTERFACE
    return min(own, backend.interface)


def _connects(backend: Backend) -> bool:
    if isinstance(backend, LibraryBackend):
        return backend._can_connect()
    return type(backend).connect is not Backend.connect


def _by_preference(listings: Sequence[Listing]) -> list[DeviceInfo]:
    real = [info for x in listings for info in x.devices if info.kind in _PREFERENCE]
    if not real:
        raise UnavailableError("there is no device to use; `opdock devices` says why")
    return sorted(real, key=lambda x: (_PREFERENCE.index(x.kind), -x.priority, -x.total_memory))


def _backend_of(info: DeviceInfo) -> str:
    return re.split("[:+]", info.name)[0]


def _flaw(info: DeviceInfo, backend: str, index: int) -> str | None:
    """What a listed device should be and is not."""
    names, kinds = [f"{backend}:{index}", *[backend] * (index == 0)], (*_PREFERENCE, "software")
    if info.name not in names:
        return f"named {' or '.join(map(repr, names))}"
    if info.kind not in kinds:
        return f"of a kind among {', '.join(kinds)}, not {info.kind!r}"
    if not all(type(size) is int and size > 0 for size in info.batch_sizes):
        return f"asking for batch sizes that are whole numbers above 0, not {info.batch_sizes!r}"
    return None


def _split(name: str) -> list[str]:
    """A device's own name, and then its simulations."""
    if not isinstance(name, str):
        raise InputError(f"a device's name is a str, not {name!r:.40}")
    parts = name.strip().split("+")
    for wrapper in parts[1:]:
        _simulation(wrapper, name)
    return parts


def _simulation(wrapper: str, name: str | None) -> Callable[[Device], Device]:
    if capped := re.fullmatch(r"capped=(\d{1,9}(?:\.\d{1,20})?)", wrapper):
        return functools.partial(simulated.Capped, memory=int(float(capped[1]) * 2**20))
    if wrapper not in _SIMULATIONS:
        known = ", ".join([*_SIMULATIONS, "capped=MiB"])
        raise InputError(f"unknown simulation {wrapper!r} in {name!r}; there are {known}")
    return _SIMULATIONS[wrapper]


@contextmanager
def _opening(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnavailableError(f"cannot open device {name!r}: {describe(error)}") from error


@functools.cache
def installed() -> Registry:
    """The registry of the installed plugins, which are loaded on the first call."""
    return Registry()


def open_device(name: str | None = None, *, threads: int | None = None) -> Device:
    """`Registry.open` on the installed plugins."""
    return installed().open(name, threads=threads)
