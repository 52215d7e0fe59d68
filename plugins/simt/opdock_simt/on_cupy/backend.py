"""What the two plugins' backends share. It imports CuPy only once there is a driver."""

import ctypes
import importlib
import importlib.util
from collections.abc import Sequence
from typing import ClassVar

from opdock import UnavailableError
from opdock.backend import Backend, DeviceInfo


class CupyBackend(Backend):
    library: ClassVar[str]
    """The file name of the vendor's driver or runtime."""
    provider: ClassVar[str]
    """What installs that library, for the message when it is missing."""
    install: ClassVar[str]
    """How to get the right CuPy."""

    def devices(self) -> Sequence[DeviceInfo]:
        self.load()
        from opdock_simt.on_cupy import hardware

        return hardware.listing()

    def load(self) -> None:
        """Import the right build of CuPy, or name all that is missing."""
        missing = []
        try:
            ctypes.CDLL(self.library)
        except OSError:
            missing.append(f"{self.provider} is not installed ({self.library} does not load)")
        if importlib.util.find_spec("cupy") is None:
            missing.append(f"CuPy is not installed: {self.install}")
        if missing:
            raise UnavailableError("; ".join(missing))
        try:
            cupy = importlib.import_module("cupy")
        except ImportError as error:
            reason = error.__cause__ or error
            raise UnavailableError(f"CuPy does not load ({reason}): {self.install}") from None
        built_for = "hip" if cupy.cuda.runtime.is_hip else "cuda"
        if built_for != self.name:
            raise UnavailableError(
                f"the installed CuPy is built for {built_for.upper()}, and an environment can hold "
                f"only one build: in another, {self.install}"
            )
