"""What the layers share: a case, the subject that it is drawn from, and how its check can end."""

from __future__ import annotations

import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from opdock import DeviceLostError, DeviceTimeoutError, FallbackWarning
from opdock.backend import Device

if TYPE_CHECKING:
    from opdock_conformance.combinations.rows import Rows
    from opdock_conformance.drawing import Drawer
    from opdock_conformance.judge import Picture

Route = Literal["native", "decomposed", "converted", "declined", "too large", "empty"]
"""An `empty` case has nothing to judge: no result, or one that is ill-scaled."""
RAN: tuple[Route, ...] = ("native", "decomposed", "converted")


@dataclass(frozen=True)
class Outcome:
    """A check that found nothing wrong."""

    route: Route = "native"
    precisions: tuple[str, ...] = ()
    worst: float = 0.0
    """The largest error, as a fraction of its bound."""
    declined: str = ""
    """A level of its row that the device does not allow, and without which the case ran."""
    unmet: frozenset[str] = frozenset()
    """The dimensions in which the case was changed to one that an accelerator accepts."""


class Overflow(NamedTuple):
    """A call whose only wrong values are infinities, NaN, or the f16 at which a sum saturates."""

    subject: str
    largest: float
    """The largest finite magnitude among its operands."""


class ViolationError(Exception):
    """The device broke the contract or was wrong. If it is `lost`, it must be opened anew."""

    also: str = ""
    """Another subject that checks for this fault, and whose waiver therefore covers it."""
    culprit: str = ""
    """The subject of a neighbouring step, if that step is wrong even when it runs alone."""
    overflow: Overflow | None = None
    smaller: Case | None = None
    """The case that this message is about, if that is a part of the drawn one, or fitted to it."""

    def __init__(
        self, message: str, picture: Picture | None = None, lost: bool = False, hung: bool = False
    ) -> None:
        super().__init__(message)
        self.picture, self.lost, self.hung = picture, lost, hung

    def add(self, context: str) -> None:
        self.args = (f"{self}\n{context}",)


class NotRunError(Exception):
    """The case does not apply to the device, for a reason that is no fault."""

    def __init__(self, route: Route) -> None:
        self.route = route


class Part:
    """A dataclass that a saved case may hold. Its name and fields belong to the file format."""

    known: ClassVar[dict[str, type[Part]]] = {}

    def __init_subclass__(cls, saved: bool = True) -> None:
        if saved:
            Part.known[cls.__name__] = cls


class Case(Part, ABC):
    """All that one check needs, as plain data. Its `str` is what a failure shows."""

    patience: ClassVar[int] = 1
    """The factor by which this kind of case extends the time limit."""
    closes: ClassVar[bool] = False
    """Whether it closes the device."""

    @abstractmethod
    def check(self, device: Device) -> Outcome:
        """Raise a `ViolationError` if `device` gets it wrong."""

    def attempt(self, device: Device) -> Outcome | ViolationError:
        """`check`, with a violation returned instead of raised."""
        try:
            with blame("a call"), warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore", FallbackWarning)
                return self.check(device)
        except NotRunError as skip:
            return Outcome(skip.route)
        except ViolationError as violation:
            return violation


@dataclass(frozen=True)
class Subject:
    """A family of cases, which passes or fails as one."""

    layer: str
    name: str
    draw: Callable[[Drawer], Case] | Rows
    share: float
    """Its number of random cases, as a multiple of the profile's. With 0 there is just one."""
    op: str = ""
    dtype: str = ""
    native_only: bool = False
    """Whether it stops early on a device that runs none of its first cases natively."""
    exclusive: bool = False
    """Whether a case takes so much of the device's memory that no other may run beside it."""
    large: bool = False
    """Whether all of its cases are large, so that a small device may run none of them."""
    cost: float = 1
    """About how long a case takes, as a multiple of a small call's time. It paces the progress."""
    sweep: Sequence[Callable[[Drawer], Case]] = ()
    """Cases that chance must not leave out. The profiles with covering arrays run each once."""

    @property
    def built_in(self) -> bool:
        """False for a subject of another package's op."""
        return "." not in self.op

    def __str__(self) -> str:
        return f"{self.layer}/{self.name}"


@contextmanager
def blame(call: str) -> Iterator[None]:
    """Turn any exception within the block into a violation, which names the device's `call`."""
    try:
        yield
    except (ViolationError, NotRunError):
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise ViolationError(
            f"{call} raised {type(error).__name__}: {error}\n"
            f"at {frame.filename}:{frame.lineno}, in {frame.name}",
            lost=isinstance(error, DeviceLostError | DeviceTimeoutError),
        ) from error
